"""What the machine is, and `zrl doctor` at the full widths of Llama-3.1-8B."""

import json
import platform
from importlib import metadata

from ..running import write_llama_config
from .part import Failed, Part, run_within, tail
from .report import Facts, Machine
from .speed import LLAMA_8B, SMALL


def describe_machine(zrl: str, peak_tflops: float | None) -> Machine:
    versions: dict[str, str | None] = {"python": platform.python_version()}
    for package in metadata.distributions():
        if package.name == "torch" or package.name.startswith(("nvidia-nccl", "nvidia-cublas")):
            versions[package.name] = package.version
    try:
        ended = run_within(80, [zrl, "doctor", "--json", "--ranks=1", "--model=fixtures/aligned"])
        found = json.loads(ended.stdout)
    except (Failed, ValueError):
        # The parts will meet the same fault, and record it.
        return Machine(versions, [], None, None)

    known_peak = found["gpus"][0]["peak_flops"] if found["gpus"] else None
    peak = peak_tflops * 1e12 if peak_tflops else known_peak
    measured = found["precisions"]["bf16"]["per_second"]["matmul_flops"]
    return Machine(versions | found["versions"], found["gpus"], measured, peak)


def check(part: Part) -> None:
    def examine() -> Facts:
        model = write_llama_config(part.scratch, *(LLAMA_8B if part.machine.has_real_gpus else SMALL))
        # Each rank holds the CPU's side of every check too, about 12 GiB at this vocabulary.
        ranks = min(len(part.machine.gpus), 2) or 2
        return summarize(part, [f"--model={model}", f"--ranks={ranks}"])

    part.case("kernels at a model's widths", examine)
    if len(part.machine.gpus) > 2:
        part.case("all GPUs together", lambda: summarize(part, ["--model=fixtures/aligned"]))


def summarize(part: Part, options: list[str]) -> Facts:
    ended = part.run([part.zrl, "doctor", "--json", *options], 380)
    if not ended.stdout:
        raise Failed(tail(ended.stderr))
    found = json.loads(ended.stdout)
    sections = found["precisions"]
    checks = [(precision, check) for precision, section in sections.items() for check in section["checks"]]
    faults = [
        f"{precision} {check['name']}: {check['failure'] or check['error']}"
        for precision, check in checks
        if not check["passed"]
    ]
    rates = [
        f"{name.removesuffix('_bytes')} {rate / 1e9:.1f} GB/s"
        for name, rate in sections["bf16"]["per_second"].items()
        if name.endswith("_bytes") and rate
    ]
    headline = (
        f"{len(checks) - len(faults)} of {len(checks)} checks on {found['ranks']} ranks; {', '.join(rates)}"
    )
    return {"passed": found["passed"], "summary": "\n".join([headline, *faults]), "precisions": sections}
