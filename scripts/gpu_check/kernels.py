"""Sums a Chrome trace's time by kernel."""

import json
import re
from collections import Counter
from pathlib import Path

from .machine import Facts

ON_THE_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
KERNELS_KEPT = 50
# libtorch's kernels are templates, whose names differ only after these words.
BOILERPLATE = re.compile(r"void |at::native::|\(anonymous namespace\)::|std::|c10::")
LONGEST_NAME = 160


def summarize_trace(trace: Path) -> Facts:
    """Returns the `kernels` that took longest, and under `gpu` how busy the GPU was.

    A trace without GPU events gives the outermost operators in place of kernels.
    """
    events = json.loads(trace.read_text(errors="replace"))["traceEvents"]
    on_gpu = [event for event in events if event.get("cat") in ON_THE_GPU]
    if not on_gpu:
        return {"kernels": by_name(outermost_operators(events))}
    return {"kernels": by_name(on_gpu), "gpu": activity(on_gpu)}


def by_name(events: list[Facts]) -> list[Facts]:
    microseconds: Counter[str] = Counter()
    calls: Counter[str] = Counter()
    for event in events:
        name = BOILERPLATE.sub("", event["name"])[:LONGEST_NAME]
        microseconds[name] += event["dur"]
        calls[name] += 1
    return [
        {"name": name, "calls": calls[name], "seconds": time / 1e6, "share": time / microseconds.total()}
        for name, time in microseconds.most_common(KERNELS_KEPT)
    ]


def activity(events: list[Facts]) -> Facts:
    """Returns for how long any stream was busy, between the first event's start and the last one's end."""
    intervals = sorted((event["ts"], event["ts"] + event["dur"]) for event in events)
    first_start = busy_until = intervals[0][0]
    busy = 0.0
    for start, end in intervals:
        if end > busy_until:
            busy += end - max(start, busy_until)
            busy_until = end
    span = busy_until - first_start
    return {"launches": len(events), "busy_seconds": busy / 1e6, "span_seconds": span / 1e6}


def outermost_operators(events: list[Facts]) -> list[Facts]:
    outermost, busy_until = [], 0.0
    for event in sorted(
        (event for event in events if event.get("cat") == "cpu_op"), key=lambda event: event["ts"]
    ):
        if event["ts"] >= busy_until:
            outermost.append(event)
            busy_until = event["ts"] + event["dur"]
    return outermost
