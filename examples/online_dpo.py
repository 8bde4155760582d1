"""Online DPO (Guo et al., 2024): the model samples two answers to each prompt, and learns from the better.

python examples/online_dpo.py [MODEL] [STEPS]
zrl report runs/online-dpo
"""

import random
import re
import sys

import torch

import zrl

BETA = 0.1
PROMPTS_IN_A_STEP = 32


def reward(sample: zrl.Sample, answer: int) -> float:
    """A right answer gets 1, and a short answer is a little better than a long one."""
    is_right = re.findall(r"\d+", sample.text)[-1:] == [str(answer)]
    return is_right - 0.01 * len(sample.completion_ids)


def dpo_loss(batch: zrl.Batch) -> torch.Tensor:
    """The samples come in pairs, the better one first. Each gets the loss of its pair."""
    both = zip(batch.logprobs, batch.reference_logprobs, strict=True)
    log_ratios = torch.stack([(policy - reference).sum() for policy, reference in both])
    margins = BETA * (log_ratios[0::2] - log_ratios[1::2])
    return -torch.nn.functional.logsigmoid(margins).repeat_interleave(2)


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", steps: str = "20") -> None:
    recipe = {
        "model": {"path": model},
        # With an adapter, the reference is the base that the policy has loaded already.
        "lora": {"rank": 16},
        "generation": {"max_tokens": 16},
        "optimizer": {"lr": 1e-4},
        "output": {"dir": "runs/online-dpo"},
    }
    with zrl.Engine(recipe) as engine:
        while engine.steps < int(steps):
            # The sums follow from the step, so a resumed loop meets the same ones.
            draws = random.Random(engine.steps)
            sums = [(draws.randint(1, 20), draws.randint(1, 20)) for _ in range(PROMPTS_IN_A_STEP)]
            samples = engine.sample([f"What is {a} + {b}?" for a, b in sums], samples=2)
            rewards = [reward(sample, sum(sums[index // 2])) for index, sample in enumerate(samples)]

            pairs = []
            for first in range(0, len(samples), 2):
                if rewards[first] != rewards[first + 1]:
                    order = sorted([first, first + 1], key=rewards.__getitem__, reverse=True)
                    pairs += [samples[index] for index in order]
            if pairs:
                engine.forward_backward(pairs, dpo_loss, group_size=2, reference=True)
            engine.step()
            engine.log(reward=sum(rewards) / len(rewards), pairs=len(pairs) // 2)
            engine.save()
            print(f"step {engine.steps}: reward {sum(rewards) / len(rewards):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
