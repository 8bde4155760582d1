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

from tests.oracle.trl_settings import common_settings

from ..running import MODEL, ZRL, output_of, steps_of, zrl_command
from .sides import ALLOCATORS

SAMPLES = 8
LENGTH = "completions/mean_length"
# This asks for completions that run to the limit of tokens.
ESSAY = "Write a very long and detailed essay, of at least 2000 words, that answers this question. "
# About half of all essays match this, so every group has a gradient.
COIN = "[a-m][^a-z]*$"


def read_rows(path: str) -> list[dict[str, str]]:
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def as_chat(prompt: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}]


def prompts_of(args: argparse.Namespace) -> list[str]:
    return [row["prompt"] for row in read_rows(args.prompts)[: args.batch]]


def grpo_rows(args: argparse.Namespace) -> list[dict[str, str]]:
    if args.workload == "essays":
        return [{"prompt": ESSAY + row["prompt"]} for row in read_rows(args.prompts)]
    return read_rows("data/sums.csv")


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
        rows = Path(folder, "rows.jsonl")
        rows.write_text("".join(f"{json.dumps(row)}\n" for row in grpo_rows(args)))
        rule = f"kind='regex',pattern='{COIN}'" if args.workload == "essays" else "kind='number'"
        keys = {
            "model.path": MODEL,
            "data.train": rows,
            "data.shuffle": False,
            "train.batch_size": args.prompts_per_step,
            "train.max_steps": args.steps,
            "train.precision": "fp32",
            "train.save_every": "never",
            "grpo.samples": SAMPLES,
            "grpo.beta": args.beta,
            "grpo.rewards": f"[{{{rule}}}]",
            "generation.max_tokens": args.tokens,
            "output.dir": Path(folder, "run"),
        }
        output_of(zrl_command(ZRL, "grpo", keys))
        steps = steps_of(Path(folder, "run"))[1:]
        return mean(step["seconds"] for step in steps), [step[LENGTH] for step in steps]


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

    def coin(completions: list[Any], **_: Any) -> list[float]:
        return [float(bool(re.search(COIN, turns[0]["content"]))) for turns in completions]

    rows = Dataset.from_list([row | {"prompt": as_chat(row["prompt"])} for row in grpo_rows(args)])
    with tempfile.TemporaryDirectory() as folder:
        settings = GRPOConfig(
            **common_settings(folder),
            shuffle_dataset=False,
            per_device_train_batch_size=args.micro,
            gradient_accumulation_steps=args.prompts_per_step * SAMPLES // args.micro,
            num_generations=SAMPLES,
            max_completion_length=args.tokens,
            beta=args.beta,
            max_steps=args.steps,
            logging_steps=1,
        )
        reward = coin if args.workload == "essays" else number
        trainer = GRPOTrainer(MODEL, reward, args=settings, train_dataset=rows, callbacks=[Clock()])
        trainer.train()
    lengths = [line[LENGTH] for line in trainer.state.log_history if LENGTH in line]
    return mean(end - start for start, end in pairwise(ends)), lengths[1:]


SIDES = {
    "generate": (generate_with_zrl, generate_with_peer),
    "grpo": (grpo_with_zrl, grpo_with_peer),
    "essays": (grpo_with_zrl, grpo_with_peer),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workload", choices=SIDES, help="grpo is on sums, and essays is GRPO on long completions"
    )
    parser.add_argument("--tokens", type=int, default=64, help="the most tokens in a completion")
    parser.add_argument("--prompts", default="data/preferences.csv", help="for generate, a CSV file of them")
    parser.add_argument("--batch", type=int, default=32, help="for generate, the number of prompts")
    parser.add_argument("--beta", type=float, default=0.0, help="for grpo, the weight of the KL term")
    parser.add_argument("--micro", type=int, default=16, help="for grpo, the samples in one of TRL's passes")
    parser.add_argument("--prompts-per-step", type=int, default=8, help="for grpo")
    parser.add_argument("--steps", type=int, default=5, help="for grpo; the first is not timed")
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
        ours, our_output = with_zrl(args)
        theirs, their_output = json.loads(printed.splitlines()[-1])
        if args.workload != "generate":
            print(f"mean lengths of the steps: zrl {our_output}, peer {their_output}")
        elif our_output != their_output:
            raise SystemExit("the two sides' greedy completions differ")
        seconds["zrl"].append(ours)
        seconds["peer"].append(theirs)
    for side, times in seconds.items():
        print(f"{side:5}{median(times):7.2f} s ({min(times):.2f} to {max(times):.2f})")
    print(f"zrl is {median(seconds['peer']) / median(seconds['zrl']):.2f} times as fast")


if __name__ == "__main__":
    main()
