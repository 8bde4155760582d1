"""Ends a function on the main thread once its time is up, even if it holds the GIL or catches everything.

A regex holds the GIL, so no Python thread can send it a signal. A kernel timer sends one instead, and its
handler raises `Abandoned`. A function that catches that, as a bare `except:` does, is then traced, and gets
the exception again at each line until it has returned to zrl.
"""

import ctypes
import functools
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

from .._errors import PACKAGE, Abandoned

# SIGURG is ignored by default, so it does no harm if it arrives late. math-verify needs SIGALRM for itself.
SIGNAL = signal.SIGURG
REPEAT_SECONDS = 0.25
# A function's `finally` blocks get this long before the tracing cuts them short.
CLEAN_UP_SECONDS = 2.0
# This is Linux's constant for a timer that signals one thread.
SIGEV_THREAD_ID = 4
# A 32-bit `time_t` holds no more seconds than this.
LONGEST_SECONDS = 2**31 - 1


class SignalEvent(ctypes.Structure):
    """Linux's `struct sigevent`."""

    _fields_ = [
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("thread", ctypes.c_int),
        ("padding", ctypes.c_int * 12),
    ]


@functools.cache
def timer_library() -> ctypes.CDLL:
    process = ctypes.CDLL(None)
    # Before version 2.34, glibc kept its timers in librt.
    return process if hasattr(process, "timer_create") else ctypes.CDLL("librt.so.1")


@contextmanager
def signalling_after(seconds: float) -> Iterator[None]:
    """Has the kernel send `SIGNAL` to this thread after `seconds`, and then every `REPEAT_SECONDS`."""
    library = timer_library()
    event = SignalEvent(None, SIGNAL, SIGEV_THREAD_ID, threading.get_native_id())
    timer = ctypes.c_void_p()
    if library.timer_create(time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(timer)) != 0:
        # The process is out of timers. Its functions still run, and the rank still gets the timeout's error.
        yield
        return
    try:
        interval = divmod(int(REPEAT_SECONDS * 1e9), 10**9)
        first = divmod(int(min(seconds, LONGEST_SECONDS) * 1e9) + 1, 10**9)
        library.timer_settime(timer, 0, (ctypes.c_long * 4)(*interval, *first), None)
        yield
    finally:
        library.timer_delete(timer)


class Interrupter:
    """Raises `Abandoned` in a block that overruns on the main thread."""

    def __init__(self, seconds: float, before_raising: Callable[[], None]) -> None:
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds
        self._before_raising = before_raising
        self._raised_at: float | None = None
        self._is_running = False
        self._is_tracing = False

    @contextmanager
    def running(self) -> Iterator[None]:
        debuggers_trace = sys.gettrace()
        previous = signal.signal(SIGNAL, self._on_signal)
        try:
            with signalling_after(self._seconds):
                try:
                    self._is_running = True
                    yield
                finally:
                    self._is_running = False
        finally:
            signal.signal(SIGNAL, previous or signal.SIG_DFL)
            if self._is_tracing:
                sys.settrace(debuggers_trace)

    def _on_signal(self, _number: int, frame: FrameType | None) -> None:
        if not self._is_running or time.monotonic() < self._deadline:
            return
        if self._raised_at is None:
            self._raised_at = time.monotonic()
            self._before_raising()
            raise Abandoned
        if time.monotonic() - self._raised_at > CLEAN_UP_SECONDS:
            self._is_tracing = True
            trace_until_zrl(frame)
            raise Abandoned


def trace_until_zrl(frame: FrameType | None) -> None:
    """Makes the next line raise in `frame` and in each of its callers, up to the first that is zrl's."""
    while frame and not Path(frame.f_code.co_filename).is_relative_to(PACKAGE):
        if not isinstance(frame.f_trace, RaisingTrace):
            frame.f_trace = RaisingTrace()
        frame = frame.f_back
    # A frame's own trace function is only called while the thread has one too.
    sys.settrace(lambda *_: None)


class RaisingTrace:
    """A frame's trace function, which raises before any line can run."""

    def __init__(self) -> None:
        self._has_raised = False

    def __call__(self, _frame: FrameType, event: str, _argument: Any) -> Any:
        if event != "line":
            return self
        self._has_raised = True
        # The traceback must not keep this object alive, or `__del__` would come too late.
        del self
        raise Abandoned

    def __del__(self) -> None:
        # Python turns tracing off when a trace function raises, and then drops that function. An outer
        # `except:` would be free to go on, so the tracing is turned on again here.
        if self._has_raised:
            trace_until_zrl(sys._getframe(1))


def interrupted_frame(innermost: FrameType | None) -> FrameType | None:
    """Returns the frame that a thread was in before the signal's handler began, if it has."""
    frame = innermost
    while frame:
        if frame.f_code is Interrupter._on_signal.__code__:
            innermost = frame.f_back
        frame = frame.f_back
    return innermost
