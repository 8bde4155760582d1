"""Losses that are written in torch."""

import itertools
import json
import sys
import time
from pathlib import Path

import pytest
import torch
from support import (
    MODEL,
    PATIENCE,
    REPOSITORY,
    assert_same_metrics,
    column,
    command,
    distance,
    lines,
    pairs,
    prompts,
    recipe,
    saved_steps,
    trl_arguments,
    untimed,
    write,
    write_lines,
    write_recipe,
)

import zrl

DPO_SOURCE = """
    import torch

    def dpo(batch):
        pairs = zip(batch.logprobs, batch.reference_logprobs)
        ratios = torch.stack([(own - reference).sum() for own, reference in pairs])
        return -torch.nn.functional.logsigmoid(0.1 * (ratios[0::2] - ratios[1::2]))
"""


def dpo(batch):
    sums = torch.stack([tokens.sum() for tokens in batch.logprobs])
    ratios = sums - torch.stack([tokens.sum() for tokens in batch.reference_logprobs])
    return -torch.nn.functional.logsigmoid(0.1 * (ratios[0::2] - ratios[1::2]))


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_dpo_in_python_gives_trls_numbers_on_two_ranks(device, monkeypatch):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    if device == "sim":
        monkeypatch.setenv("ZRL_CUDA_LIBRARY", str(REPOSITORY / "target/sim/libsimulated_gpu.so"))
        monkeypatch.setenv("SIM_GPUS", "2")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    rows = []

    def loss(batch):
        rows.extend(batch.rows)
        return dpo(batch)

    settings = recipe(train={"batch_size": 7, "micro_tokens": 128})
    run = zrl.train("dpo", settings, ranks=2, data=pairs(), loss=loss)
    assert (
        json.loads((run.folder / "run.json").read_text())["device"] == {"cpu": "cpu", "sim": "cuda"}[device]
    )
    assert sorted(rows) == list(range(21))

    config = DPOConfig(**trl_arguments(per_device_train_batch_size=7, train_sampling_strategy="sequential"))
    trainer = DPOTrainer(MODEL, args=config, train_dataset=Dataset.from_list(pairs()))
    trainer.train()
    assert_same_metrics(run, trainer, ["loss", "grad_norm", "rewards/margins"], rel=1e-3, abs=1e-5)
    assert distance(run.model, trainer.model) < 2e-5 < 1e-3 < distance(run.model, MODEL)


def test_a_recipe_names_the_loss_under_torchrun_and_evaluation_uses_it():
    write("losses.py", DPO_SOURCE.replace("return -", "return -2 * "))
    write_lines("pairs.jsonl", pairs())
    settings = recipe(data={"train": "pairs.jsonl", "eval": "pairs.jsonl"}, dpo={"loss_weights": [2.0]})
    built_in = zrl.train("dpo", settings, overrides={"output.dir": "built-in"})

    write_recipe("recipe.toml", recipe(data=settings["data"], train={"loss": "losses.py:dpo"}))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command("dpo", "recipe.toml", launcher=[*torchrun, "--nproc-per-node=2", "--no-python"])
    for name in ("loss", "grad_norm", "eval_loss"):
        assert column(lines("run/metrics.jsonl"), name) == pytest.approx(
            column(built_in.metrics, name), rel=1e-4
        )


def test_grpo_and_kto_give_the_loss_their_advantages_and_labels():
    def policy_gradient(batch):
        terms = zip(batch.logprobs, batch.old_logprobs, batch.advantages, strict=True)
        return torch.stack([-advantage * (new - old).exp().mean() for new, old, advantage in terms])

    def variety(completion_ids):
        return [sum(ids) % 7 for ids in completion_ids]

    settings = recipe(grpo={"loss": "grpo", "iterations": 2, "epsilon": 1.0, "epsilon_high": 100.0})
    arguments = {"data": prompts(), "rewards": variety}
    built_in = zrl.train("grpo", settings, **arguments, overrides={"output.dir": "built-in"})
    own = zrl.train("grpo", settings, **arguments, ranks=2, loss=policy_gradient)
    assert distance(own.model, built_in.model) < 2e-5 < 1e-3 < distance(own.model, MODEL)

    labelled = [{"prompt": f"Say {n}", "completion": f"{n}", "label": n % 3 == 0} for n in range(12)]
    seen = {}

    def likelihood(batch):
        seen.update(zip(batch.rows, batch.labels, strict=True))
        return -torch.stack([tokens.sum() for tokens in batch.logprobs])

    zrl.train("kto", recipe(), data=labelled, loss=likelihood, overwrite=True)
    assert seen == {n: n % 3 == 0 for n in range(12)}


def test_a_loss_that_fails_on_one_rank_saves_the_run_which_then_resumes():
    def brittle(batch):
        if 9 in batch.rows:
            raise ZeroDivisionError("row nine")
        return dpo(batch)

    brittle.__name__ = "dpo"
    settings = recipe(train={"micro_tokens": 64, "max_steps": 4})
    with pytest.raises(
        zrl.Error, match=r"(?s)in brittle.*row nine\nThe run is saved.*after step 2"
    ) as raised:
        zrl.train("dpo", settings, ranks=2, data=pairs(), loss=brittle)
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    assert saved_steps() == [2]

    resumed = zrl.train("dpo", settings, ranks=2, data=pairs(), loss=dpo)
    unbroken = zrl.train(
        "dpo", settings, ranks=2, data=pairs(), loss=dpo, overrides={"output.dir": "unbroken"}
    )
    assert untimed(resumed.metrics) == untimed(unbroken.metrics)
    assert distance(resumed.model, unbroken.model) == 0
    with pytest.warns(UserWarning, match="nothing was trained.*overwrite=True"):
        zrl.train("dpo", settings, data=pairs(), loss=dpo)
    with pytest.raises(zrl.InputError, match="holds another run"):
        zrl.train("dpo", settings, data=pairs(), loss=brittle)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda batch: dpo(batch).mean(), r"a value for each example, and returned the shape \(\)"),
        (lambda batch: dpo(batch).tolist(), "must return a tensor"),
        (lambda batch: dpo(batch).detach(), "does not depend on batch.logprobs"),
        (lambda batch: time.sleep(PATIENCE), r"(?s)the loss took more than 2s \(train.timeout\).*time.sleep"),
        (lambda batch: dpo(batch) * torch.nan, "every step was skipped"),
    ],
)
def test_a_wrong_loss_is_explained(loss, message):
    with pytest.raises(zrl.Error, match=message):
        zrl.train("dpo", recipe(train={"timeout": "2s"}), data=pairs(), loss=loss)
    assert not Path("run/model").exists()


def test_a_loss_that_fails_between_a_steps_updates_saves_those():
    calls = itertools.count(1)

    def loss(batch):
        assert next(calls) < 4, "the second update of step 2"
        return torch.stack([tokens.mean() for tokens in batch.logprobs])

    settings = recipe(grpo={"iterations": 2}, train={"micro_tokens": 4096})
    with pytest.raises(zrl.Error, match="(?s)the second update.*The run is saved.*after step 2"):
        zrl.train("grpo", settings, data=prompts(), rewards={"kind": "length", "target": 2}, loss=loss)
    assert saved_steps() == [2] and None not in column(lines("run/metrics.jsonl"), "loss")
