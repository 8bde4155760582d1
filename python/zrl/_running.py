"""Runs the user's functions, plain or async, within a time limit."""

import asyncio
import concurrent.futures
import signal
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

from ._channel import Call
from ._errors import Abandoned, Error, users_frames


class EventLoop:
    """The loop of a run's async functions. It has its own thread, since a notebook's runs a loop already."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self.thread = threading.Thread(target=self._run, name="zrl event loop", daemon=True)
        self.thread.start()

    def start(self, awaitable: Awaitable[Any]) -> concurrent.futures.Future[Any]:
        outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()

        async def run() -> None:
            # asyncio would end the whole loop for a `sys.exit` in one task.
            try:
                outcome.set_result(await awaitable)
            except BaseException as error:
                outcome.set_exception(error)

        asyncio.run_coroutine_threadsafe(run(), self._loop)
        return outcome

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _run(self) -> None:
        self._loop.run_forever()
        unfinished = asyncio.all_tasks(self._loop)
        for task in unfinished:
            task.cancel()
        if unfinished:
            self._loop.run_until_complete(asyncio.wait(unfinished))
        self._loop.close()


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
        is_main = self._thread is threading.main_thread()

        def expire() -> None:
            (answer or self._fail)()
            if is_main and self._thread.ident:
                signal.pthread_kill(self._thread.ident, signal.SIGURG)

        # SIGURG is ignored by default, so it does no harm if it arrives late.
        previous = signal.signal(signal.SIGURG, abandon) if is_main else None
        timer = start_timer(self._call.arguments["timeout"], expire)
        try:
            yield
        finally:
            timer.cancel()
            if is_main:
                signal.signal(signal.SIGURG, previous or signal.SIG_DFL)
                # A signal that is under way must not end the next call's function.
                timer.join()

    def _fail(self) -> None:
        limit = f"{self._call.arguments['timeout']:g}s ({self._key})"
        place = "".join(self._frames().format()).rstrip()
        self._call.fail(Error(f"{self.culprit} took more than {limit}. It was at:\n{place}"))

    def _frames(self) -> traceback.StackSummary:
        place = self._loop.thread if getattr(self._place, "cr_running", False) else self._place
        if isinstance(place, threading.Thread):
            return users_frames(traceback.extract_stack(sys._current_frames().get(place.ident or 0)))
        frames = []
        coroutine = place
        while frame := getattr(coroutine, "cr_frame", None):
            frames.append((frame, frame.f_lineno))
            coroutine = coroutine.cr_await
        return traceback.StackSummary.extract(iter(frames))


def abandon(_signal: int, _frame: FrameType | None) -> NoReturn:
    raise Abandoned
