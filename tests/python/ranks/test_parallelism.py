"""Divided experts and shared packs under the callers that drive the ranks themselves."""

import time

import pytest
import torch
from support import FIXTURES, column, lines, recipe

import zrl

MIXTURE = str(FIXTURES / "qwen3-moe")


def in_groups_of(ranks, **sections):
    groups = {"model": {"path": MIXTURE, "expert_ranks": ranks}, "train": {"context_ranks": ranks}}
    return recipe(**groups | {name: groups.get(name, {}) | keys for name, keys in sections.items()})


def test_a_loop_of_ones_own_samples_and_trains_as_on_one_rank():
    def likelihood(batch):
        return torch.stack([-tokens.mean() for tokens in batch.logprobs])

    def loop(ranks):
        with zrl.Engine(in_groups_of(ranks), ranks=ranks) as engine:
            # One sample leaves a rank with nothing to do but to run its experts.
            sampled = engine.sample(["Why?"], 1) + engine.sample(["What is one?", "Hi"], 2)
            engine.forward_backward(sampled, likelihood)
            engine.step()
            return [sample.completion_ids for sample in sampled], sum(engine.logprobs(sampled), [])

    (tokens, logprobs), (expected_tokens, expected) = loop(2), loop(1)
    assert tokens == expected_tokens
    assert logprobs == pytest.approx(expected, abs=1e-4)


def test_episodes_that_start_at_different_times_and_run_ahead_are_those_of_one_rank():
    class Riddle:
        def reset(self, level):
            time.sleep(0.1 * level)
            return f"Guess {level}."

    def length(completions, **_):
        return [len(str(completion)) for completion in completions]

    rows = [{"level": level} for level in range(4)]
    runs = []
    for ranks in 1, 2:
        settings = in_groups_of(ranks, grpo={"max_staleness": 1}, output={"dir": f"on-{ranks}"})
        run = zrl.train("grpo", settings, ranks=ranks, data=rows, rewards=length, environment=Riddle)
        runs.append(
            (column(lines(f"on-{ranks}/samples.jsonl"), "completion"), column(run.metrics, "grad_norm"))
        )
    assert runs[1][0] == runs[0][0]
    assert runs[1][1] == pytest.approx(runs[0][1], rel=1e-4)
