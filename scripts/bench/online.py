"""Times generation against transformers, and GRPO steps against TRL, in turn and in fp32."""

import argparse
import csv
import json
import re
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import mean, median
from typing import Any

from ..fixtures.trl_settings import common_settings
from ..running import MODEL, ZRL, output_of, steps_of, zrl_command
from .sides import ALLOCATORS

SAMPLES, PROMPTS, STEPS = 8, 8, 5


def read_rows(path: str) -> list[dict[str, str]]:
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def as_chat(prompt: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}]


def prompts_of(args: argparse.Namespace) -> list[str]:
    return [row["prompt"] for row in read_rows(args.prompts)[: args.batch]]


def generate_with_zrl(args: argparse.Namespace) -> tuple[float, Any]:
    options = ["--temperature=0", "--precision=fp32", f"--max-tokens={args.tokens}", "--json"]
    prompts = [f"--prompt={prompt}" for prompt in prompts_of(args)]
    ended = subprocess.run(
        [ZRL, "generate", MODEL, *options, *prompts], capture_output=True, text=True, check=True
    )
    completions = [json.loads(line)["completion_ids"] for line in ended.stdout.splitlines()]
    return float(re.findall(r"tokens in (\S+) s", ended.stderr)[0]), completions


def generate_with_peer(args: argparse.Namespace) -> tuple[float, Any]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    chats = [as_chat(prompt) for prompt in prompts_of(args)]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    model.generate(**inputs, max_new_tokens=2, do_sample=False)
    began = time.perf_counter()
    rows = model.generate(**inputs, max_new_tokens=args.tokens, do_sample=False)[
        :, inputs["input_ids"].size(1) :
    ]
    seconds, end = time.perf_counter() - began, tokenizer.eos_token_id
    return seconds, [row[: row.index(end) + 1] if end in row else row for row in rows.tolist()]


def grpo_with_zrl(args: argparse.Namespace) -> tuple[float, Any]:
    with tempfile.TemporaryDirectory() as folder:
        keys = {
            "model.path": MODEL,
            "data.train": "data/sums.csv",
            "data.shuffle": False,
            "train.batch_size": PROMPTS,
            "train.max_steps": STEPS,
            "train.precision": "fp32",
            "train.save_every": "never",
            "grpo.samples": SAMPLES,
            "grpo.beta": args.beta,
            "grpo.rewards": "[{kind='number'}]",
            "generation.max_tokens": args.tokens,
            "output.dir": folder,
        }
        output_of(zrl_command(ZRL, "grpo", keys))
        return mean(step["seconds"] for step in steps_of(Path(folder))[1:]), None


def grpo_with_peer(args: argparse.Namespace) -> tuple[float, Any]:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    ends: list[float] = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    def number(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
        return [
            float(re.findall(r"\d+", turns[0]["content"])[-1:] == [right])
            for turns, right in zip(completions, answer, strict=True)
        ]

    rows = Dataset.from_list([row | {"prompt": as_chat(row["prompt"])} for row in read_rows("data/sums.csv")])
    with tempfile.TemporaryDirectory() as folder:
        settings = GRPOConfig(
            **common_settings(folder),
            shuffle_dataset=False,
            per_device_train_batch_size=args.micro,
            gradient_accumulation_steps=PROMPTS * SAMPLES // args.micro,
            num_generations=SAMPLES,
            max_completion_length=args.tokens,
            beta=args.beta,
            max_steps=STEPS,
        )
        GRPOTrainer(MODEL, number, args=settings, train_dataset=rows, callbacks=[Clock()]).train()
    return mean(end - start for start, end in pairwise(ends)), None


SIDES = {"generate": (generate_with_zrl, generate_with_peer), "grpo": (grpo_with_zrl, grpo_with_peer)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=SIDES)
    parser.add_argument("--tokens", type=int, default=64, help="the most tokens in a completion")
    parser.add_argument("--prompts", default="data/preferences.csv", help="for generate, a CSV file of them")
    parser.add_argument("--batch", type=int, default=32, help="for generate, the number of prompts")
    parser.add_argument("--beta", type=float, default=0.0, help="for grpo, the weight of the KL term")
    parser.add_argument("--micro", type=int, default=16, help="for grpo, the samples in one of TRL's passes")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    with_zrl, with_peer = SIDES[args.workload]
    if args.as_peer:
        return print(f"\n{json.dumps(with_peer(args))}")
    seconds: dict[str, list[float]] = {"zrl": [], "peer": []}
    for _ in range(args.runs):
        command = ["env", *(f"{name}={value}" for name, value in ALLOCATORS["glibc"].items()), sys.executable]
        printed = output_of([*command, "-m", "scripts.bench.online", *sys.argv[1:], "--as-peer"])
        ours, our_completions = with_zrl(args)
        theirs, their_completions = json.loads(printed.splitlines()[-1])
        if our_completions != their_completions:
            raise SystemExit("the two sides' greedy completions differ")
        seconds["zrl"].append(ours)
        seconds["peer"].append(theirs)
    for side, times in seconds.items():
        print(f"{side:5}{median(times):7.2f} s ({min(times):.2f} to {max(times):.2f})")
    print(f"zrl is {median(seconds['peer']) / median(seconds['zrl']):.2f} times as fast")


if __name__ == "__main__":
    main()
