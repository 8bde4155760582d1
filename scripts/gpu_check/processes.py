"""Runs child processes so that none outlives its time limit or the check itself."""

import ctypes
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

POLL_SECONDS = 0.05
# Unpinning many GiB takes a while, and a process that is stuck in the driver may never end.
SECONDS_TO_DIE = 20
LINES_OF_AN_ERROR = 12
PR_SET_PDEATHSIG = 1


@dataclass
class Ended:
    # The status is None if the process was killed because it had done what the caller waited for.
    status: int | None
    stdout: str
    stderr: str
    timed_out: bool = False

    def explain(self) -> str:
        """Returns how the process ended, and its last lines."""
        how = "it did not end in time" if self.timed_out else f"it ended with status {self.status}"
        return "\n".join([how, *self.stderr.splitlines()[-LINES_OF_AN_ERROR:]])


def exit_on_signals() -> None:
    """Turns the signals that end a job into SystemExit, so that `run` kills its child on the way out."""

    def stop(number: int, _: FrameType | None) -> None:
        raise SystemExit(128 + number)

    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        # A signal that the caller ignores, as nohup does with SIGHUP, stays ignored.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, stop)


def die_with_parent() -> None:
    """Has the kernel kill this process with its parent, which cannot catch SIGKILL to free the GPU itself."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def has_living_process(group: int) -> bool:
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            fields = stat.read_bytes().rpartition(b")")[2].split()
            # The name is followed by the state, the parent and the group.
            if len(fields) > 2 and fields[0] != b"Z" and int(fields[2]) == group:
                return True
    return False


def kill_group(leader: subprocess.Popen[bytes]) -> None:
    """Waits for the killed ranks too, since the next case plans with whatever GPU memory they have freed."""
    with suppress(ProcessLookupError):
        os.killpg(leader.pid, signal.SIGKILL)
    deadline = time.monotonic() + SECONDS_TO_DIE
    while (leader.poll() is None or has_living_process(leader.pid)) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)


def run(
    command: list[str],
    seconds: float,
    environment: dict[str, str] | None = None,
    until: Callable[[], bool] = lambda: False,
) -> Ended:
    """Runs a command until it ends, `seconds` have passed or `until` holds, and then kills all its ranks."""
    deadline = time.monotonic() + seconds
    # Files take any amount of output, where a pipe that nobody reads would block the child.
    with (
        tempfile.TemporaryFile("w+", errors="replace") as stdout,
        tempfile.TemporaryFile("w+", errors="replace") as stderr,
    ):
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            env=os.environ | (environment or {}),
            start_new_session=True,
            preexec_fn=die_with_parent,
        )
        timed_out = False
        try:
            while (status := process.poll()) is None and not until():
                if timed_out := time.monotonic() > deadline:
                    break
                time.sleep(POLL_SECONDS)
        finally:
            kill_group(process)
        stdout.seek(0)
        stderr.seek(0)
        return Ended(-signal.SIGKILL if timed_out else status, stdout.read(), stderr.read(), timed_out)
