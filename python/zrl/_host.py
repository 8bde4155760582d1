"""Answers the calls of a run's ranks, in the caller's process or in a worker's."""

import queue
import socket
import threading
from collections.abc import Callable
from typing import Any

from . import _loss, _rewards
from ._channel import Call, Connection
from ._errors import Abandoned, Error, InputError
from ._functions import Functions
from ._running import EventLoop, TimeLimit


class Host:
    """Holds the user's functions, and runs them when a rank asks.

    Whoever owns the host takes calls from `calls` and passes them to `answer`. Rewards and losses therefore
    run one at a time on that thread, where they can use signals, as math-verify does.
    """

    def __init__(self) -> None:
        self.functions = Functions()
        self.calls: queue.SimpleQueue[Call] = queue.SimpleQueue()
        # This is the exception from the user's code that has last failed a call.
        self.cause: BaseException | None = None
        self._loop = EventLoop()
        self._handlers: dict[str, Callable[[Call], Any]] = {
            "load": self._load,
            "grade": self._grade,
            "loss": self._differentiate,
        }

    def attach(self, channel: socket.socket) -> threading.Thread:
        """Starts to receive a rank's calls. The thread ends when the rank closes its channel."""

        def receive() -> None:
            for call in Connection(channel).calls():
                self.calls.put(call)

        thread = threading.Thread(target=receive, name="zrl channel", daemon=True)
        thread.start()
        return thread

    def answer(self, call: Call) -> None:
        try:
            call.reply(self._handlers[call.name](call))
        except Abandoned:
            pass
        except Error as error:
            self.cause = error.__cause__
            call.fail(error)
        except Exception as error:
            self.cause = error
            call.fail(Error(f"a bug in zrl's Python package: {error!r}"))

    def close(self) -> None:
        self._loop.close()
        self.functions.forget_files()

    def _load(self, call: Call) -> None:
        for name in call.arguments["functions"]:
            if not callable(self.functions[name]):
                raise InputError(f"{name} is not a function")

    def _grade(self, call: Call) -> list[dict[str, Any]]:
        functions = {rule["name"]: self.functions[rule["function"]] for rule in call.arguments["functions"]}
        further = {"trainer_state": call.arguments["trainer_state"]}
        limit = TimeLimit(call, "grpo.timeout", self._loop)
        with limit.enforced():
            return _rewards.grade(functions, call.arguments["samples"], further, self._loop, limit)

    def _differentiate(self, call: Call) -> dict[str, Any]:
        limit = TimeLimit(call, "train.timeout", self._loop)
        limit.culprit = "the loss"
        with limit.enforced():
            return _loss.differentiate(self.functions[call.arguments["function"]], call.arguments)
