"""Teaches a model to answer sums briefly, by REINFORCE with a group's mean as the baseline.

    python examples/own_loop.py HuggingFaceTB/SmolLM2-135M-Instruct runs/own 20

The loop saves after every step, and resumes when it is run again.
"""

import functools
import random
import re
import sys

import torch

import zrl

PROMPTS = 4
SAMPLES = 8


def reward(sample: zrl.Sample, answer: int) -> float:
    is_right = re.findall(r"\d+", sample.text)[-1:] == [str(answer)]
    return is_right - 0.01 * len(sample.completion_ids)


def loss(batch: zrl.Batch, advantages: torch.Tensor) -> torch.Tensor:
    return -advantages[batch.rows] * torch.stack([tokens.mean() for tokens in batch.logprobs])


def main(model: str, folder: str, steps: str) -> None:
    recipe = {"model": {"path": model}, "lora": {"rank": 8}, "output": {"dir": folder}}
    with zrl.Engine(recipe) as engine:
        for step in range(engine.steps, int(steps)):
            draw = random.Random(step)
            terms = [(draw.randrange(10), draw.randrange(10)) for _ in range(PROMPTS)]
            samples = engine.sample([f"What is {a} + {b}?" for a, b in terms], SAMPLES, max_tokens=24)

            rewards = [reward(own, sum(terms[index // SAMPLES])) for index, own in enumerate(samples)]
            groups = torch.tensor(rewards).view(PROMPTS, SAMPLES)
            advantages = (groups - groups.mean(dim=1, keepdim=True)).flatten()
            engine.forward_backward(samples, functools.partial(loss, advantages=advantages))
            engine.step(lr=5e-4)
            engine.save()
            print(f"step {engine.steps}: reward {groups.mean():.3f}")
        engine.export(f"{folder}/adapter-{steps}")


if __name__ == "__main__":
    main(*sys.argv[1:])
