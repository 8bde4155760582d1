"""Today's package must keep the interface and read the files that are in tests/fixtures/python-v1."""

import dataclasses
import inspect
import shutil
from pathlib import Path

from support import REPOSITORY, command, pairs, recipe, write_lines, write_recipe

import zrl

RELEASED = REPOSITORY / "tests/fixtures/python-v1"


def facts_of(name, member):
    yield name
    if inspect.isfunction(member):
        parameters = list(inspect.signature(member).parameters.values())
        for position, own in enumerate(parameters):
            place = f"at {position}" if own.kind is own.POSITIONAL_OR_KEYWORD else own.kind.description
            yield f"{name}: {own.name} {place}" + ("" if own.default is own.empty else f" = {own.default!r}")
        named = [own for own in parameters if own.kind is not own.VAR_KEYWORD]
        yield f"{name}: requires {[own.name for own in named if own.default is own.empty]}"
    elif dataclasses.is_dataclass(member):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(member))
    else:
        yield from (f"{name}: is a {base.__name__}" for base in member.__mro__[1:-1])
        for own, method in vars(member).items():
            if inspect.isfunction(method) and (own == "__init__" or not own.startswith("_")):
                yield from facts_of(f"{name}.{own}", method)


def interface():
    return [fact for name in zrl.__all__ for fact in facts_of(name, getattr(zrl, name))]


def test_every_released_name_and_argument_remains():
    released = (RELEASED / "api.txt").read_text().splitlines()
    assert released and not set(released) - set(interface())


def test_a_released_file_of_tracker_ids_continues_its_run():
    write_lines("pairs.jsonl", pairs())
    write_recipe("recipe.toml", recipe(data={"train": "pairs.jsonl"}))
    command("dpo", "recipe.toml", "--set=train.max_time=1ms", status=75)
    shutil.copy(RELEASED / "trackers.json", "run")
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    command("dpo", "recipe.toml", "--set=output.report_to=wandb", **offline)
    assert [file.name for file in Path("wandb").glob("offline-run-*/*.wandb")] == [
        "run-5f0c2a9e71d4b836.wandb"
    ]
