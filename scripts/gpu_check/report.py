"""The report, as JSON and as a page of text. It is written after each case, in case the run is cut off."""

import json
import textwrap
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

Facts = dict[str, Any]
KERNELS_ON_THE_PAGE = 8


@dataclass
class Machine:
    versions: dict[str, str | None]
    gpus: list[Facts]
    # The dense bf16 rates of one GPU in FLOP/s, as measured and as its data sheet has it.
    measured_flops: float | None
    data_sheet_flops: float | None

    @property
    def has_real_gpus(self) -> bool:
        return bool(self.gpus) and "Simulated" not in self.gpus[0]["name"]

    def describe(self) -> str:
        if not self.gpus:
            return "the CPU"
        return f"{len(self.gpus)} x {self.gpus[0]['name']} of {self.gpus[0]['memory'] / 2**30:.0f} GiB"


class Report:
    def __init__(self, folder: Path, machine: Machine) -> None:
        self.folder, self.machine = folder, machine
        self.parts: dict[str, list[Facts]] = {}
        folder.mkdir(parents=True, exist_ok=True)
        # Parts that were run one at a time on the same machine add up to one report.
        if (folder / "report.json").exists():
            earlier = json.loads((folder / "report.json").read_text())
            if all(earlier["machine"][key] == asdict(machine)[key] for key in ("versions", "gpus")):
                self.parts = earlier["parts"]

    def begin(self, part: str) -> None:
        self.parts[part] = []

    def add(self, part: str, case: Facts) -> None:
        self.parts[part].append(case)
        print(describe_case(case), flush=True)
        whole = {"passed": not self.failures(), "machine": asdict(self.machine), "parts": self.parts}
        (self.folder / "report.json").write_text(json.dumps(whole, indent=1))
        (self.folder / "report.txt").write_text(self.page())

    def failures(self) -> list[Facts]:
        return [case for cases in self.parts.values() for case in cases if case["status"] == "failed"]

    def verdict(self) -> str:
        failed = len(self.failures())
        return f"{f'{failed} cases failed' if failed else 'No case failed'} on {self.machine.describe()}."

    def page(self) -> str:
        machine = self.machine
        lines = [self.verdict(), ", ".join(f"{name} {version}" for name, version in machine.versions.items())]
        if not machine.has_real_gpus:
            lines.append("No figure here is a real GPU's.")
        rates = {"measured": machine.measured_flops, "data sheet": machine.data_sheet_flops}
        known = [f"{name} {rate / 1e12:.4g} TFLOP/s" for name, rate in rates.items() if rate]
        lines.append(f"A large bf16 matmul: {', '.join(known) or 'not measured'}")
        for part, cases in self.parts.items():
            lines += [f"\n== {part}", *map(describe_case, cases)]
        return "\n".join(lines) + "\n"


def describe_case(case: Facts) -> str:
    first, _, rest = case["summary"].partition("\n")
    details = rest.splitlines() + [
        f"{kernel['share']:6.1%} {kernel['calls']:6} x {kernel['name'][:80]}"
        for kernel in case.get("kernels", [])[:KERNELS_ON_THE_PAGE]
    ]
    lines = [
        f"  {case['status']:8}{case['name']}: {first}",
        *(textwrap.indent(line, " " * 12) for line in details),
    ]
    return "\n".join(lines)
