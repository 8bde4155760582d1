"""Runs DPO with zrl and with tuned TRL, one after the other, and prints their speed and peak memory.

Both start from the same weights, take the rows in file order and compute the reference in every step.
The first step is left out. TRL is tuned: no recomputation, a reference in the compute precision, and a
malloc that keeps its pages.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

TUNED_MALLOC = {"MALLOC_TRIM_THRESHOLD_": "17000000000", "MALLOC_MMAP_MAX_": "0"}
ROLES = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}


def train_with_trl(args: argparse.Namespace, folder: Path) -> None:
    import torch
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import DPOConfig, DPOTrainer

    ends: list[float] = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    with open(args.data, newline="", encoding="utf-8") as file:
        rows = [
            {column: [{"role": role, "content": row[column]}] for column, role in ROLES.items()}
            for row in csv.DictReader(file)
        ]
    micro = min(args.trl_micro, args.batch)
    settings = DPOConfig(
        str(folder),
        use_cpu=not torch.cuda.is_available(),
        bf16=args.precision == "bf16",
        gradient_checkpointing=False,
        per_device_train_batch_size=micro,
        gradient_accumulation_steps=args.batch // micro,
        max_steps=args.steps,
        train_sampling_strategy="sequential",
        save_strategy="no",
        report_to="none",
    )
    policy, reference = (
        AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
        for dtype in (torch.float32, torch.bfloat16 if settings.bf16 else torch.float32)
    )
    data = Dataset.from_list(rows[: args.steps * args.batch])
    DPOTrainer(policy, reference, args=settings, train_dataset=data, callbacks=[Clock()]).train()
    lines = [json.dumps({"seconds": end - start}) for start, end in pairwise([ends[0], *ends])]
    (folder / "metrics.jsonl").write_text("\n".join(lines))


def zrl_command(args: argparse.Namespace, folder: Path) -> list[str]:
    settings = {
        "model.path": args.model,
        "reference.cache": "false",
        "data.train": args.data,
        "data.shuffle": "false",
        "train.batch_size": args.batch,
        "train.max_steps": args.steps,
        "train.precision": args.precision,
        "train.save_every": "never",
        "output.dir": folder,
    }
    return [
        args.zrl,
        "dpo",
        os.devnull,
        "--ranks=1",
        *(f"--set={key}={value}" for key, value in settings.items()),
    ]


def measure(command: list[str], environment: dict[str, str], folder: Path, batch: int) -> dict[str, float]:
    process = subprocess.Popen(command, env=os.environ | environment, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise SystemExit(f"{command[0]} failed")
    seconds = [json.loads(line)["seconds"] for line in (folder / "metrics.jsonl").read_text().splitlines()][
        1:
    ]
    return {"examples_per_second": batch * len(seconds) / sum(seconds), "peak_gib": usage.ru_maxrss / 2**20}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a CSV file with the columns prompt, chosen and rejected")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument(
        "--trl-micro", type=int, default=8, help="pairs in a pass; 1 is fastest for long rows"
    )
    parser.add_argument("--zrl", default="target/release/zrl")
    parser.add_argument("--as-trl", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_trl:
        return train_with_trl(args, args.as_trl)
    with tempfile.TemporaryDirectory() as scratch:
        ours, theirs = Path(scratch, "zrl"), Path(scratch, "trl")
        zrl = measure(zrl_command(args, ours), {}, ours, args.batch)
        trl = measure([sys.executable, *sys.argv, f"--as-trl={theirs}"], TUNED_MALLOC, theirs, args.batch)
    print(json.dumps({"zrl": zrl, "trl": trl, "ratio": {key: zrl[key] / trl[key] for key in zrl}}))


if __name__ == "__main__":
    main()
