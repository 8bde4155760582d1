"""Answers the calls of a run's ranks, in the caller's process or in a worker's."""

import queue
import socket
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from .._channel import Call, Connection
from .._errors import Abandoned, Error, InputError, blaming
from .._functions import Functions
from . import hub, loss, rewards
from .episodes import Episodes
from .event_loop import EventLoop
from .fingerprint.digest import Fingerprints
from .running import TimeLimit
from .tracking import Tracking


class Host:
    """Holds the user's functions, and runs them when a rank asks.

    Whoever owns the host takes calls from `calls` and passes them to `answer`. Rewards and losses therefore
    run one at a time on that thread, where they can use signals, as math-verify does.
    """

    def __init__(self) -> None:
        # The ranks' paths are relative to this, wherever one of the user's functions goes later.
        self.working_directory = Path.cwd()
        self.functions = Functions(self.working_directory)
        self.calls: queue.SimpleQueue[Call] = queue.SimpleQueue()
        # This is the exception from the user's code that has last failed a call.
        self.cause: BaseException | None = None
        self.on_metrics: Callable[[dict[str, Any]], Any] | None = None
        self._tracking: Tracking | None = None
        self._fingerprints = Fingerprints()
        self._loop = EventLoop()
        self._episodes: dict[Connection | None, Episodes] = {}
        self._handlers: dict[str, Callable[[Call], Any]] = {
            "load": self._load,
            "fingerprint": self._fingerprint,
            "load_tools": self._load_tools,
            "begin_episodes": self._begin_episodes,
            "reset_episode": self._reset_episode,
            "call_tools": self._call_tools,
            "grade": self._grade,
            "loss": self._differentiate,
            "begin_tracking": self._begin_tracking,
            "track": self._track,
            "end_tracking": self._end_tracking,
            "check_hub": self._check_hub,
            "push_to_hub": self._push_to_hub,
        }

    def attach(self, channel: socket.socket) -> threading.Thread:
        """Starts to receive a rank's calls. The thread ends when the rank closes its channel."""

        def receive() -> None:
            for call in Connection(channel).calls():
                # A tool starts at once, whatever the owner's thread is busy with.
                if call.name == "call_tools" and self._episodes[call.connection].is_parallel:
                    self._call_tools(call)
                elif call.name == "reset_episode" and self._episodes[call.connection].is_parallel:
                    # A slow environment must not delay the start of the other episodes.
                    threading.Thread(target=self.answer, args=(call,), name="zrl reset", daemon=True).start()
                elif call.name in ("check_hub", "push_to_hub"):
                    # The rank can stop waiting for the Hub, and then the owner's thread must be free.
                    threading.Thread(target=self.answer, args=(call,), name="zrl hub", daemon=True).start()
                else:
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
        if self._tracking:
            self._tracking.end(None)
        for episodes in self._episodes.values():
            episodes.close()
        self._loop.close()
        self._fingerprints.close()
        self.functions.forget_files()

    def _load(self, call: Call) -> None:
        for name in call.arguments["functions"]:
            found = self.functions[name]
            # An environment may be a dict of factories.
            if not all(map(callable, found.values() if isinstance(found, Mapping) else [found])):
                raise InputError(f"{name} is neither a function nor a class")
            # The digest is taken now, before the function or an environment's constructor has run.
            self._fingerprints.of(found)

    def _fingerprint(self, call: Call) -> list[str]:
        return [self._fingerprints.of(self.functions[name]) for name in call.arguments["functions"]]

    def _load_tools(self, call: Call) -> bool:
        tools = [self.functions[name] for name in call.arguments["tools"]]
        name = call.arguments["environment"]
        episodes = Episodes(
            tools, self.functions[name] if name else None, self._loop, call.arguments["is_parallel"]
        )
        if earlier := self._episodes.get(call.connection):
            earlier.close()
        self._episodes[call.connection] = episodes
        return episodes.check(call.arguments["has_rewards"])

    def _begin_episodes(self, call: Call) -> None:
        self._episodes[call.connection].begin(call.arguments["rows"])

    def _reset_episode(self, call: Call) -> dict[str, Any]:
        limit = TimeLimit(call, "grpo.timeout", self._loop)
        with limit.enforced():
            return self._episodes[call.connection].reset(call.arguments["episode"], limit)

    def _call_tools(self, call: Call) -> None:
        """The episode replies by itself, once the tools have ended."""
        self._episodes[call.connection].running[call.arguments["episode"]].call_tools(call)

    def _grade(self, call: Call) -> list[dict[str, Any]]:
        further = {"trainer_state": call.arguments["trainer_state"]}
        episodes = self._episodes.get(call.connection)
        if episodes and (environments := episodes.environments()):
            further["environments"] = environments

        limit = TimeLimit(call, "grpo.timeout", self._loop)
        with limit.enforced():
            own_rewards = episodes.rewards(limit) if episodes else []
            # A reward without a function is that of the environment itself.
            functions = {
                rule["name"]: self.functions[rule["function"]] if rule["function"] else lambda: own_rewards
                for rule in call.arguments["functions"]
            }
            return rewards.grade(functions, call.arguments["samples"], further, self._loop, limit)

    def _differentiate(self, call: Call) -> dict[str, Any]:
        limit = TimeLimit(call, "train.timeout", self._loop)
        limit.watch("the loss")
        with limit.enforced():
            return loss.differentiate(self.functions[call.arguments["function"]], call.arguments)

    def _begin_tracking(self, call: Call) -> dict[str, Any]:
        ids_file = self.working_directory / call.arguments["ids_file"]
        self._tracking = Tracking(**{**call.arguments, "ids_file": ids_file})
        return self._state_of_tracking()

    def _track(self, call: Call) -> dict[str, Any]:
        if self._tracking:
            self._tracking.add(call.arguments["line"])
        try:
            if self.on_metrics:
                with blaming("on_metrics"):
                    self.on_metrics(call.arguments["line"])
        except Error as error:
            # A rank takes a failed call for a broken tracker, and goes on. This failure must end the run.
            self.cause = error.__cause__
            return {**self._state_of_tracking(), "failure": str(error)}
        return self._state_of_tracking()

    def _end_tracking(self, call: Call) -> dict[str, Any]:
        if self._tracking:
            self._tracking.end(call.arguments["status"])
        return self._state_of_tracking()

    def _state_of_tracking(self) -> dict[str, Any]:
        return {
            "is_active": bool(self.on_metrics or (self._tracking and self._tracking.is_active())),
            "warnings": self._tracking.take_warnings() if self._tracking else [],
        }

    def _check_hub(self, call: Call) -> None:
        hub.check_hub(call.arguments["repo"], call.arguments["is_private"])

    def _push_to_hub(self, call: Call) -> None:
        folder = self.working_directory / call.arguments["folder"]
        hub.push_to_hub(folder, call.arguments["repo"], call.arguments["is_private"], self.working_directory)
