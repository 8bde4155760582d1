"""Times a DPO step whose loss is written in Python, against the same step with the built-in loss.

The two sides take turns, and the order flips in each round. A run's first step is not timed.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import torch

from ..running import MODEL, ZRL

sys.path.insert(0, "python")
import zrl  # noqa: E402

STEPS = 6


def dpo(batch: zrl.Batch) -> torch.Tensor:
    pairs = zip(batch.logprobs, batch.reference_logprobs, strict=True)
    ratios = torch.stack([(policy - reference).sum() for policy, reference in pairs])
    return -torch.nn.functional.logsigmoid(0.1 * (ratios[0::2] - ratios[1::2]))


def timed_steps(loss: Any, ranks: int) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory(dir="target") as scratch:
        recipe = {
            "model": {"path": MODEL},
            "reference": {"cache": False},
            "data": {"train": "data/preferences.csv"},
            "train": {"max_steps": STEPS, "device": "cpu", "precision": "fp32", "save_every": "never"},
            "output": {"dir": Path(scratch, "run")},
        }
        return zrl.train("dpo", recipe, ranks=ranks, loss=loss).metrics[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    os.environ.setdefault("ZRL_BINARY", ZRL)

    sides = {"built-in": None, "Python": dpo}
    steps: dict[str, list[dict[str, Any]]] = {name: [] for name in sides}
    for number in range(options.rounds):
        for name in sorted(sides, reverse=number % 2 == 1):
            steps[name] += timed_steps(sides[name], options.ranks)

    for name, lines in steps.items():
        print(f"{name:10}{median(line['seconds'] for line in lines):.3f} s a step")
    pairs = list(zip(steps["Python"], steps["built-in"], strict=True))
    ratios = sorted(own["seconds"] / built_in["seconds"] for own, built_in in pairs)
    print(f"ratio of the same step: median {median(ratios):.3f}, from {ratios[0]:.3f} to {ratios[-1]:.3f}")
    print(
        f"largest difference in the loss: {max(abs(own['loss'] - other['loss']) for own, other in pairs):.1e}"
    )


if __name__ == "__main__":
    main()
