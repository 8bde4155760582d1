"""A run whose function has changed is another run."""

import functools

import pytest
import torch
from support import column, command, lines, pairs, prompts, recipe, write, write_lines, write_recipe

import zrl


def test_each_value_of_a_sweep_is_another_run_but_what_a_loss_has_accumulated_is_not():
    seen = []

    def dpo(batch, beta):
        seen.extend(batch.rows)
        both = zip(batch.logprobs, batch.reference_logprobs, strict=True)
        ratios = torch.stack([(policy - reference).sum() for policy, reference in both])
        return -torch.nn.functional.logsigmoid(beta * (ratios[0::2] - ratios[1::2]))

    def train(beta, **further):
        return zrl.train("dpo", recipe(), data=pairs(), loss=functools.partial(dpo, beta=beta), **further)

    first = train(0.1)
    with pytest.warns(UserWarning, match="nothing was trained"):
        assert train(0.1) == first
    with pytest.raises(zrl.InputError, match="holds another run"):
        train(0.5)
    assert column(train(0.5, overwrite=True).metrics, "loss")[1] != column(first.metrics, "loss")[1]


def write_reward(source):
    write("rewards.py", source)
    write_lines("prompts.jsonl", prompts())
    rewards = [{"kind": "python", "function": "rewards.py:reward"}]
    write_recipe("recipe.toml", recipe(data={"train": "prompts.jsonl"}, grpo={"rewards": rewards}))


def hundreds_by_step():
    """Tells which version of the reward has graded each step."""
    return [reward // 100 for reward in column(lines("run/metrics.jsonl"), "reward")]


REWARD = """
def reward(completion_ids, trainer_state):
    return [100 + sum(ids) % 7 for ids in completion_ids]
"""


def test_an_edited_reward_starts_a_stopped_run_again_and_a_moved_one_resumes_it():
    write_reward(REWARD)
    command("grpo", "recipe.toml", "--set=train.max_time=1ms", status=75)
    write_reward(f"# The function is now further down.\n\n{REWARD}")
    command("grpo", "recipe.toml", "--set=train.max_time=1ms", "--overwrite", status=75)
    assert hundreds_by_step() == [1, 1]

    write_reward(REWARD.replace("100", "(200)"))
    assert "holds another run" in command("grpo", "recipe.toml", status=2).stderr
    command("grpo", "recipe.toml", "--overwrite")
    assert hundreds_by_step() == [2, 2, 2]


def test_a_run_that_its_function_stopped_goes_on_after_a_fix_and_says_so():
    write_reward(REWARD.replace("100", "[100][trainer_state.global_step]"))
    assert "IndexError" in command("grpo", "recipe.toml", status=1).stderr

    write_reward(REWARD.replace("100", "200"))
    resumed = command("grpo", "recipe.toml", "--overwrite")
    assert hundreds_by_step() == [1, 2, 2] and "changed" in resumed.stderr
