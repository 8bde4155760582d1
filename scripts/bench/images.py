"""Times DPO on pictures against TRL with its vision tower frozen, in fp32, and compares the losses."""

import argparse
import csv
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from tests.oracle.trl_settings import common_settings

from ..running import ZRL, steps_of, zrl_command
from .sides import ALLOCATORS, peak_of

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
LR = 2e-5
MAIN = ["-m", "scripts.bench.images"]


def rows_of(args: argparse.Namespace) -> list[dict[str, Any]]:
    def turn(role: str, text: str, *before: dict[str, str]) -> list[dict[str, Any]]:
        return [{"role": role, "content": [*before, {"type": "text", "text": text}]}]

    with open(args.data, newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))[: args.rows]
    sides = {"chosen": "chosen", "rejected": "rejected"} if args.method == "dpo" else {"completion": "chosen"}
    return [
        {"prompt": turn("user", row["prompt"], {"type": "image"}), "images": [row["image"]]}
        | {name: turn("assistant", row[column]) for name, column in sides.items()}
        for row in rows
    ]


def with_zrl(args: argparse.Namespace, folder: Path) -> list[float]:
    """Runs with an empty cache, so that the tower sees every image."""
    (folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows_of(args)))
    keys = {
        "model.path": MODEL,
        "data.train": folder / "rows.jsonl",
        "data.shuffle": False,
        "data.processor_kwargs": f"{{do_image_splitting={json.dumps(args.split)}}}",
        "train.batch_size": args.batch,
        "train.epochs": args.epochs,
        "train.precision": "fp32",
        "train.save_every": "never",
        "optimizer.lr": LR,
        "optimizer.schedule": "constant",
        "output.dir": folder / "run",
        "output.cache_dir": folder / "cache",
    }
    peak_of(zrl_command(ZRL, args.method, keys), {"ZRL_PYTHON": sys.executable}, folder / "log")
    return [step["loss"] for step in steps_of(folder / "run")]


def with_trl(args: argparse.Namespace, folder: Path) -> list[float]:
    command = [sys.executable, *MAIN, *sys.argv[1:], f"--as-peer={folder}"]
    peak_of(command, ALLOCATORS["glibc"], folder / "log")
    return json.loads((folder / "losses.json").read_text())


def train_in_trl(args: argparse.Namespace, folder: Path) -> None:
    import torch
    import trl
    from datasets import Dataset
    from transformers import AutoModelForImageTextToText, AutoProcessor
    from transformers.image_utils import load_image

    model: Any = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    for module in (model.model.vision_model, model.model.connector):
        module.requires_grad_(False)
    processor = AutoProcessor.from_pretrained(MODEL)
    processor.image_processor.do_image_splitting = args.split
    rows = Dataset.from_list([row | {"images": [load_image(row["images"][0])]} for row in rows_of(args)])
    config, trainer_class = {"dpo": (trl.DPOConfig, trl.DPOTrainer), "sft": (trl.SFTConfig, trl.SFTTrainer)}[
        args.method
    ]
    settings = config(
        **common_settings(str(folder)),
        per_device_train_batch_size=args.micro,
        gradient_accumulation_steps=args.batch // args.micro,
        num_train_epochs=args.epochs,
        learning_rate=LR,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        max_length=None,
        logging_steps=1,
    )
    trainer = trainer_class(model, args=settings, train_dataset=rows, processing_class=processor)
    trainer.train()
    trainer.save_model()
    (folder / "losses.json").write_text(json.dumps([own["loss"] for own in trainer.state.log_history[:-1]]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=["dpo", "sft"])
    parser.add_argument("--data", default="data/shapes.csv")
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--micro", type=int, default=4, help="the rows in one of TRL's passes")
    parser.add_argument("--split", action="store_true", help="cut each picture into 17 tiles")
    parser.add_argument("--as-peer", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_peer:
        return train_in_trl(args, args.as_peer)

    seconds, losses = {}, {}
    for side, run in {"zrl": with_zrl, "TRL": with_trl}.items():
        with tempfile.TemporaryDirectory() as folder:
            began = time.perf_counter()
            losses[side] = run(args, Path(folder))
            seconds[side] = time.perf_counter() - began
        print(f"{side}: {seconds[side]:.1f} s, losses", *(f"{loss:.5f}" for loss in losses[side]))
    difference = max(abs(own - other) for own, other in zip(*losses.values(), strict=True))
    print(f"zrl is {seconds['TRL'] / seconds['zrl']:.2f} times as fast")
    print(f"the losses differ by up to {difference:.1e}")


if __name__ == "__main__":
    main()
