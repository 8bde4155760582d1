"""The calls of tools, as a rank makes them, without a model."""

import asyncio
import functools
import os
import re
import threading
from contextlib import contextmanager

import pytest
from support import PATIENCE, calling, column

from zrl import tool_schema
from zrl._host.calls import Host


@contextmanager
def turns_with(*tools, is_parallel=True):
    """Yields a function that makes a turn's calls, each a name and its arguments, and returns the results."""
    host = Host()
    names = [host.functions.add(tool) for tool in tools]
    with calling(host) as call:
        call("load_tools", tools=names, environment=None, is_parallel=is_parallel, has_rewards=True)
        call("begin_episodes", rows=[{}], timeout=PATIENCE)

        def turn(*requests, timeout=PATIENCE, **further):
            calls = [{"name": name, "arguments": arguments} for name, arguments in requests]
            return call("call_tools", episode=0, calls=calls, timeout=timeout, **further)["result"]

        yield turn


def read(disk: str, path: "str", root: str = "/") -> str:
    """Reads a file.

    Args:
        disk: The disk.
        path: The file.
        root: The folder that holds all files.
    """
    return f"{disk}:{root}{path}"


def test_a_partial_is_its_function_without_the_bound_arguments():
    bound = functools.partial(read, "c", root="/safe/")
    expected = {
        "name": "read",
        "description": "Reads a file.",
        "parameters": {
            "type": "object",
            "properties": {"path": {"type": "string", "description": "The file."}},
            "required": ["path"],
        },
        "return": {"type": "string"},
    }
    assert tool_schema(bound)["function"] == expected
    renamed = functools.update_wrapper(functools.partial(read, "d", root="/"), read)
    renamed.__name__ = "read_other"
    assert tool_schema(renamed)["function"] == {**expected, "name": "read_other"}

    with turns_with(bound, renamed) as turn:
        results = turn(
            ("read", {"path": "a"}), ("read", {"path": "a", "root": "/"}), ("read_other", {"path": "a"})
        )
    assert column(results, "content") == ["c:/safe/a", "{'error': 'Tool read has no argument root.'}", "d:/a"]


def test_a_callable_object_is_described_by_its_method():
    class Search:
        def __call__(self, limit: "int"):
            """Searches."""

    described = tool_schema(Search())["function"]
    assert described["description"] == "Searches."
    assert described["parameters"]["properties"] == {"limit": {"type": "integer"}}


@pytest.mark.parametrize("is_parallel", [True, False])
@pytest.mark.parametrize("awaits_first", [True, False])
def test_one_blocking_call_in_an_async_tool_fails_no_other(is_parallel, awaits_first):
    released = threading.Event()

    async def fetch(blocks: bool):
        if awaits_first:
            await asyncio.sleep(0.01)
        if blocks:
            released.wait()
        return "fetched"

    with turns_with(fetch, is_parallel=is_parallel) as turn:
        before, blocked = turn(("fetch", {"blocks": False}), ("fetch", {"blocks": True}), timeout=1)
        (later,) = turn(("fetch", {"blocks": False}), timeout=10)
        released.set()
    assert "took more than 1 seconds" in blocked["content"]
    assert (before["content"], later["content"]) == ("fetched", "fetched")
    (warning,) = column([before, blocked, later], "warning")
    assert "blocked the event loop" in warning and "released.wait()" in warning


def test_an_async_call_that_overruns_gives_back_its_lock():
    lock = asyncio.Lock()

    async def fetch(seconds: float):
        async with lock:
            return await asyncio.sleep(seconds, "fetched")

    with turns_with(fetch) as turn:
        assert turn(("fetch", {"seconds": PATIENCE}), timeout=0.5)[0]["failed"]
        assert turn(("fetch", {"seconds": 0}), timeout=10)[0]["content"] == "fetched"


def test_a_tool_on_the_main_thread_is_ended_in_a_regex_and_its_fork_never_answers():
    def match():
        return re.match("(a+)+$", "a" * 100 + "b")

    def fork():
        return "child" if (child := os.fork()) == 0 else f"parent {os.waitpid(child, 0)[1]}"

    with turns_with(match, fork, is_parallel=False) as turn:
        assert "took more than" in turn(("match", {}), timeout=0.5)[0]["content"]
        assert turn(("fork", {}))[0]["content"] == "parent 0"


def test_a_huge_output_or_exception_is_truncated_before_it_is_sent():
    def dump(fails: bool):
        if fails:
            raise ValueError("x" * 3_000_000)
        return "é" * 3_000_000

    with turns_with(dump) as turn:
        output, failure = turn(("dump", {"fails": False}), ("dump", {"fails": True}), most_bytes=1001)
        assert len(turn(("dump", {"fails": False}))[0]["content"]) == 3_000_000
    assert output["content"] == "é" * 500
    assert len(failure["content"]) == 1001 and len(failure["warning"]) < 100_000
