"""Compares the launches and bytes that `zrl plan` counts for a step of DPO with the simulated GPU's trace.

A step's share of a trace is what lies between the ends of two updates. The script fails if a count of the
three main cases is off by more than 15%.
"""

import argparse
import json
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from .count_launches import (
    DELTA_NET,
    EXPERTS,
    GPT_OSS,
    HEADS,
    MLP_WIDTH,
    SOFT_CAPS,
    VOCABULARY,
    WIDTH,
    counts_of_lines,
)
from .running import SIMULATED_ZRL, Keys, output_of, write_llama_config, write_random_pairs, zrl_command

TOLERANCE = 0.15
LAYERS, PAIRS_IN_A_STEP = 4, 2
HYBRID = DELTA_NET | {
    "layer_types": 3 * ["linear_attention"] + ["full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
QLORA = {"model.quantize": "nf4", "lora.rank": 8}


@dataclass
class Case:
    name: str
    config: Keys = field(default_factory=dict)
    keys: Keys = field(default_factory=dict)
    major_capability: int = 9
    prompt: int = 200
    completion: int = 150


CASES = [
    Case("dense"),
    Case("experts", EXPERTS),
    Case("DeltaNet", HYBRID),
]
FURTHER_CASES = [
    Case("dense, recomputed", keys={"train.recompute": True}),
    Case("dense, QLoRA", keys=QLORA),
    Case("dense, libtorch's kernels", keys={"train.kernels": "libtorch"}),
    Case("experts on an A100", EXPERTS, major_capability=8),
    Case("DeltaNet, LoRA on long rows", HYBRID, {"lora.rank": 8}, prompt=700, completion=300),
    Case("DeltaNet on short rows", HYBRID, prompt=30, completion=40),
    Case("Gemma 2's soft caps", SOFT_CAPS),
    Case("gpt-oss", GPT_OSS),
]


def compare(case: Case, scratch: Path) -> dict[str, tuple[float, float]]:
    """Returns the planned and the traced value of each count."""
    config = {"head_dim": WIDTH // HEADS} | case.config
    rows = write_random_pairs(scratch / "rows.csv", 2 * PAIRS_IN_A_STEP, case.prompt, case.completion)
    keys = {
        "model.path": write_llama_config(
            scratch / "model", WIDTH, MLP_WIDTH, LAYERS, HEADS, VOCABULARY, **config
        ),
        "model.init": "random",
        "model.tokenizer": "target/fixtures/tied",
        "reference.cache": False,
        "data.train": rows,
        "data.template": "none",
        "train.batch_size": PAIRS_IN_A_STEP,
        "train.precision": "bf16",
        "train.recompute": False,
        "train.save_every": "never",
        "output.dir": scratch / "run",
        "output.cache_dir": scratch / "cache",
    } | case.keys
    machine = os.environ | {"SIM_SM": str(case.major_capability), "SIM_GPUS": "1"}
    planned = json.loads(output_of(zrl_command(SIMULATED_ZRL, "plan", keys, "--json"), machine))["kernels"]
    trace = scratch / "trace.txt"
    output_of(zrl_command(SIMULATED_ZRL, "dpo", keys), machine | {"SIM_TRACE": str(trace)})
    traced = counts_of_lines(last_step(trace.read_text().splitlines()))
    return {name: (planned[name], traced[name]) for name in ("launches", "bytes")}


def last_step(lines: list[str]) -> list[str]:
    """A step ends with the last AdamW kernel before the next matmul."""
    ends: list[int] = []
    has_multiplied = True
    for index, line in enumerate(lines):
        if "adamw" in line:
            ends[len(ends) - (not has_multiplied) :] = [index + 1]
            has_multiplied = False
        has_multiplied |= line.startswith("product")
    return lines[ends[-2] : ends[-1]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="also print other settings and families")
    cases = CASES + FURTHER_CASES if parser.parse_args().all else CASES

    print(f"{'model':30}{'launches: plan':>15}{'trace':>8}{'':7}{'MB: plan':>10}{'trace':>8}")
    missed = []
    for case in cases:
        with tempfile.TemporaryDirectory() as scratch:
            counts = compare(case, Path(scratch))
        errors = {name: planned / traced - 1 for name, (planned, traced) in counts.items()}
        launches, megabytes = counts["launches"], [count / 1e6 for count in counts["bytes"]]
        print(
            f"{case.name:30}{launches[0]:15.0f}{launches[1]:8}{errors['launches']:+7.0%}"
            f"{megabytes[0]:10.0f}{megabytes[1]:8.0f}{errors['bytes']:+7.0%}"
        )
        if case in CASES:
            missed += [f"{case.name}: {name}" for name, error in errors.items() if abs(error) > TOLERANCE]
    if missed:
        raise SystemExit(f"off by more than {TOLERANCE:.0%}: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
