"""The temporary folder that holds a job's recipe and rows.

A process that is killed cannot remove its folder, so each new job removes such leftovers. A folder is in use
for as long as its lock file is locked, and the kernel releases that lock however the process ends.
"""

import contextlib
import fcntl
import os
import shutil
import socket
import stat
import tempfile
from pathlib import Path

# The program knows by this that a data file's folder is no part of its name.
PREFIX = "zrl-temporary-"
LOCK_FILE = ".lock"


class TemporaryFolder:
    def __init__(self) -> None:
        remove_abandoned_folders()
        self.path = Path(tempfile.mkdtemp(prefix=PREFIX)).absolute()
        # The file gets its name only once it is locked, or another job could take the folder for abandoned.
        unnamed = self.path / f"{LOCK_FILE}.new"
        self._lock = unnamed.open("wb", buffering=0)
        # On a file system without locks the folder gets no lock file, and no other job removes it.
        with contextlib.suppress(OSError):
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._lock.write(host_name())
            unnamed.rename(self.path / LOCK_FILE)

    def remove(self) -> None:
        self._lock.close()
        shutil.rmtree(self.path, ignore_errors=True)


def remove_abandoned_folders() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError):
            status = folder.lstat()
            if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
                continue
            with (folder / LOCK_FILE).open("r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # Some shared file systems show a lock only on the host that holds it.
                is_abandoned = lock.read() == host_name()
            if is_abandoned:
                shutil.rmtree(folder, ignore_errors=True)


def host_name() -> bytes:
    return os.fsencode(socket.gethostname())
