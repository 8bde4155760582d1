"""Makes the tool calls of one turn of an episode, and turns their outcomes into messages for the model."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from .._channel import Call
from .._errors import Abandoned, users_traceback
from .._forks import ending_forks
from .._functions import bound_keywords
from .event_loop import EventLoop, Outcome
from .running import result_of

# Once a turn's time is up, the event loop has this long to show that it is not blocked.
LOOP_RESPONSE_SECONDS = 1.0
# A traceback repeats its exception's message, which may hold all of a tool's output.
LONGEST_WARNING_BYTES = 20_000


class Turn:
    def __init__(
        self,
        call: Call,
        tools: Mapping[str, Callable[..., Any]],
        loop: EventLoop,
        tools_that_failed: set[str],
    ) -> None:
        self._call = call
        self._tools = tools
        self._loop = loop
        self._tools_that_failed = tools_that_failed
        self._requests: list[dict[str, Any]] = call.arguments["calls"]
        late = f"The tool took more than {call.arguments['timeout']:g} seconds."
        self._results = [self._failure(request["name"], late) for request in self._requests]
        self._running: dict[int, Outcome] = {}
        self._has_expired = False

    def run(self) -> None:
        """Runs plain tools one after another, and async ones side by side."""
        for index, request in enumerate(self._requests):
            if self._has_expired:
                return
            try:
                self._start(index, request)
            except BaseException as error:
                self._record_exception(index, error)
        if self._running:
            # Calls that wait behind a blocking one then have half of their time left, on a new loop.
            self._loop.replace_if_blocked(self._call.arguments["timeout"] / 2)
        for index, outcome in self._running.items():
            try:
                self._record_output(index, result_of(outcome))
            except BaseException as error:
                self._record_exception(index, error)

    def expire(self) -> None:
        """Replies with the results that there are, and ends the async calls that are still running."""
        self._has_expired = True
        running = dict(self._running)
        for index, outcome in running.items():
            # `run` waits for the calls in order, so it may not have seen that a later one has succeeded.
            if outcome.done() and not outcome.exception():
                with contextlib.suppress(Exception):
                    self._results[index] = self._success(self._requests[index]["name"], outcome.result())
            self._loop.cancel(outcome)
        if running:
            self._loop.replace_if_blocked(LOOP_RESPONSE_SECONDS)
        self._send()

    def reply(self) -> None:
        if not self._has_expired:
            self._send()

    def _send(self) -> None:
        results = list(self._results)
        if results and "warning" not in results[0] and (warning := self._loop.take_warning()):
            results[0] = {**results[0], "warning": warning}
        self._call.reply(results)

    def _start(self, index: int, request: dict[str, Any]) -> None:
        name = request["name"]
        if "error" in request or name not in self._tools:
            self._results[index] = self._failure(name, request.get("error", f"Tool {name} not found."))
            return
        # The model must not replace a value that the user has bound, such as a sandbox's root.
        if bound := sorted(bound_keywords(self._tools[name]) & set(request["arguments"])):
            self._results[index] = self._failure(name, f"Tool {name} has no argument {bound[0]}.")
            return
        with ending_forks():
            output = self._tools[name](**request["arguments"])
        if inspect.isawaitable(output):
            self._running[index] = self._loop.start(output)
        else:
            self._record_output(index, output)

    def _record_output(self, index: int, output: Any) -> None:
        if not self._has_expired:
            self._results[index] = self._success(self._requests[index]["name"], output)

    def _record_exception(self, index: int, error: BaseException) -> None:
        """The model gets the message. The user sees each tool's first exception too, in case it is a bug."""
        if isinstance(error, Abandoned):
            raise error
        if self._has_expired:
            return
        name = self._requests[index]["name"]
        result = self._failure(name, str(error))
        if name not in self._tools_that_failed:
            self._tools_that_failed.add(name)
            told = f"the tool `{name}` has raised an exception, which the model is told of. This is its first"
            result["warning"] = truncated(f"{told}:\n{users_traceback(error)}", LONGEST_WARNING_BYTES)
        self._results[index] = result

    def _success(self, name: str, output: Any) -> dict[str, Any]:
        content = truncated(str(output), self._call.arguments.get("most_bytes"))
        return {"name": name, "content": content, "failed": False}

    def _failure(self, name: str, reason: str) -> dict[str, Any]:
        return {**self._success(name, {"error": reason}), "failed": True}


def truncated(text: str, most_bytes: int | None) -> str:
    """Returns the whole characters in the first `most_bytes` bytes of a text's UTF-8."""
    if most_bytes is None:
        return text
    return text[:most_bytes].encode(errors="replace")[:most_bytes].decode(errors="ignore")
