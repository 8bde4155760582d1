"""Runs TRL once with settings that are given as JSON, and writes the seconds of each step to a file."""

import csv
import json
import os
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from tests.oracle.trl_settings import common_settings
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

ROLES = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}


def read_rows(path: str, batch: int, grouped: bool) -> Any:
    """Reads the pairs as conversations.

    Grouping sorts each step's rows by length, which saves padding and leaves the steps as they are.
    """
    with open(path, newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))

    def place(index: int) -> tuple[int, int]:
        row = rows[index]
        return index // batch, grouped * (len(row["prompt"]) + max(len(row["chosen"]), len(row["rejected"])))

    ordered = [rows[index] for index in sorted(range(len(rows)), key=place)]
    return Dataset.from_list(
        [{name: [{"role": role, "content": row[name]}] for name, role in ROLES.items()} for row in ordered]
    )


def run(given: dict[str, Any]) -> list[float]:
    ends: list[float] = []
    scoring: list[float] = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    class Scorer(DPOTrainer):
        def compute_ref_log_probs(self, *args: Any) -> Any:
            began = time.perf_counter()
            sums = super().compute_ref_log_probs(*args)
            scoring.append(time.perf_counter() - began)
            return sums

    ranks, is_bf16, micro = int(os.environ.get("WORLD_SIZE", 1)), given["precision"] == "bf16", given["micro"]
    follows = dict.fromkeys(
        ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"], "auto"
    )
    zero3 = {"zero_optimization": {"stage": 3}, "bf16": {"enabled": is_bf16}} | follows
    settings: dict[str, Any] = dict(
        **common_settings(given["folder"], bf16=is_bf16),
        torch_compile=given["compile"],
        per_device_train_batch_size=micro,
        gradient_accumulation_steps=given["batch"] // (micro * ranks),
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        deepspeed=zero3 if ranks > 1 else None,
    )
    rows, name = read_rows(given["data"], given["batch"], given["grouped"]), given["model"]
    narrow = torch.bfloat16 if is_bf16 else torch.float32
    if given["command"] == "logprobs":
        model = AutoModelForCausalLM.from_pretrained(name, dtype=narrow)
        Scorer(model, args=DPOConfig(precompute_ref_log_probs=True, **settings), train_dataset=rows)
        return [sum(scoring)]
    if given["command"] == "sft":
        rows = rows.remove_columns("rejected").rename_column("chosen", "completion")
        trainer = SFTTrainer(name, args=SFTConfig(**settings), train_dataset=rows, callbacks=[Clock()])
    else:
        rank = given["lora"]
        lora = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear") if rank else None
        reference = None if lora or ranks > 1 else AutoModelForCausalLM.from_pretrained(name, dtype=narrow)
        trainer = DPOTrainer(
            name,
            reference,
            args=DPOConfig(**settings),
            train_dataset=rows,
            callbacks=[Clock()],
            peft_config=lora,
        )
    trainer.train()
    return [end - start for start, end in pairwise(ends)]


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    seconds = run(given)
    if os.environ.get("RANK", "0") == "0":
        Path(given["folder"], "seconds.json").write_text(json.dumps(seconds))
