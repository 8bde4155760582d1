"""Runs the user's functions, plain or async, within a time limit."""

import concurrent.futures
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from .._channel import Call
from .._errors import Error, users_frames
from .event_loop import EventLoop
from .interrupts import Interrupter, interrupted_frame


def result_of(future: concurrent.futures.Future[Any]) -> Any:
    """Waits for a result. Unlike `Future.result`, this adds no frames of its own to a traceback."""
    error = future.exception()
    if error:
        raise error
    return future.result()


def start_timer(seconds: float, on_expiry: Callable[[], None]) -> threading.Timer:
    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), on_expiry)
    timer.daemon = True
    timer.start()
    return timer


class TimeLimit:
    """Fails a call whose functions take too long, with a traceback that shows where they are."""

    def __init__(self, call: Call, key: str, loop: EventLoop) -> None:
        """`key` is the recipe's key that has set the call's `timeout`."""
        self._call = call
        self._key = key
        self._loop = loop
        self._thread = threading.current_thread()
        self.watch("zrl")

    def watch(self, culprit: str, place: Any = None) -> None:
        """Names the code that now runs. `place` is its thread or coroutine, if it runs elsewhere."""
        self.culprit = culprit
        self._place = place or self._thread

    @contextmanager
    def enforced(self, answer: Callable[[], None] | None = None) -> Iterator[None]:
        """Limits the block. On the main thread, a function that overruns is also ended, by `Abandoned`.

        When the time is up, `answer` replies to the call. The default fails it.
        """
        seconds = self._call.arguments["timeout"]
        is_main = self._thread is threading.main_thread()
        timer = start_timer(seconds, answer or self._fail)
        try:
            # The function is ended only after the timer has answered, since the answer shows where it was.
            with Interrupter(seconds, timer.join).running() if is_main else nullcontext():
                yield
        finally:
            timer.cancel()

    def _fail(self) -> None:
        limit = f"{self._call.arguments['timeout']:g}s ({self._key})"
        place = "".join(self._frames().format()).rstrip()
        self._call.fail(Error(f"{self.culprit} took more than {limit}. It was at:\n{place}"))

    def _frames(self) -> traceback.StackSummary:
        place = self._loop.thread if getattr(self._place, "cr_running", False) else self._place
        if isinstance(place, threading.Thread):
            frame = interrupted_frame(sys._current_frames().get(place.ident or 0))
            return users_frames(traceback.extract_stack(frame))
        frames = []
        coroutine = place
        while frame := getattr(coroutine, "cr_frame", None):
            frames.append((frame, frame.f_lineno))
            coroutine = coroutine.cr_await
        return traceback.StackSummary.extract(iter(frames))
