"""Runs the cases of one part within its time, and records each however it ends."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from . import processes
from .machine import Facts, Machine
from .page import CUT_OFF, FAILED, OK, PEER_FAILED, SKIPPED, describe_case
from .processes import Ended
from .report import Report

# No case gets anywhere in less time than this.
SECONDS_TO_BEGIN = 3


class Failed(Exception):
    """Ends a case, with the message as its summary."""

    status = FAILED


class Skipped(Failed):
    status = SKIPPED


class CutOff(Failed):
    status = CUT_OFF


class PeerFailed(Failed):
    status = PEER_FAILED


@dataclass
class Part:
    name: str
    zrl: str
    report: Report
    # The value of `time.monotonic()` at which the part has to end.
    deadline: float
    # The running case's folder, which is removed when the case ends.
    scratch: Path = field(init=False)
    # The records of the cases so far. The last is the running one's.
    cases: list[Facts] = field(default_factory=list)

    @property
    def machine(self) -> Machine:
        return self.report.machine

    def case(self, name: str, measure: Callable[[], Facts]) -> Facts:
        """Runs a case, and returns its record.

        `measure` returns a `summary` and its figures, with `passed` false if they are wrong.
        """
        began = time.monotonic()
        record: Facts = {"name": name, "began": time.strftime("%Y-%m-%dT%H:%M:%S%z")}
        self.cases.append(record)
        # This stays in the report if the check itself is killed.
        self.note(status=CUT_OFF, summary="it began, and has not ended")
        try:
            if self.deadline - began < SECONDS_TO_BEGIN:
                raise CutOff("the part's time ran out before it began")
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
                self.scratch = Path(scratch)
                facts = measure()
            facts["status"] = OK if facts.pop("passed", True) else FAILED
        except Failed as reason:
            facts = {"status": reason.status, "summary": str(reason)}
        except Exception as error:
            facts = {"status": FAILED, "summary": repr(error)}
        self.note(seconds=round(time.monotonic() - began, 1), **facts)
        print(describe_case(record), flush=True)
        return record

    def note(self, **facts: object) -> None:
        """Adds facts to the running case. They are written at once, so that they survive a cut."""
        self.cases[-1].update(facts)
        self.report.record(self.name, dict(self.cases[-1]))

    def end(self) -> None:
        # An earlier result may be all that is known of a case that this run did not get to.
        if all(case["status"] != CUT_OFF for case in self.cases):
            self.report.keep_only(self.name, [case["name"] for case in self.cases])

    def run(
        self,
        command: list[str],
        seconds: float,
        environment: dict[str, str] | None = None,
        until: Callable[[], bool] = lambda: False,
    ) -> Ended:
        """Does what `processes.run` does, but raises CutOff if the part's time runs out first."""
        left = self.deadline - time.monotonic()
        ended = processes.run(command, min(seconds, left), environment, until)
        if ended.timed_out and left < seconds:
            raise CutOff(f"the part's time ran out, and {ended.explain()}")
        return ended

    def run_ranks(
        self, command: list[str], ranks: int, seconds: float, until: Callable[[], bool] = lambda: False
    ) -> Ended:
        """Runs a command of zrl on exactly this many ranks, which share one GPU if there are too few."""
        shares_a_gpu = self.machine.shares_a_gpu(ranks)
        self.note(ranks=ranks, shares_a_gpu=shares_a_gpu)
        environment = {"ZRL_SHARE_GPU": "1"} if shares_a_gpu else {}
        return self.run([*command, f"--ranks={ranks}"], seconds, environment, until)


def require_success(ended: Ended) -> None:
    if ended.status == 2 and "does not fit" in ended.stderr:
        raise Skipped(ended.stderr.strip().splitlines()[-1])
    if ended.status:
        raise Failed(ended.explain())
