"""The commands that do not train. Each function returns what its command writes."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from .._data import data_path
from .._errors import Error, InputError
from .job import Job
from .recipe import Recipe, Reward, as_list, recipe_arguments, set_flags


def generate(
    model: str | os.PathLike[str],
    prompts: Any = None,
    *,
    data: Any = None,
    ranks: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """Samples completions as `zrl generate --input` does, and returns a dict for each.

    Args:
        model: A model or an adapter, as a folder or a Hub id, or a run's folder.
        prompts: A text or a list of messages, or a list of those. Rows and frames work too.
        data: In place of `prompts`, a path or any other data that `zrl.train` takes.
        ranks: The number of processes to start.
        overrides: Keys of a recipe to set, as in `{"model.quantize": "nf4"}`.
        **options: The command's flags, such as `samples=8`, `max_tokens=64`, `temperature=0` or `stop=["."]`.
    """
    if (prompts is None) == (data is None):
        raise InputError("zrl.generate takes either prompts or data")
    if (
        isinstance(prompts, list)
        and prompts
        and all(isinstance(own, Mapping) and "role" in own for own in prompts)
    ):
        prompts = [prompts]
    if isinstance(prompts, str | list | tuple):
        data = [row if isinstance(row, Mapping) else {"prompt": row} for row in as_list(prompts)]
    with closing(Job()) as job:
        source = data_path(prompts if data is None else data, job.folder / "prompts.jsonl")
        output = job.folder / "output.jsonl"
        flags = as_flags(input=source, output=output, ranks=ranks, **options)
        run(
            job, ["generate", *flags, *set_flags(overrides or {}, job.host.functions), "--", os.fspath(model)]
        )
        return read_json_lines(output)


def score(
    recipe: Recipe | None = None,
    *,
    data: Any = None,
    rewards: Reward | Sequence[Reward] | None = None,
    pairs: bool = False,
    ranks: int | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> list[dict[str, Any]]:
    """Grades completions as `zrl score` does, and returns each row with its `reward`.

    With `pairs`, it returns each prompt's best and worst completion instead, as `chosen` and `rejected`. The
    other arguments are those of `zrl.train`.
    """
    keys = [overrides or {}, {"grpo.rewards": as_list(rewards)}]
    return written_lines(["score", *as_flags(pairs=pairs, ranks=ranks)], recipe or {}, data, keys)


def logprobs(
    recipe: Recipe, *, data: Any = None, ranks: int | None = None, overrides: Mapping[str, Any] | None = None
) -> list[dict[str, Any]]:
    """Returns the reference model's log-probs for each row, as `zrl logprobs` writes them."""
    return written_lines(["logprobs", *as_flags(ranks=ranks)], recipe, data, [overrides or {}])


def plan(
    recipe: Recipe,
    *,
    method: str | None = None,
    data: Any = None,
    overrides: Mapping[str, Any] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Returns what `zrl plan --json` prints. `options` are its flags, as in `ranks=8, gpu="h100-80gb"`."""
    with closing(Job()) as job:
        keys = [overrides or {}, {"data.train": data_path(data, job.folder / "data.jsonl")}]
        flags = as_flags(**{**options, "for": method, "json": True})
        run(job, ["plan", *flags, *recipe_arguments(recipe, keys, job.folder, job.host.functions)])
        return json.loads(job.stdout())


def written_lines(
    command: list[str], recipe: Recipe, data: Any, keys: list[Mapping[str, Any]]
) -> list[dict[str, Any]]:
    with closing(Job()) as job:
        keys = [*keys, {"data.train": data_path(data, job.folder / "data.jsonl")}]
        output = job.folder / "output.jsonl"
        arguments = recipe_arguments(recipe, keys, job.folder, job.host.functions)
        run(job, [*command, *as_flags(output=output), *arguments])
        return read_json_lines(output)


def run(job: Job, arguments: list[str]) -> None:
    """Runs a command that has nothing to save, so that an interrupt may end it at once."""
    job.start(arguments)
    if job.wait() != 0:
        raise Error(f"zrl {arguments[0]} was stopped before it had finished")


def as_flags(**options: Any) -> list[str]:
    """Returns `--max-tokens=8` for `max_tokens=8`. True is a flag alone, and a list repeats its flag."""
    flags = []
    for name, values in options.items():
        flag = "--" + name.replace("_", "-")
        for value in values if isinstance(values, list | tuple) else [values]:
            if value is not None and value is not False:
                flags.append(flag if value is True else f"{flag}={value}")
    return flags


def read_json_lines(path: Path) -> list[dict[str, Any]]:
    with path.open("rb") as lines:
        return [json.loads(line) for line in lines]
