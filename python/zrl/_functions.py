"""Finds the functions and classes that a recipe names."""

import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from ._errors import InputError, blaming

# In a recipe, this stands in place of the file for an object that was passed to `zrl.train`.
GIVEN = "<python>"


class Functions:
    """The user's objects, by the names that a recipe has for them."""

    def __init__(self, working_directory: Path) -> None:
        self._working_directory = working_directory
        self._objects: dict[str, Any] = {}
        self._files: dict[Path, ModuleType] = {}

    def add(self, value: Any) -> str:
        """Returns a name for `value` to put into a recipe. A second `accuracy` becomes `accuracy_2`."""
        name = first = f"{GIVEN}:{name_of(value)}"
        count = 1
        while name in self._objects:
            count += 1
            name = f"{first}_{count}"
        self._objects[name] = value
        return name

    def replace(self, role: str, value: Any) -> str:
        """Keeps `value` in place of the last one with this `role`, and returns its name."""
        name = f"{GIVEN}:{role}"
        self._objects[name] = value
        return name

    def __getitem__(self, name: str) -> Any:
        if name not in self._objects:
            place, _, attribute = name.rpartition(":")
            module = self._import(place)
            if not hasattr(module, attribute):
                raise InputError(f"{place} has no `{attribute}`")
            self._objects[name] = getattr(module, attribute)
        return self._objects[name]

    def _import(self, place: str) -> ModuleType:
        if place == GIVEN:
            raise InputError("this recipe needs a function that only `zrl.train` can pass")
        if not place.endswith(".py"):
            with blaming(f"the import of {place} by {sys.executable}", InputError):
                return importlib.import_module(place)

        path = self._working_directory / Path(place).expanduser()
        # The file may have been imported already, as by another of the user's files.
        loaded = sys.modules.get(path.stem)
        if loaded and getattr(loaded, "__file__", None) == str(path):
            return loaded
        if path not in self._files:
            name = f"{path.stem}_{len(self._files)}_of_zrl" if loaded else path.stem
            spec = importlib.util.spec_from_file_location(name, path)
            if not path.is_file() or spec is None or spec.loader is None:
                raise InputError(f"there is no file {place}")
            # As for a script, the file's neighbours can be imported.
            if str(path.parent) not in sys.path:
                sys.path.insert(0, str(path.parent))
            sys.modules[name] = self._files[path] = importlib.util.module_from_spec(spec)
            with blaming(f"the import of {place} by {sys.executable}", InputError):
                spec.loader.exec_module(self._files[path])
        return self._files[path]

    def forget_files(self) -> None:
        """Lets the next run in this process read the files again, since the user may have corrected them."""
        for module in self._files.values():
            sys.modules.pop(module.__name__, None)


def name_of(function: Any) -> str:
    """Returns the name that TRL logs a function under."""
    if isinstance(function, Mapping):
        return "environment"
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def bound_keywords(function: Any) -> set[str]:
    """Returns the keywords that `functools.partial` has bound, which a call's own keywords would replace."""
    names: set[str] = set()
    while isinstance(function, functools.partial):
        names.update(function.keywords)
        function = function.func
    return names


def accepted_by(function: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """Returns the keywords that a function names, or all for one with `**kwargs`, but none that is bound."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    bound = bound_keywords(function)
    return {
        name: value
        for name, value in keywords.items()
        if (takes_all or name in parameters) and name not in bound
    }
