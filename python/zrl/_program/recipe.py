"""Turns a recipe and the arguments that override it into a command line."""

import json
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from .._errors import InputError
from .._functions import Functions

Recipe: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]
Reward: TypeAlias = Callable[..., Any] | str | Mapping[str, Any]


def recipe_arguments(
    recipe: Recipe, overrides: Sequence[Mapping[str, Any]], folder: Path, functions: Functions
) -> list[str]:
    """Returns the flags and then the path of a recipe. A dict is written to a file in `folder`."""
    flags = [flag for keys in overrides for flag in set_flags(keys, functions)]
    if isinstance(recipe, str | os.PathLike):
        return [*flags, "--", os.fspath(recipe)]
    if not isinstance(recipe, Mapping):
        raise InputError(f"the recipe must be a path or a dict, and is of the type {type(recipe).__name__}")
    # The file's name makes the default of output.dir, which is runs/python-COMMAND.
    file = folder / "python.toml"
    file.write_text("".join(f"{line}\n" for line in toml_entries(recipe, "", functions)), encoding="utf-8")
    return [*flags, "--", str(file)]


def set_flags(overrides: Mapping[str, Any], functions: Functions) -> list[str]:
    values = {key: value for key, value in overrides.items() if value is not None}
    return [f"--set={key}={toml_value(value, key, functions)}" for key, value in values.items()]


def as_list(functions: Any) -> Any:
    """Lets one function stand for a list of one, as TRL does."""
    return [functions] if callable(functions) or isinstance(functions, str | Mapping) else functions


def toml_entries(table: Mapping[str, Any], prefix: str, functions: Functions) -> list[str]:
    """Returns `key = value` for each entry. TOML has no null, so an entry of None keeps its default."""
    return [
        f"{toml_string(str(key))} = {toml_value(value, f'{prefix}{key}', functions)}"
        for key, value in table.items()
        if value is not None
    ]


def toml_value(value: Any, key: str, functions: Functions) -> str:
    """Returns a value as TOML. A function or a class becomes the name under which `functions` keeps it."""
    if key == "grpo.rewards" and isinstance(value, Sequence) and not isinstance(value, str):
        rules = [rule if isinstance(rule, Mapping) else {"function": rule} for rule in value]
        value = [{"kind": "python", **rule} for rule in rules]
    is_environments = key == "grpo.environment" and isinstance(value, Mapping)
    if callable(value) or is_environments:
        return toml_string(functions.add(value))
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, numbers.Integral):
        return str(int(value))
    if isinstance(value, numbers.Real):
        return repr(float(value))
    if isinstance(value, str | os.PathLike):
        return toml_string(os.fsdecode(value))
    if isinstance(value, Mapping):
        return "{ " + ", ".join(toml_entries(value, f"{key}.", functions)) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(toml_value(item, key, functions) for item in value) + "]"
    raise InputError(f"{key} is {value!r:.60}, which a recipe cannot hold")


def toml_string(text: str) -> str:
    # TOML's strings are JSON's, except that they cannot hold a raw DEL.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
