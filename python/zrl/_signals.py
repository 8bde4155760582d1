"""Installs signal handlers that a forked process does not inherit.

Rewards often run untrusted code through `multiprocessing`, and end it with SIGTERM. A child with zrl's
handler for that signal would live on.
"""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


class Handler:
    """One of zrl's handlers, which remembers the one that it has replaced."""

    def __init__(self, handle: Callable[[int], None], replaced: Any) -> None:
        self._handle = handle
        self.replaced = replaced

    def __call__(self, number: int, _frame: FrameType | None) -> None:
        self._handle(number)


@contextmanager
def handling_stop_signals(handle: Callable[[int], None]) -> Iterator[None]:
    """Calls `handle` for each of `STOP_SIGNALS` within the block, which must be on the main thread."""
    replaced = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    # A signal that is ignored, as under nohup, stays so.
    replaced = {number: old for number, old in replaced.items() if old not in (None, signal.SIG_IGN)}
    for number, old in replaced.items():
        signal.signal(number, Handler(handle, old))
    try:
        yield
    finally:
        for number, old in replaced.items():
            signal.signal(number, old)


def handled_signals() -> list[signal.Signals]:
    return [number for number in STOP_SIGNALS if isinstance(signal.getsignal(number), Handler)]


def restore_in_child() -> None:
    numbers = handled_signals()
    for number in numbers:
        while isinstance(handler := signal.getsignal(number), Handler):
            signal.signal(number, handler.replaced)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)


# The signals are blocked during the fork, or one that came before the child had its handlers would be lost.
os.register_at_fork(
    before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, handled_signals()),
    after_in_parent=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, handled_signals()),
    after_in_child=restore_in_child,
)
