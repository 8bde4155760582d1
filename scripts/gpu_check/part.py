"""Runs the cases of one part within its time, and records each whether it passes or not."""

import os
import signal
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from .report import Facts, Machine, Report

# With the description of the machine before it, a part then ends within ten minutes.
SECONDS_FOR_A_PART = 500
LINES_OF_AN_ERROR = 12


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


def run_within(seconds: float, command: list[str]) -> subprocess.CompletedProcess[str]:
    """Kills the command with all its ranks if it takes longer."""
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, start_new_session=True) as process:
        try:
            stdout, stderr = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise Failed(f"it did not end within {seconds:.0f} s\n{tail(process.communicate()[1])}") from None
        except KeyboardInterrupt:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def tail(text: str) -> str:
    return "\n".join(text.splitlines()[-LINES_OF_AN_ERROR:])


@dataclass
class Part:
    name: str
    zrl: str
    machine: Machine
    report: Report
    scratch: Path
    deadline: float = field(default_factory=lambda: time.monotonic() + SECONDS_FOR_A_PART)

    def __post_init__(self) -> None:
        self.report.begin(self.name)

    def case(self, name: str, measure: Callable[[], Facts]) -> None:
        """`measure` returns a `summary` and its figures, with `passed` false if they are wrong."""
        began = time.monotonic()
        try:
            facts = measure()
            status = "ok" if facts.pop("passed", True) else "failed"
        except Skipped as reason:
            status, facts = "skipped", {"summary": str(reason)}
        except Exception as error:
            summary = str(error) if isinstance(error, Failed) else repr(error)
            status, facts = "failed", {"summary": summary}
        seconds = round(time.monotonic() - began, 1)
        self.report.add(self.name, {"name": name, "status": status, "seconds": seconds, **facts})

    def run(self, command: list[str], seconds: float) -> subprocess.CompletedProcess[str]:
        left = self.deadline - time.monotonic()
        if left < 1:
            raise Failed("the part's time ran out before this case")
        return run_within(min(seconds, left), command)

    def output_of(self, command: list[str], seconds: float) -> str:
        ended = self.run(command, seconds)
        if ended.returncode == 2 and "does not fit" in ended.stderr:
            raise Skipped(ended.stderr.splitlines()[-1])
        if ended.returncode:
            raise Failed(f"it ended with status {ended.returncode}\n{tail(ended.stderr)}")
        return ended.stdout
