"""Teaches a small model to solve word problems with a calculator.

    python examples/tool_use.py HuggingFaceTB/SmolLM2-135M-Instruct runs/tools

SFT shows the model only the format of a call, on bare sums such as "What is 812 * 47?". GRPO then rewards
right answers to word problems, whose numbers are too large for the model to work out by itself.
"""

import math
import operator
import random
import re
import sys
from typing import Any

import zrl

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
PROBLEMS = [
    ("A crate holds {a} pens. How many pens are in {b} crates?", "*"),
    ("A hall has {b} rows with {a} seats each. How many seats does it have?", "*"),
    ("A farm had {a} sheep and sold {b}. How many sheep are left?", "-"),
    ("Of {a} tickets, {b} are used. How many tickets are unused?", "-"),
    ("A library has {a} books and buys {b} more. How many books does it have now?", "+"),
    ("A train drove {a} km, and then another {b} km. How far did it drive?", "+"),
]
HELD_OUT = 200


def calculate(expression: str) -> int:
    """Computes a sum, a difference or a product.

    Args:
        expression: Two numbers and an operator.
    """
    parts = re.fullmatch(r"\s*(\d{1,9})\s*([-+*])\s*(\d{1,9})\s*", expression)
    if not parts:
        raise ValueError("write two numbers with +, - or * between them")
    return OPERATORS[parts[2]](int(parts[1]), int(parts[3]))


def is_right(completions: list[list[dict[str, Any]]], answer: list[int], **_: Any) -> list[bool]:
    numbers = [re.findall(r"-?\d+", turns[-1]["content"]) for turns in completions]
    return [found[-1:] == [str(right)] for found, right in zip(numbers, answer, strict=True)]


def demonstration(a: int, b: int, symbol: str) -> dict[str, Any]:
    expression = f"{a} {symbol} {b}"
    call = {"type": "function", "function": {"name": "calculate", "arguments": {"expression": expression}}}
    messages = [
        {"role": "user", "content": f"What is {expression}?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "calculate", "content": str(calculate(expression))},
        {"role": "assistant", "content": f"The answer is {calculate(expression)}."},
    ]
    return {"messages": messages, "tools": [zrl.tool_schema(calculate)]}


def problem(a: int, b: int, text: str, symbol: str) -> dict[str, Any]:
    prompt = [{"role": "user", "content": text.format(a=a, b=b)}]
    return {"prompt": prompt, "answer": OPERATORS[symbol](a, b)}


def main(model: str, folder: str) -> None:
    draw = random.Random(0)
    # No pair of numbers is used twice, so the held-out problems are new to the model.
    numbers = iter(draw.sample([(a, b) for a in range(1000, 10_000, 7) for b in range(113, 1000, 3)], 1000))
    demonstrations = [demonstration(*next(numbers), draw.choice("+-*")) for _ in range(128)]
    problems = [problem(*next(numbers), *draw.choice(PROBLEMS)) for _ in range(HELD_OUT + 160)]

    # SmolLM2's own chat template has no tools, and zrl's ChatML has.
    sft = {
        "model": {"path": model},
        "data": {"template": "chatml"},
        "optimizer": {"lr": 1e-4},
        "output": {"dir": f"{folder}/sft"},
    }
    grpo = {
        "model": {"path": zrl.train("sft", sft, data=demonstrations).model},
        "train": {"eval_on_start": True},
        "optimizer": {"lr": 2e-5},
        "grpo": {"eval_samples": 1, "max_turns": 3},
        "generation": {"max_tokens": 96},
        "output": {"dir": f"{folder}/grpo"},
    }
    held_out = problems[:HELD_OUT]
    run = zrl.train(
        "grpo", grpo, data=problems[HELD_OUT:], eval_data=held_out, rewards=is_right, tools=[calculate]
    )

    before, after = (line for line in run.metrics if "eval_reward" in line)
    error = math.hypot(before["eval_reward_std"], after["eval_reward_std"]) / math.sqrt(HELD_OUT)
    print(f"held-out reward: {before['eval_reward']:.3f} before GRPO, {after['eval_reward']:.3f} after")
    print(f"standard error of the difference: {error:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
