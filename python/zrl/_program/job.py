"""Runs the zrl program for a Python caller, and answers its ranks until it ends."""

import contextlib
import os
import queue
import secrets
import signal
import socket
import struct
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from pathlib import Path

from .._channel import Call
from .._errors import Error, InputError
from .._host.calls import Host
from .._signals import handling_stop_signals
from .display import Display
from .temporary import TemporaryFolder

BAD_INPUT = 2
STOPPED = 75
POLL_SECONDS = 0.02
# A process that has escaped the job's group could keep a pipe open for ever.
DRAIN_SECONDS = 5


def find_program() -> str:
    """Returns the program that `ZRL_BINARY` names, or else the one that was installed with this package."""
    if named := os.environ.get("ZRL_BINARY"):
        return named
    with contextlib.suppress(metadata.PackageNotFoundError):
        for file in metadata.files("zrl") or []:
            if file.name == "zrl":
                return str(Path(file.locate()).resolve())
    return str(Path(sysconfig.get_path("scripts"), "zrl"))


class Job:
    """One run of the program, with a temporary folder for its inputs. Closing it ends all its processes."""

    def __init__(self) -> None:
        self.host = Host()
        self._temporary = TemporaryFolder()
        self.folder = self._temporary.path
        self._owner = os.getpid()
        self._display = Display()
        self._listener = socket.socket(socket.AF_UNIX)
        self._threads: list[threading.Thread] = []
        self._process: subprocess.Popen[bytes] | None = None

    def start(self, arguments: Sequence[str]) -> None:
        name = f"zrl-{secrets.token_hex(16)}"
        self._listener.bind(f"\0{name}")
        self._listener.listen(socket.SOMAXCONN)
        program = find_program()
        try:
            # In a session of its own, the program gets a Ctrl-C only once, from `stopping_on_signals`.
            with (self.folder / "stdout").open("wb") as stdout:
                self._process = subprocess.Popen(
                    [program, *arguments],
                    cwd=self.host.working_directory,
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=subprocess.PIPE,
                    env={"ZRL_PYTHON": sys.executable, **os.environ, "ZRL_CALLER": name},
                    start_new_session=True,
                )
        except (OSError, ValueError) as error:
            raise InputError(f"cannot start {program}: {error}. ZRL_BINARY can name the program") from None
        for work in (self._accept, self._read_messages):
            self._threads.append(threading.Thread(target=work, name="zrl job", daemon=True))
            self._threads[-1].start()

    def serve_until(self, name: str) -> Call | None:
        """Answers calls until one has this name, and returns it. Returns None once the program has ended."""
        while True:
            has_ended = self._has_ended()
            try:
                call = self.host.calls.get(timeout=0 if has_ended else POLL_SECONDS)
            except queue.Empty:
                if has_ended:
                    return None
                continue
            if call.name == name:
                return call
            if call.name == "progress":
                self._display.progress(**call.arguments)
            elif call.name == "message":
                self._display.message(**call.arguments)
            elif call.id is not None and not has_ended:
                self.host.answer(call)

    def wait(self) -> int:
        """Serves the program to its end. Returns its status, which is 0 or `STOPPED`, or raises its error."""
        self.serve_until("")
        status = self._process.wait() if self._process else 0
        if status in (0, STOPPED):
            return status
        ending = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        raise self.error(self._display.take_error() or f"the zrl program {ending}", status == BAD_INPUT)

    def error(self, message: str, is_input: bool) -> BaseException:
        """Returns the exception for a failure, with the one that the user's code has raised as its cause."""
        cause = self.host.cause
        self.host.cause = None
        if isinstance(cause, KeyboardInterrupt):
            return cause
        error = InputError(message) if is_input else Error(message)
        error.__cause__ = cause
        return error

    def stdout(self) -> str:
        return (self.folder / "stdout").read_text(encoding="utf-8")

    def ask_to_stop(self) -> None:
        """Makes a training run finish its step and save. Any other command ends at once."""
        if self._process:
            self._process.terminate()

    @contextlib.contextmanager
    def stopping_on_signals(self, stop: Callable[[], None]) -> Iterator[None]:
        """Calls `stop` on a signal, and delays the signal's usual effect until the block has ended.

        A second Ctrl-C kills the program at once.
        """
        received: list[int] = []

        def handle(number: int) -> None:
            received.append(number)
            if received.count(signal.SIGINT) > 1:
                self._kill()
                raise KeyboardInterrupt
            stop()

        is_main = threading.current_thread() is threading.main_thread()
        try:
            with handling_stop_signals(handle) if is_main else contextlib.nullcontext():
                yield
        finally:
            if received and received.count(signal.SIGINT) < 2:
                self._display.close()
                # The default action ends Python at once, with no chance to remove the folder.
                if signal.getsignal(received[0]) == signal.SIG_DFL:
                    self.close()
                signal.raise_signal(received[0])

    def is_inherited(self) -> bool:
        """Returns whether this process is a fork of the job's owner, and so must leave the job alone."""
        return os.getpid() != self._owner

    def note(self, text: str) -> None:
        self._display.message(text)

    def close(self) -> None:
        if self.is_inherited():
            return
        self._kill()
        if self._process:
            self._process.wait()
        self._has_ended()
        self._listener.close()
        self._display.close()
        self.host.close()
        self._temporary.remove()

    def _kill(self) -> None:
        if self._process and self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)

    def _has_ended(self) -> bool:
        """Returns whether the program has ended. If so, all that it has sent is in the host's queue."""
        if self._process and self._process.poll() is None:
            return False
        if self._threads:
            # The connections that already wait are still accepted.
            self._listener.shutdown(socket.SHUT_RDWR)
        while self._threads:
            self._threads.pop(0).join(DRAIN_SECONDS)
        return True

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                channel, _ = self._listener.accept()
                # An abstract socket has no permissions, so another user's process could connect to it.
                credentials = channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3I"))
                if struct.unpack("3I", credentials)[1] == os.geteuid():
                    self._threads.append(self.host.attach(channel))
                else:
                    channel.close()

    def _read_messages(self) -> None:
        if self._process and self._process.stderr:
            with self._process.stderr as lines:
                for line in lines:
                    self.host.calls.put(Call("message", {"text": line.decode(errors="replace").rstrip("\n")}))
