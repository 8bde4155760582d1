"""Preference and RL training of language models, with every model sharded under one coordinator.

    run = zrl.train("grpo", "recipe.toml", ranks=2, data=dataset, rewards=[accuracy])
    zrl.generate(run.model, ["What is 6 * 7?"])

The package starts the `zrl` program, which does the work, and runs your functions when that asks for them.
"""

from ._errors import Error, InputError
from ._host.loss import Batch
from ._host.schemas import tool_schema
from ._program.commands import compare, eval, export, generate, logprobs, plan, score
from ._program.engine import Engine, Sample
from ._program.train import Run, train

__all__ = [
    "Batch",
    "Engine",
    "Error",
    "InputError",
    "Run",
    "Sample",
    "compare",
    "eval",
    "export",
    "generate",
    "logprobs",
    "plan",
    "score",
    "tool_schema",
    "train",
]
