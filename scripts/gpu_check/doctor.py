"""Runs `zrl doctor` on several ranks, at the dimensions of Llama-3.1-8B."""

import json
from pathlib import Path

from .machine import Facts, rates_of
from .models import write_model
from .page import describe_bandwidths
from .part import Failed, Part

# Each rank holds the CPU's side of every check too, about 12 GiB at this vocabulary, so more may not fit.
RANKS_AT_FULL_SIZE = 2


def check(part: Part) -> None:
    def at_full_size() -> Facts:
        model = write_model("llama-3.1-8b", part.scratch, is_small=not part.machine.has_real_gpus)
        return examine(part, model, RANKS_AT_FULL_SIZE)

    part.case("kernels at the dimensions of llama-3.1-8b", at_full_size)
    gpus = len(part.machine.gpus)
    if gpus > RANKS_AT_FULL_SIZE:
        part.case("all GPUs together", lambda: examine(part, Path("fixtures/aligned"), gpus))


def examine(part: Part, model: Path, ranks: int) -> Facts:
    ended = part.run_ranks([part.zrl, "doctor", "--json", f"--model={model}"], ranks, 420)
    if not ended.stdout:
        raise Failed(ended.explain())
    found = json.loads(ended.stdout)
    if found["ranks"] != ranks:
        raise Failed(f"it ran on {found['ranks']} ranks, and not on {ranks}")

    checks = {precision: section["checks"] for precision, section in found["precisions"].items()}
    faults = [
        f"{precision} {check['name']}: {check['failure'] or check['error']}"
        for precision in checks
        for check in checks[precision]
        if not check["passed"]
    ]
    count = sum(map(len, checks.values()))
    headline = f"{count - len(faults)} of {count} checks on {part.machine.describe_ranks(ranks)}"
    facts = {"passed": found["passed"], "checks": checks}
    # Ranks on one GPU take turns on it and talk through sockets, so their rates describe no GPU and no link.
    if not part.machine.shares_a_gpu(ranks):
        facts["per_second"] = rates = rates_of(found)
        headline += f"; {describe_bandwidths(rates['bf16'])}"
        if part.machine.has_real_gpus:
            part.report.rates_across_gpus = rates
    return facts | {"summary": "\n".join([headline, *faults])}
