"""Holds the peak of `zrl plan` against the measured peak of ten varied CPU runs.

A plan is for the longest rows that a recipe allows, so these fill `data.max_length`, mostly with answers.
"""

import argparse
import csv
import json
import random
import tempfile
from pathlib import Path

from .running import MODEL, ZRL, Keys, output_of, peak_bytes, write_llama_config, zrl_command

TOLERANCE = 0.1


def cases(scratch: Path) -> list[tuple[str, int, Keys]]:
    wide = {
        "model.path": write_llama_config(scratch / "wide", 2048, 5632, 4, 16, 49152),
        "model.init": "random",
        "model.tokenizer": MODEL,
        "data.max_length": 32,
    }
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


def write_rows(path: Path) -> Path:
    draw = random.Random(0)
    with open(path, "w", newline="") as file:
        rows = [
            [str(row), *(" ".join(draw.choices("abcdefgh", k=600)) for _ in range(2))] for row in range(9)
        ]
        csv.writer(file).writerows([["prompt", "chosen", "rejected"], *rows])
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--zrl", default=ZRL)
    zrl, worst = parser.parse_args().zrl, 0.0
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
            "train.device": "cpu",
            "train.save_every": "never",
            "output.dir": scratch / "run",
        }
        for command, ranks, own in cases(scratch):
            keys, ranks_option = usual | own, f"--ranks={ranks}"
            plan = json.loads(
                output_of(zrl_command(zrl, "plan", keys, ranks_option, f"--for={command}", "--json"))
            )
            output_of(zrl_command(zrl, command, keys, ranks_option, "--overwrite"))
            planned, measured = plan["peak_host_bytes"], peak_bytes(scratch / "run")
            error = planned / measured - 1
            worst = max(worst, abs(error))
            named = " ".join(f"{key}={getattr(value, 'name', value)}" for key, value in own.items())
            print(f"{planned >> 20:6} of {measured >> 20:6} MiB {error:+6.1%}  {command} x {ranks} {named}")
    if worst > TOLERANCE:
        raise SystemExit(f"a plan is off by {worst:.1%}")


if __name__ == "__main__":
    main()
