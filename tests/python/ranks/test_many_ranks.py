"""Users' code in a job of several ranks, and requests of any size."""

import json
import sys

import pytest
from support import (
    MODEL,
    PROGRAM,
    command,
    lines,
    prompts,
    recipe,
    write,
    write_lines,
    write_recipe,
)

import zrl

TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--nproc-per-node=2",
    "--no-python",
]


@pytest.mark.parametrize("launcher", ["zrl", "torchrun"])
def test_a_reward_may_run_zrl_and_make_a_process_group_of_its_own(launcher):
    write_lines("prompts.jsonl", prompts())
    write_recipe("inner.toml", recipe(data={"train": "fixtures/pairs.csv"}))
    write(
        "program.sh",
        f"""
        {PROGRAM} logprobs inner.toml --output scores.csv >&2 || exit 1
        sed 's/.*/1/'
        """,
    )
    write(
        "functions.py",
        """
        import os
        import torch.distributed as dist

        def ranks(completions, **_):
            defaults = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
            os.environ.update(defaults | os.environ)
            dist.init_process_group("gloo")
            return [dist.get_world_size()] * len(completions)
        """,
    )
    rewards = [
        {"kind": "program", "command": ["sh", "program.sh"], "name": "program"},
        {"kind": "python", "function": "functions:ranks"},
    ]
    settings = recipe(data={"train": "prompts.jsonl"}, train={"max_steps": 1}, grpo={"rewards": rewards})
    write_recipe("recipe.toml", settings)
    if launcher == "zrl":
        command("grpo", "recipe.toml", "--ranks", 2)
    else:
        command("grpo", "recipe.toml", launcher=TORCHRUN)
    assert {json.dumps(sample["rewards"]) for sample in lines("run/samples.jsonl")} == {
        '{"program": 1.0, "ranks": 1.0}'
    }


def test_an_engine_takes_a_request_of_over_eight_mebibytes():
    with zrl.Engine(recipe(model={"path": MODEL}), ranks=2) as engine:
        texts = [f"Row {row}: " + "\N{EURO SIGN}" * 20 for row in range(40_000)]
        encoded = engine.encode(texts, texts)
        assert len(json.dumps([texts, texts])) > 8 << 20
        assert len(encoded) == len(texts)
        assert encoded[-1].prompt_ids == engine.encode(texts[-1:], texts[-1:])[0].prompt_ids
