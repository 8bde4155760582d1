"""`zrl.train`, which runs one of the commands that train."""

import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from .._data import data_path
from .._errors import Error, InputError
from .._host.loss import Batch
from .commands import as_flags, read_json_lines
from .job import Job
from .recipe import Recipe, Reward, as_list, recipe_arguments

Method = Literal["sft", "dpo", "kto", "reward", "grpo", "distill"]


@dataclass(frozen=True)
class Run:
    """A run that has ended.

    Attributes:
        model: The folder of the exported model or adapter. It exists once the run has finished.
        metrics: The lines of metrics.jsonl, with those from before a resume.
        folder: The output folder.
        finished: False if the run saved and stopped early, as at `train.max_time`. The same call resumes it.
        best_checkpoint: The checkpoint that `train.keep_best` has kept, if there is one.
    """

    model: Path
    metrics: list[dict[str, Any]] = field(repr=False)
    folder: Path
    finished: bool
    best_checkpoint: Path | None = None


def train(
    method: Method,
    recipe: Recipe,
    *,
    ranks: int | None = None,
    data: Any = None,
    eval_data: Any = None,
    rewards: Reward | Sequence[Reward] | None = None,
    loss: Callable[[Batch], Any] | str | None = None,
    tools: Sequence[Callable[..., Any] | str] | None = None,
    environment: Callable[[], Any] | Mapping[str, Callable[[], Any]] | str | None = None,
    on_metrics: Callable[[dict[str, Any]], Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> Run:
    """Trains as `zrl METHOD RECIPE` does, or resumes the run that is in the recipe's output folder.

    The functions run in this process, so they may be closures or lambdas. They are not sandboxed. Ctrl-C
    saves the run and then raises `KeyboardInterrupt`. An argument that is given replaces its recipe key.

    Args:
        method: The objective.
        recipe: The path of a TOML file, or the same sections as a dict.
        ranks: The number of processes to start. The default is one for each visible GPU, or else one.
        data: A path, a list of dicts, a `datasets.Dataset`, or a pandas or polars frame (`data.train`).
        eval_data: Held-out rows, in the same forms (`data.eval`).
        rewards: Reward functions with TRL's signature (`grpo.rewards`). An entry may also be a table of the
            recipe, such as `{"function": accuracy, "weight": 2}` or `{"kind": "number"}`.
        loss: A function from a `zrl.Batch` to a tensor with a value for each example (`train.loss`). The
            step's loss is their mean.
        tools: Functions that the model may call, with type hints and docstrings (`grpo.tools`).
        environment: A class or another factory, as TRL's `environment_factory` (`grpo.environment`).
        on_metrics: A function that gets each line of metrics.jsonl as a dict, when it is written.
        overrides: Keys to set, as in `{"optimizer.lr": 1e-5}`.
        overwrite: Whether to replace a finished or a different run in the output folder.

    Raises:
        InputError: The recipe, the data or an argument is wrong.
        Error: The run has failed. If one of your functions is the cause, the run is saved first.
    """
    if method not in get_args(Method):
        raise InputError(f"the method must be one of {', '.join(get_args(Method))}, and is {method!r}")
    if method != "grpo" and any(given is not None for given in (rewards, tools, environment)):
        raise InputError(f"rewards, tools and environments are for grpo, and not for {method}")

    with closing(Job()) as job:
        job.host.on_metrics = on_metrics
        given = {
            "data.train": data_path(data, job.folder / "data.jsonl"),
            "data.eval": data_path(eval_data, job.folder / "eval_data.jsonl"),
            "grpo.rewards": as_list(rewards),
            "grpo.tools": as_list(tools),
            "grpo.environment": environment,
            "train.loss": loss,
        }
        arguments = recipe_arguments(recipe, [overrides or {}, given], job.folder, job.host.functions)
        with job.stopping_on_signals(job.ask_to_stop):
            job.start([method, *as_flags(ranks=ranks, overwrite=overwrite), *arguments])
            ending = job.serve_until("trained")
            status = job.wait()

    if ending is None:
        raise Error("the run was stopped before it began")
    if ending.arguments["had_finished"] and any(
        own is not None for own in (rewards, loss, tools, environment)
    ):
        advice = "To train it again, pass overwrite=True or another output.dir"
        warnings.warn(f"this run had finished already, so nothing was trained. {advice}", stacklevel=2)
    model = job.host.working_directory / ending.arguments["model"]
    log = model.with_name("metrics.jsonl")
    metrics = read_json_lines(log) if log.exists() else []
    return Run(model, metrics, model.parent, status == 0, best_checkpoint_of(model.parent))


def best_checkpoint_of(folder: Path) -> Path | None:
    """Returns the checkpoint that run.json names as best. A run stopped before it began has no such file."""
    state = folder / "run.json"
    best = json.loads(state.read_bytes()).get("best") if state.exists() else None
    return folder / best["checkpoint"] if best else None
