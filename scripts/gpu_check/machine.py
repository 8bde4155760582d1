"""Finds the machine's GPUs, its software, and the rates of one rank."""

import json
import platform
import sys
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

from . import processes

Facts = dict[str, Any]
ASK_TORCH_FOR_GPUS = """
import json, torch
gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
print(json.dumps([{"name": gpu.name, "memory": gpu.total_memory, "peak_flops": None} for gpu in gpus]))
"""


@dataclass
class Machine:
    versions: dict[str, str | None] = field(default_factory=dict)
    gpus: list[Facts] = field(default_factory=list)
    # The dense bf16 rate of one GPU in FLOP/s, as its data sheet has it.
    data_sheet_flops: float | None = None
    # The doctor's `per_second` for each precision, from a run on one rank.
    rates: dict[str, Facts] = field(default_factory=dict)
    # The reason why the doctor did not describe the machine.
    failure: str | None = None

    @property
    def has_real_gpus(self) -> bool:
        return bool(self.gpus) and "Simulated" not in self.gpus[0]["name"]

    @property
    def measured_flops(self) -> float | None:
        return self.rates.get("bf16", {}).get("matmul_flops")

    def is_same_as(self, other: "Machine") -> bool:
        return self.versions == other.versions and self.describe() == other.describe()

    def shares_a_gpu(self, ranks: int) -> bool:
        return 0 < len(self.gpus) < ranks

    def describe(self) -> str:
        if not self.gpus:
            return "the CPU" if self.versions else "a machine that is not described yet"
        return f"{len(self.gpus)} x {self.gpus[0]['name']} of {self.gpus[0]['memory'] / 2**30:.0f} GiB"

    def describe_ranks(self, ranks: int) -> str:
        if ranks == 1:
            return "1 rank"
        return f"{ranks} ranks that share one GPU" if self.shares_a_gpu(ranks) else f"{ranks} ranks"


def describe_machine(zrl: str, peak_tflops: float | None) -> Machine:
    machine = Machine({"python": platform.python_version()})
    for package in metadata.distributions():
        name = package.name or ""
        if name in ("torch", "triton") or name.startswith(("nvidia-nccl", "nvidia-cublas")):
            machine.versions[name] = package.version

    ended = processes.run([zrl, "doctor", "--json", "--ranks=1", "--model=fixtures/aligned"], 180)
    try:
        found = json.loads(ended.stdout)
    except ValueError:
        # Training may work where the doctor does not, and it must then still run at the published shapes.
        machine.failure = ended.explain()
        asked = processes.run([sys.executable, "-c", ASK_TORCH_FOR_GPUS], 30)
        machine.gpus = json.loads(asked.stdout) if asked.status == 0 else []
    else:
        machine.versions |= found["versions"]
        machine.gpus = found["gpus"]
        machine.rates = rates_of(found)

    if peak_tflops:
        machine.data_sheet_flops = peak_tflops * 1e12
    elif machine.gpus:
        machine.data_sheet_flops = machine.gpus[0]["peak_flops"]
    return machine


def rates_of(doctor_output: Facts) -> dict[str, Facts]:
    return {precision: section["per_second"] for precision, section in doctor_output["precisions"].items()}


def gpu_bytes_in_use() -> int | None:
    """Returns the most memory that all processes together hold on any GPU, if nvidia-smi can tell."""
    try:
        ended = processes.run(["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"], 10)
        return max(map(int, ended.stdout.split())) << 20
    except (OSError, ValueError):
        return None
