"""The tools and environments of one rank's episodes, with the interface of TRL's `GRPOTrainer`."""

import concurrent.futures
import inspect
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ._channel import Call
from ._errors import InputError, blaming
from ._functions import accepted_by, name_of
from ._running import EventLoop, TimeLimit, result_of, start_timer
from ._schemas import tool_schema


class Episode:
    """An environment with its tools. It has a thread of its own, so a slow call delays no other episode.

    As in TRL, it is used again in later steps, and the environment's `reset` must clear its state.
    """

    def __init__(self, loop: EventLoop) -> None:
        self.environment: Any = None
        self.tools: dict[str, Callable[..., Any]] = {}
        self.schemas: list[dict[str, Any]] = []
        # An episode in which a call has overrun may still be running that call, and is not used again.
        self.is_stuck = False
        self._loop = loop
        self._start_thread()

    def start(self, function: Callable[..., Any], *arguments: Any) -> concurrent.futures.Future[Any]:
        """Calls a function, plain or async, on the episode's thread."""
        outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()

        def work() -> None:
            try:
                outcome.set_result(self._awaited(function(*arguments)))
            except BaseException as error:
                outcome.set_exception(error)

        self._work.put(work)
        return outcome

    def set_up(self, factory: Callable[[], Any] | None, tools: Sequence[Callable[..., Any]]) -> None:
        methods: list[Callable[..., Any]] = []
        if factory:
            self.environment = factory()
            for name, method in inspect.getmembers(self.environment, inspect.ismethod):
                if name not in ("reset", "get_reward") and not name.startswith("_"):
                    methods.append(method)
        for tool in [*tools, *methods]:
            if self.tools.setdefault(name_of(tool), tool) is not tool:
                raise ValueError(f"two tools are called `{name_of(tool)}`")
            self.schemas.append(tool_schema(tool))

    def reset(self, row: dict[str, Any]) -> Any:
        if self.environment is None:
            return None
        return self.environment.reset(**accepted_by(self.environment.reset, row))

    def call_tools(self, call: Call) -> None:
        """Starts a turn's calls, and replies when all have ended or their time is up."""
        requests = call.arguments["calls"]
        late = f"The tool took more than {call.arguments['timeout']:g} seconds."
        results = [failure(request["name"], late) for request in requests]

        def expire() -> None:
            # The thread is still in the call, so the rest of the episode needs another.
            self.is_stuck = True
            self.close()
            self._start_thread()
            call.reply(results)

        timer = start_timer(call.arguments["timeout"], expire)

        def finish(_future: concurrent.futures.Future[Any]) -> None:
            timer.cancel()
            call.reply(results)

        self.start(self._fill_in, requests, results).add_done_callback(finish)

    def close(self) -> None:
        self._work.put(None)

    def _fill_in(self, requests: list[dict[str, Any]], results: list[dict[str, Any]]) -> None:
        """Runs plain tools one after another, and async ones side by side."""
        running = {}
        for index, request in enumerate(requests):
            name = request["name"]
            try:
                if "error" in request or name not in self.tools:
                    raise ValueError(request.get("error", f"Tool {name} not found."))
                output = self.tools[name](**request["arguments"])
                if inspect.isawaitable(output):
                    running[index] = self._loop.start(output)
                else:
                    results[index] = success(name, output)
            except BaseException as error:
                results[index] = failure(name, str(error))
        for index, future in running.items():
            try:
                results[index] = success(requests[index]["name"], result_of(future))
            except BaseException as error:
                results[index] = failure(requests[index]["name"], str(error))

    def _awaited(self, value: Any) -> Any:
        return result_of(self._loop.start(value)) if inspect.isawaitable(value) else value

    def _start_thread(self) -> None:
        work: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

        def run() -> None:
            while function := work.get():
                function()

        self._work = work
        self.thread = threading.Thread(target=run, name="zrl episode", daemon=True)
        self.thread.start()


def success(name: str, output: Any) -> dict[str, Any]:
    return {"name": name, "content": str(output), "failed": False}


