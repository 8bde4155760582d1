"""DPO in TRL, with Liger's kernels if they are installed. It prints what `plain` prints."""

import csv
import json
import sys
import time
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import DPOConfig, DPOTrainer

from .plain import PAIRS_IN_A_PASS, peak_bytes


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.on_step_end()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())


def main() -> None:
    scratch, batch, rank = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    on_gpu = torch.cuda.is_available()
    narrow = torch.bfloat16 if on_gpu else torch.float32
    config = AutoConfig.from_pretrained(scratch / "model")
    with torch.device("cuda" if on_gpu else "cpu"):
        policy = AutoModelForCausalLM.from_config(config, dtype=narrow if rank else torch.float32)
        reference = None if rank else AutoModelForCausalLM.from_config(config, dtype=narrow)

    settings = DPOConfig(
        output_dir=str(scratch / "trl"),
        per_device_train_batch_size=PAIRS_IN_A_PASS,
        gradient_accumulation_steps=batch // PAIRS_IN_A_PASS,
        num_train_epochs=1,
        bf16=on_gpu,
        use_cpu=not on_gpu,
        gradient_checkpointing=False,
        use_liger_kernel=on_gpu and find_spec("liger_kernel") is not None,
        save_strategy="no",
        report_to="none",
    )
    with open(scratch / "rows.csv", newline="") as file:
        rows = Dataset.from_list(list(csv.DictReader(file)))
    clock = Clock()
    DPOTrainer(
        policy,
        reference,
        args=settings,
        train_dataset=rows,
        processing_class=AutoTokenizer.from_pretrained("fixtures/tied"),
        callbacks=[clock],
        peft_config=LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear") if rank else None,
    ).train()
    print(json.dumps([[end - start for start, end in pairwise(clock.times)], peak_bytes()]))


if __name__ == "__main__":
    main()
