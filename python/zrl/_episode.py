"""One episode's environment and tools, with the interface of TRL's `GRPOTrainer`."""

import concurrent.futures
import inspect
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

from ._channel import Call
from ._errors import Abandoned, users_traceback
from ._functions import accepted_by, name_of
from ._running import EventLoop, TimeLimit, result_of, start_timer
from ._schemas import tool_schema


class Episode:
    """An environment with its tools. As in TRL, it is used again in later steps, after a `reset`."""

    def __init__(self, loop: EventLoop, is_parallel: bool, tools_that_failed: set[str]) -> None:
        """A parallel episode has a thread of its own, so that its slow calls delay no other episode."""
        self.environment: Any = None
        self.tools: dict[str, Callable[..., Any]] = {}
        self.schemas: list[dict[str, Any]] = []
        # An episode in which a call has overrun is in an unknown state, and is not used again.
        self.is_stuck = False
        self.thread = threading.current_thread()
        self._loop = loop
        self._tools_that_failed = tools_that_failed
        self._work: queue.SimpleQueue[Callable[[], None] | None] | None = None
        if is_parallel:
            self._start_thread()

    def start(self, function: Callable[..., Any], *arguments: Any) -> concurrent.futures.Future[Any]:
        """Calls a function, plain or async, on the episode's thread."""
        outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()

        def work() -> None:
            try:
                value = function(*arguments)
                outcome.set_result(
                    result_of(self._loop.start(value)) if inspect.isawaitable(value) else value
                )
            except Abandoned:
                raise
            except BaseException as error:
                outcome.set_exception(error)

        if self._work:
            self._work.put(work)
        else:
            work()
        return outcome

    def set_up(self, factory: Callable[[], Any] | None, tools: Sequence[Callable[..., Any]]) -> None:
        methods = []
        if factory:
            self.environment = factory()
            # The class is searched, since searching the instance would run its properties.
            for name, _ in inspect.getmembers(type(self.environment), inspect.isfunction):
                if name not in ("reset", "get_reward") and not name.startswith("_"):
                    methods.append(getattr(self.environment, name))
        for tool in [*tools, *methods]:
            if self.tools.setdefault(name_of(tool), tool) is not tool:
                raise ValueError(f"two tools are called `{name_of(tool)}`")
            self.schemas.append(tool_schema(tool))

    def reset(self, row: dict[str, Any]) -> Any:
        if self.environment is None:
            return None
        return self.environment.reset(**accepted_by(self.environment.reset, row))

    def call_tools(self, call: Call) -> None:
        """Makes a turn's calls, and replies when all have ended or their time is up."""
        requests = call.arguments["calls"]
        late = f"The tool took more than {call.arguments['timeout']:g} seconds."
        results = [failure(request["name"], late) for request in requests]

        def expire() -> None:
            self.is_stuck = True
            if self._work:
                # The thread is still in the call, so the rest of the episode needs another.
                self.close()
                self._start_thread()
            call.reply(results)

        if not self._work:
            with TimeLimit(call, "grpo.timeout", self._loop).enforced(expire):
                self._fill_in(requests, results)
            call.reply(results)
            return

        def finish(_future: concurrent.futures.Future[Any]) -> None:
            timer.cancel()
            call.reply(results)

        timer = start_timer(call.arguments["timeout"], expire)
        self.start(self._fill_in, requests, results).add_done_callback(finish)

    def close(self) -> None:
        if self._work:
            self._work.put(None)

    def _fill_in(self, requests: list[dict[str, Any]], results: list[dict[str, Any]]) -> None:
        """Runs plain tools one after another, and async ones side by side."""
        running = {}
        for index, request in enumerate(requests):
            name = request["name"]
            if "error" in request or name not in self.tools:
                results[index] = failure(name, request.get("error", f"Tool {name} not found."))
                continue
            try:
                output = self.tools[name](**request["arguments"])
                if inspect.isawaitable(output):
                    running[index] = self._loop.start(output)
                else:
                    results[index] = success(name, output)
            except BaseException as error:
                results[index] = self._raised(name, error)
        for index, future in running.items():
            try:
                results[index] = success(requests[index]["name"], result_of(future))
            except BaseException as error:
                results[index] = self._raised(requests[index]["name"], error)

    def _raised(self, name: str, error: BaseException) -> dict[str, Any]:
        """Returns the model's message. The user sees each tool's first exception too, in case it is a bug."""
        if isinstance(error, Abandoned):
            raise error
        result = failure(name, str(error))
        if name not in self._tools_that_failed:
            self._tools_that_failed.add(name)
            told = f"the tool `{name}` has raised an exception, which the model is told of. This is its first"
            result["warning"] = f"{told}:\n{users_traceback(error)}"
        return result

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