def failure(name: str, reason: str) -> dict[str, Any]:
    return {"name": name, "content": str({"error": reason}), "failed": True}


class Episodes:
    """The episodes that a rank is running, and the idle ones that it keeps for later steps."""

    def __init__(self, tools: Sequence[Callable[..., Any]], environment: Any, loop: EventLoop) -> None:
        """`environment` is None, a factory, or a dict of factories from which each row chooses."""
        self._tools = tools
        self._has_choice = isinstance(environment, Mapping)
        self._factories = dict(environment) if self._has_choice else {None: environment}
        self._loop = loop
        self._idle: dict[Any, list[Episode]] = {name: [] for name in self._factories}
        self._kinds: list[Any] = []
        self.running: list[Episode] = []

    def check(self, has_rewards: bool) -> bool:
        """Makes one environment of each kind, so that mistakes show early. Returns whether any has a tool."""
        samples = []
        for name, factory in self._factories.items():
            samples.append(Episode(self._loop))
            self._idle[name].append(samples[-1])
            with blaming("the set-up of the tools", InputError):
                result_of(samples[-1].start(samples[-1].set_up, factory, self._tools))
            if factory and not hasattr(samples[-1].environment, "reset"):
                raise InputError(f"the environment {name_of(factory)} needs a method `reset(self, **row)`")
        if not has_rewards and not any(hasattr(sample.environment, "get_reward") for sample in samples):
            raise InputError("grpo.rewards is empty, and the environment has no method `get_reward`")
        return any(sample.tools for sample in samples)

    def begin(self, rows: list[dict[str, Any]], limit: TimeLimit) -> list[dict[str, Any]]:
        """Resets an environment for each row. Returns each episode's tools and first observation."""
        self._release()
        steps = []
        for row in rows:
            kind = row.pop("environment", None) if self._has_choice else None
            if not isinstance(kind, str | None) or kind not in self._factories:
                known = ", ".join(map(str, self._factories))
                raise InputError(f"a row's `environment` is {kind!r:.60}, and must be one of {known}")
            if self._idle[kind]:
                episode = self._idle[kind].pop()
            else:
                episode = Episode(self._loop)
                steps.append((episode, episode.start(episode.set_up, self._factories[kind], self._tools)))
            self._kinds.append(kind)
            self.running.append(episode)
        self._wait_for(steps, "the environment's set-up", limit)

        resets = [(own, own.start(own.reset, row)) for own, row in zip(self.running, rows, strict=True)]
        observations = self._wait_for(resets, "the environment's reset", limit)
        return [
            {"tools": episode.schemas, "observation": None if seen is None else str(seen)}
            for episode, seen in zip(self.running, observations, strict=True)
        ]

    def environments(self) -> list[Any] | None:
        return [own.environment for own in self.running] if any(self._factories.values()) else None

    def rewards(self, limit: TimeLimit) -> list[Any]:
        """Returns each environment's own reward, or None for one that has no `get_reward`."""
        rewarding = [own for own in self.running if hasattr(own.environment, "get_reward")]
        calls = [(own, own.start(own.environment.get_reward)) for own in rewarding]
        rewards = dict(
            zip(rewarding, self._wait_for(calls, "the environment's get_reward", limit), strict=True)
        )
        return [rewards.get(own) for own in self.running]

    def close(self) -> None:
        self._release()
        for idle in self._idle.values():
            while idle:
                idle.pop().close()

    def _release(self) -> None:
        while self.running:
            episode = self.running.pop()
            kind = self._kinds.pop()
            if episode.is_stuck:
                episode.close()
            else:
                self._idle[kind].append(episode)

    def _wait_for(
        self, calls: list[tuple[Episode, concurrent.futures.Future[Any]]], culprit: str, limit: TimeLimit
    ) -> list[Any]:
        results = []
        for episode, future in calls:
            limit.watch(culprit, episode.thread)
            with blaming(culprit):
                results.append(result_of(future))
        return results
