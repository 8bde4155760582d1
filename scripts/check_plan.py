"""Holds the peak of `zrl plan` against the measured peak of varied runs, on the CPU or on simulated GPUs.

A plan is for the longest rows that a recipe allows, so these fill `data.max_length`, mostly with answers.
The simulator counts only tensors, so there the plan's allowances for CUDA and for gaps are left out.
"""

import argparse
import csv
import json
import os
import random
import tempfile
from pathlib import Path

from .running import (
    MODEL,
    SIMULATED_ZRL,
    ZRL,
    Keys,
    output_of,
    peak_bytes,
    random_model,
    write_llama_config,
    zrl_command,
)

TOLERANCE = 0.1
# With divided experts the plan is for the most lopsided routing, which no run need have.
TOLERANCE_WITH_DIVIDED_EXPERTS = 0.25
# The share of a GPU that automatic choices leave spare.
MARGIN_ON_GPUS = 0.05


def cpu_cases(scratch: Path) -> list[tuple[str, int, Keys]]:
    wide = random_model(scratch / "wide", 2048, 5632, 4, 16) | {"data.max_length": 32}
    on_disk = {"model.offload": "disk", "optimizer.offload": "disk"}
    return [
        ("dpo", 1, {}),
        ("dpo", 1, {"train.precision": "bf16", "train.recompute": True}),
        ("sft", 1, {"data.max_length": 512, "train.batch_size": 2}),
        ("dpo", 2, {"data.max_length": 64}),
        ("dpo", 1, {"lora.rank": 16}),
        ("sft", 2, {"lora.rank": 64, "model.quantize": "nf4", "train.precision": "bf16"}),
        ("sft", 3, {"model.sharding": "replicated", "train.batch_size": 3, "data.max_length": 64}),
        ("dpo", 1, {**on_disk, "train.offload_activations": "disk"}),
        ("dpo", 2, {**wide, "train.precision": "bf16", "optimizer.offload": "disk"}),
        ("sft", 1, {**wide, "train.last_layers": 2}),
    ]


def gpu_cases(scratch: Path) -> list[tuple[str, int, Keys]]:
    bf16 = {"train.precision": "bf16"}
    long_rows = bf16 | random_model(scratch / "long", 512, 1792, 8, 4) | {"data.max_length": 1024}
    experts = dict(model_type="mixtral", num_local_experts=8, num_experts_per_tok=2)
    offloaded = dict.fromkeys(("model.offload", "optimizer.offload", "train.offload_activations"), "cpu")
    # With a small vocabulary, a long row's activations take most of the memory.
    tiled = bf16 | {
        "model.path": write_llama_config(scratch / "tiled", 512, 1792, 3, 8, 1000),
        "model.init": "random",
        "model.tokenizer": "target/fixtures/tied",
        "lora.rank": 16,
        "data.max_length": 2048,
        "train.batch_size": 1,
        "train.recompute": True,
        "train.tile_tokens": 128,
    }
    shared = tiled | {"train.context_ranks": 2}
    divided = shared | {"model.expert_ranks": 2, "train.context_ranks": 1, "train.batch_size": 2}
    divided |= {"model.path": write_llama_config(scratch / "divided", 512, 512, 3, 8, 1000, **experts)}
    divided |= {"train.recompute": False}
    rollout = {
        "grpo.rewards": "[{kind = 'regex', pattern = 'e'}]",
        "generation.max_tokens": 8,
        "grpo.beta": 0.1,
    }
    return [
        ("dpo", 1, bf16),
        ("dpo", 2, {}),
        ("sft", 1, long_rows),
        ("dpo", 2, long_rows | {"train.recompute": True}),
        ("dpo", 1, long_rows | {"lora.rank": 16}),
        ("sft", 2, bf16 | {"lora.rank": 64, "model.quantize": "nf4", "data.max_length": 512}),
        ("reward", 3, bf16 | {"model.sharding": "replicated", "train.batch_size": 3}),
        ("dpo", 2, long_rows | offloaded),
        ("sft", 2, long_rows | random_model(scratch / "sparse", 512, 1024, 4, 4, **experts)),
        ("grpo", 2, bf16 | rollout | {"data.max_length": 32}),
        ("dpo", 1, long_rows | {"optimizer.state": "compact"}),
        ("dpo", 1, long_rows | {"train.matmul_precision": "fp8"}),
        ("sft", 1, tiled),
        ("sft", 1, tiled | {"train.offload_activations": "cpu"}),
        ("dpo", 1, tiled),
        ("sft", 2, divided),
        ("sft", 2, divided | {"train.recompute": True, "train.tile_tokens": 512}),
        ("sft", 2, shared),
        ("sft", 2, shared | {"train.recompute": False}),
    ]


def write_rows(path: Path) -> Path:
    draw = random.Random(0)
    with open(path, "w", newline="") as file:
        rows = [
            [str(row), *(" ".join(draw.choices("abcdefgh", k=2100)) for _ in range(2))] for row in range(9)
        ]
        csv.writer(file).writerows([["prompt", "chosen", "rejected"], *rows])
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulated-gpus", action="store_true")
    parser.add_argument("--first", type=int, default=0, help="the index of the first run to make")
    options = parser.parse_args()
    on_gpus = options.simulated_gpus
    zrl, misses = SIMULATED_ZRL if on_gpus else ZRL, []
    lowest = -(MARGIN_ON_GPUS if on_gpus else TOLERANCE)
    os.environ["SIM_GPUS"] = "3"
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        usual = {
            "model.path": MODEL,
            "reference.cache": False,
            "data.train": write_rows(scratch / "rows.csv"),
            "data.template": "none",
            "data.max_length": 128,
            "train.batch_size": 2,
            "train.max_steps": 2,
            "train.precision": "fp32",
            "train.device": "cuda" if on_gpus else "cpu",
            "train.save_every": "never",
            "output.dir": scratch / "run",
        }
        for command, ranks, own in (gpu_cases if on_gpus else cpu_cases)(scratch)[options.first :]:
            keys, ranks_option = usual | own, f"--ranks={ranks}"
            plan = json.loads(
                output_of(zrl_command(zrl, "plan", keys, ranks_option, f"--for={command}", "--json"))
            )
            output_of(zrl_command(zrl, command, keys, ranks_option, "--overwrite"))
            if on_gpus:
                planned = plan["peak_device_bytes"] - plan["runtime"]["device_bytes"]
                measured = peak_bytes(scratch / "run", "device_tensor_bytes")
            else:
                planned, measured = plan["peak_host_bytes"], peak_bytes(scratch / "run")
            error = planned / measured - 1
            highest = TOLERANCE_WITH_DIVIDED_EXPERTS if own.get("model.expert_ranks") else TOLERANCE
            if not lowest <= error <= highest:
                misses.append(error)
            named = " ".join(f"{key}={getattr(value, 'name', value)}" for key, value in own.items())
            print(f"{planned >> 20:6} of {measured >> 20:6} MiB {error:+6.1%}  {command} x {ranks} {named}")
    if misses:
        raise SystemExit("some plans are off by too much: " + ", ".join(f"{error:+.1%}" for error in misses))


if __name__ == "__main__":
    main()
