"""The event loop on which a run's async rewards, tools and environments run."""

import asyncio
import concurrent.futures
import sys
import threading
import traceback
from collections.abc import Awaitable
from typing import Any, TypeAlias

from .._errors import users_frames
from .._forks import ending_forks

Outcome: TypeAlias = concurrent.futures.Future[Any]


class EventLoop:
    """An asyncio loop on a thread of its own, since a notebook's thread runs a loop already.

    All of a run's functions share the loop, so that they can share a client or a semaphore. One blocking call
    would therefore stop them all, which `replace_if_blocked` remedies.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # The last loop is the one in use. The others were blocked, and finish their tasks if they wake up.
        self._loops: list[asyncio.AbstractEventLoop] = []
        self._waiting: dict[Outcome, Awaitable[Any]] = {}
        self._running: dict[Outcome, asyncio.Task[Any]] = {}
        self._is_closed = False
        self._warning: str | None = None
        self._start_loop()

    def start(self, awaitable: Awaitable[Any]) -> Outcome:
        outcome: Outcome = concurrent.futures.Future()
        with self._lock:
            self._waiting[outcome] = awaitable
            self._submit(outcome)
        return outcome

    def cancel(self, outcome: Outcome) -> None:
        """Ends a call whose time is up, so that it gives back any lock or connection that it holds."""
        with self._lock:
            if outcome in self._waiting:
                awaitable = self._waiting.pop(outcome)
                if asyncio.iscoroutine(awaitable):
                    awaitable.close()
                outcome.set_exception(asyncio.CancelledError())
            elif task := self._running.get(outcome):
                task.get_loop().call_soon_threadsafe(task.cancel)

    def replace_if_blocked(self, seconds: float) -> None:
        """Waits for the loop to respond. If it does not, the calls that have not begun move to a new loop."""
        with self._lock:
            if self._is_closed:
                return
            loop = self._loops[-1]
            probe = asyncio.run_coroutine_threadsafe(do_nothing(), loop)
        if concurrent.futures.wait([probe], min(seconds, threading.TIMEOUT_MAX)).done:
            return
        with self._lock:
            if self._is_closed or loop is not self._loops[-1]:
                return
            if len(self._loops) == 1:
                frames = traceback.extract_stack(sys._current_frames().get(self.thread.ident or 0))
                self._warning = (
                    "an async function has blocked the event loop, so later calls run on a new one. Use "
                    "`await` there, or make it a plain function. It was at:\n"
                    + "".join(users_frames(frames).format()).rstrip()
                )
            self._start_loop()
            for outcome in self._waiting:
                self._submit(outcome)

    def take_warning(self) -> str | None:
        with self._lock:
            warning = self._warning
            self._warning = None
        return warning

    def close(self) -> None:
        with self._lock:
            if not self._is_closed:
                for loop in self._loops:
                    loop.call_soon_threadsafe(loop.stop)
            self._is_closed = True

    def _start_loop(self) -> None:
        self._loops.append(asyncio.new_event_loop())
        self.thread = threading.Thread(
            target=run_until_stopped, args=(self._loops[-1],), name="zrl event loop", daemon=True
        )
        self.thread.start()

    def _submit(self, outcome: Outcome) -> None:
        asyncio.run_coroutine_threadsafe(self._run(outcome), self._loops[-1])

    async def _run(self, outcome: Outcome) -> None:
        task = asyncio.current_task()
        with self._lock:
            # The call may have been cancelled, or moved to a newer loop, while this loop was blocked.
            if not task or task.get_loop() is not self._loops[-1] or outcome not in self._waiting:
                return
            awaitable = self._waiting.pop(outcome)
            self._running[outcome] = task
        # asyncio would end the whole loop for a `sys.exit` in one task.
        try:
            with ending_forks():
                result = await awaitable
            outcome.set_result(result)
        except BaseException as error:
            outcome.set_exception(error)
        with self._lock:
            del self._running[outcome]


async def do_nothing() -> None:
    pass


def run_until_stopped(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    unfinished = asyncio.all_tasks(loop)
    for task in unfinished:
        task.cancel()
    if unfinished:
        loop.run_until_complete(asyncio.wait(unfinished))
    loop.close()
