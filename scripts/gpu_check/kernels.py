"""Sums a Chrome trace's time by kernel."""

import json
from collections import Counter
from pathlib import Path

from .report import Facts

ON_THE_GPU = ("kernel", "gpu_memcpy", "gpu_memset")


def by_kernel(trace: Path) -> list[Facts]:
    """The longest comes first. A trace without GPU events gives the outermost operators in their place."""
    events = json.loads(trace.read_text())["traceEvents"]
    timed = [event for event in events if event.get("cat") in ON_THE_GPU] or outermost_operators(events)
    microseconds: Counter[str] = Counter()
    for event in timed:
        microseconds[event["name"]] += event["dur"]
    calls, total = Counter(event["name"] for event in timed), sum(microseconds.values())
    return [
        {"name": name, "calls": calls[name], "seconds": time / 1e6, "share": time / total}
        for name, time in microseconds.most_common()
    ]


def outermost_operators(events: list[Facts]) -> list[Facts]:
    outermost, busy_until = [], 0.0
    for event in sorted(
        (event for event in events if event.get("cat") == "cpu_op"), key=lambda event: event["ts"]
    ):
        if event["ts"] >= busy_until:
            outermost.append(event)
            busy_until = event["ts"] + event["dur"]
    return outermost
