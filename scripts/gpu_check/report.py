"""The results so far. Each change replaces report.json and report.txt atomically, so both survive a cut.

report.json has `device` and `precisions` as `zrl doctor --json` prints them, so `train.rates` can name it.
"""

import copy
import json
import os
import time
from dataclasses import asdict
from pathlib import Path

from .machine import Facts, Machine
from .page import CUT_OFF, FAILED, render_page


class Report:
    def __init__(self, folder: Path) -> None:
        """Goes on with the report in `folder`, so that parts which are run one at a time add up."""
        self.folder, self.path = folder, folder / "report.json"
        self.machine = Machine()
        self.parts: dict[str, list[Facts]] = {}
        # The doctor's `per_second` for each precision, from ranks that each had a real GPU.
        self.rates_across_gpus: dict[str, Facts] = {}
        folder.mkdir(parents=True, exist_ok=True)
        if self.path.exists():
            try:
                earlier = json.loads(self.path.read_text())
                self.machine = Machine(**earlier["machine"])
                self.parts, self.rates_across_gpus = earlier["parts"], earlier["rates_across_gpus"]
            except (ValueError, KeyError, TypeError):
                self.start_anew()
        self.write()

    def start_anew(self) -> None:
        """Keeps the earlier report under another name, since its figures cannot be mixed with new ones."""
        self.path.rename(self.folder / f"report-before-{time.strftime('%Y%m%d-%H%M%S')}.json")
        self.machine, self.parts, self.rates_across_gpus = Machine(), {}, {}

    def set_machine(self, machine: Machine) -> None:
        if self.parts and not machine.is_same_as(self.machine):
            self.start_anew()
        self.machine = machine
        self.write()

    def record(self, part: str, case: Facts) -> None:
        """Adds or replaces a case. One that is cut off keeps the last result of its name as `earlier`."""
        cases = self.parts.setdefault(part, [])
        names = [known["name"] for known in cases]
        if case["name"] in names:
            index = names.index(case["name"])
            replaced = cases[index]
            earlier = replaced.get("earlier") if replaced["status"] == CUT_OFF else replaced
            cases[index] = case | {"earlier": earlier} if earlier and case["status"] == CUT_OFF else case
        else:
            cases.append(case)
        self.write()

    def keep_only(self, part: str, names: list[str]) -> None:
        """Puts a part's cases in this order, and drops those that only an earlier run had."""
        cases = {case["name"]: case for case in self.parts.get(part, [])}
        self.parts[part] = [cases[name] for name in names]
        self.write()

    def count(self, status: str) -> int:
        return sum(case["status"] == status for cases in self.parts.values() for case in cases)

    def has_passed(self) -> bool:
        return bool(self.parts) and not (self.machine.failure or self.count(FAILED) or self.count(CUT_OFF))

    def verdict(self) -> str:
        cases = sum(map(len, self.parts.values()))
        counts = f"{self.count(FAILED)} failed and {self.count(CUT_OFF)} cut off"
        return f"{cases} cases on {self.machine.describe()}: {counts}."

    def rates(self) -> dict[str, Facts]:
        """Returns one rank's rates. Those that it takes several ranks to measure come from separate GPUs."""
        rates = copy.deepcopy(self.machine.rates)
        for precision, alone in rates.items():
            for name, rate in self.rates_across_gpus.get(precision, {}).items():
                if alone.get(name) is None:
                    alone[name] = rate
        return rates

    def write(self) -> None:
        whole = {
            "passed": self.has_passed(),
            "device": "cuda" if self.machine.gpus else "cpu",
            "precisions": {precision: {"per_second": rates} for precision, rates in self.rates().items()},
            "machine": asdict(self.machine),
            "rates_across_gpus": self.rates_across_gpus,
            "parts": self.parts,
        }
        replace_file(self.path, json.dumps(whole, indent=1))
        page = render_page(self.verdict(), self.machine, self.rates().get("bf16", {}), self.parts)
        replace_file(self.folder / "report.txt", page)


def replace_file(path: Path, text: str) -> None:
    staged = path.with_name(f".{path.name}.new")
    with open(staged, "w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    staged.replace(path)
