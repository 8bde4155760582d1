"""The commands that do not train. Each function returns what its command writes."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from .._data import data_path
from .._errors import Error, InputError
from .job import Job
from .recipe import Recipe, Reward, as_list, recipe_arguments, set_flags


class HasFolder(Protocol):
    @property
    def folder(self) -> Path: ...


RunOrFolder: TypeAlias = HasFolder | str | os.PathLike[str]


def generate(
    model: RunOrFolder,
    prompts: Any = None,
    *,
    data: Any = None,
    ranks: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """Samples completions as `zrl generate --input` does, and returns a dict for each.

    Args:
        model: A model or an adapter, as a folder or a Hub id, or a `Run` or its folder.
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
        execute(
            job, ["generate", *flags, *set_flags(overrides or {}, job.host.functions), "--", folder_of(model)]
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


def eval(
    run: RunOrFolder,
    *,
    eval_data: Any = None,
    data: Mapping[str, Any] | None = None,
    rewards: Reward | Sequence[Reward] | None = None,
    tools: Sequence[Callable[..., Any] | str] | None = None,
    environment: Any = None,
    overrides: Mapping[str, Any] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Sets a run's model beside the one that it began from, and returns what `zrl eval RUN --json` prints.

    Args:
        run: A `Run`, a run's folder, or one of its checkpoints.
        eval_data: Held-out rows in place of the run's own, in any form that `zrl.train` takes.
        data: Further sets by their names, whose loss shows forgetting.
        rewards: The rewards of a GRPO run. Functions that were passed to `zrl.train` must be passed again.
        tools: Its tools, likewise.
        environment: Its environment, likewise.
        overrides: Keys of the run's recipe to set, as in `{"generation.max_tokens": 64}`.
        **options: The command's flags, such as `ranks=2` or `prompts=64`.
    """
    if not isinstance(data, Mapping | None) or any("=" in str(name) for name in data or {}):
        raise InputError("data must be a dict from each set's name to its rows or its path")
    with closing(Job()) as job:
        further = [
            f"{name}={data_path(rows, job.folder / f'set-{index}.jsonl')}"
            for index, (name, rows) in enumerate((data or {}).items())
        ]
        given = {
            "data.eval": data_path(eval_data, job.folder / "eval_data.jsonl"),
            "grpo.rewards": as_list(rewards),
            "grpo.tools": as_list(tools),
            "grpo.environment": environment,
        }
        keys = set_flags({**(overrides or {}), **without_none(given)}, job.host.functions)
        flags = as_flags(data=further, json=True, **options)
        execute(job, ["eval", *flags, *keys, "--", folder_of(run)])
        return json.loads(job.stdout())


def compare(
    *models: RunOrFolder | Sequence[RunOrFolder],
    data: Any,
    recipe: Recipe | None = None,
    rewards: Reward | Sequence[Reward] | None = None,
    overrides: Mapping[str, Any] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Samples and grades models on the same prompts, and returns what `zrl compare --json` prints.

    Args:
        *models: Two or more models, adapters or runs, or one list of them. The first is the baseline.
        data: The prompts, in any form that `zrl.train` takes.
        recipe: The recipe that says how to sample and grade. The default is that of the first run.
        rewards: Rewards in place of the recipe's, as for `zrl.train`.
        overrides: Keys of the recipe to set.
        **options: The command's flags, such as `samples=4` or `output="answers.jsonl"`.
    """
    names = [
        folder_of(own) for given in models for own in (given if isinstance(given, list | tuple) else [given])
    ]
    with closing(Job()) as job:
        keys = [overrides or {}, {"grpo.rewards": as_list(rewards)}]
        *set_keys, _, file = recipe_arguments(recipe or {}, keys, job.folder, job.host.functions)
        source = data_path(data, job.folder / "data.jsonl")
        flags = as_flags(data=source, recipe=None if recipe is None else file, json=True, **options)
        execute(job, ["compare", *flags, *set_keys, "--", *names])
        return json.loads(job.stdout())


def export(
    run: RunOrFolder, output: str | os.PathLike[str], *, runtime: str | None = None, **options: Any
) -> Path:
    """Exports a run, a checkpoint or an adapter as `zrl export` does, and returns the folder.

    Args:
        run: A `Run`, or the folder of a run, a checkpoint or an adapter.
        output: The folder to write, which must be new or empty.
        runtime: `"vllm"`, `"ollama"` or `"llama.cpp"`, as for `--for`. The default is a Hugging Face folder.
        **options: The command's flags, such as `merge=True` or `dtype="bf16"`.
    """
    with closing(Job()) as job:
        flags = as_flags(**{"for": runtime, "output": output, **options})
        execute(job, ["export", *flags, "--", folder_of(run)])
        if command := job.stdout().strip():
            job.note(command)
    return Path(output).absolute()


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
        execute(job, ["plan", *flags, *recipe_arguments(recipe, keys, job.folder, job.host.functions)])
        return json.loads(job.stdout())


def written_lines(
    command: list[str], recipe: Recipe, data: Any, keys: list[Mapping[str, Any]]
) -> list[dict[str, Any]]:
    with closing(Job()) as job:
        keys = [*keys, {"data.train": data_path(data, job.folder / "data.jsonl")}]
        output = job.folder / "output.jsonl"
        arguments = recipe_arguments(recipe, keys, job.folder, job.host.functions)
        execute(job, [*command, *as_flags(output=output), *arguments])
        return read_json_lines(output)


def folder_of(run: Any) -> str:
    """Returns the folder of a `Run`, and any other name as it is."""
    folder = getattr(run, "folder", run)
    if not isinstance(folder, str | os.PathLike):
        raise InputError(f"{run!r:.60} is neither a Run nor the name of a folder or a model")
    return os.fspath(folder)


def without_none(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value is not None}


def execute(job: Job, arguments: list[str]) -> None:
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
