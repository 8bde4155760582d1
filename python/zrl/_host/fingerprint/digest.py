"""Digests a function with all that decides its result, so that a changed function makes another run.

`Fingerprints` serves one run. Its `Walk` follows a function's bound, default, captured and global values,
and through those the user's helpers and classes. `_code` describes each function's own code, `_values` looks
into objects, and `_accumulated` leaves out the state that a run has built up.

An installed library's function or object counts by its name and its settings, and not by its code. An
allowance bounds the work: a container shares its own among its items, and a larger one is sampled.
"""

import collections
import dataclasses
import enum
import functools
import inspect
import operator
import re
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any

from ..._data import WRITTEN_AS_TEXT
from .accumulated import RunState, Variable
from .code import describe_code, describe_local_imports, is_library_file, is_library_module, variables_read
from .values import (
    FEW_ITEMS,
    OWN_FINGERPRINT,
    RECORDS,
    SCALARS,
    attributes_of,
    attributes_read,
    describe_scalar,
    hashed,
    is_credential,
    is_instance_of,
    is_written_by_user,
    library_name,
    sampled,
    settings_of,
    sort_key_of,
    without_dunders,
    words_of,
)

# This is about how many items of one variable are read, with those of the containers inside it.
ALLOWANCE = 100_000
# After so many items in all, each further variable has an allowance of `FEW_ITEMS`.
MOST_ITEMS = 300_000
MOST_DEFINITIONS = 2_000
MOST_DEPTH = 60
# A dict or a set has no stable order until it is sorted, so a larger one counts only by its length.
MOST_SORTED = 200_000
MOST_TENSOR_ELEMENTS = 4096
SHOWN_BY_REPR = (range, slice, operator.itemgetter, operator.attrgetter)
UNDEFINED = "(undefined)"


class Fingerprints:
    """The digests of one run's functions, as they were before any of them ran."""

    def __init__(self) -> None:
        self._state = RunState()
        self._digests: dict[int, tuple[Any, str]] = {}

    def of(self, function: Any) -> str:
        if id(function) not in self._digests:
            self._digests[id(function)] = (function, hashed(Walk(self._state).digest(function, ALLOWANCE)))
        return self._digests[id(function)][1]

    def close(self) -> None:
        """Records what the functions have accumulated, so that the next run in this process can ignore it."""
        self._state.has_ended = True
        while self._digests:
            Walk(self._state).digest(self._digests.popitem()[1][0], ALLOWANCE)
        self._state = RunState()


class Walk:
    def __init__(self, state: RunState) -> None:
        self._state = state
        self._open: set[int] = set()
        # Each definition is kept with its digest, so that no other object takes its id during the walk.
        self._definitions: dict[int, tuple[Any, str]] = {}
        self._items = 0

    def digest(self, value: Any, allowance: int) -> str:
        self._items += 1
        if type(value) in SCALARS:
            return describe_scalar(value)
        if id(value) in self._definitions:
            return self._definitions[id(value)][1]
        if id(value) in self._open or len(self._open) > MOST_DEPTH:
            return hashed("(not followed)")
        self._open.add(id(value))
        try:
            digest = hashed(self._describe(value, allowance))
        except Exception:
            # The user's objects can fail in any way, as a lazy proxy or a tensor without storage does.
            digest = hashed(type(value).__qualname__)
        finally:
            self._open.remove(id(value))
        if issubclass(type(value), types.FunctionType | type):
            self._definitions[id(value)] = (value, digest)
        return digest

    def _describe(self, value: Any, allowance: int) -> Any:
        # `isinstance` would ask the object for its `__class__`, which can run a proxy's code.
        kind = type(value)
        if kind in (list, tuple, dict, set):
            return [kind.__name__, self._contents(value, allowance)]
        if (own := inspect.getattr_static(value, OWN_FINGERPRINT, None)) is not None:
            return self.digest(getattr(value, OWN_FINGERPRINT, own), allowance)
        if issubclass(kind, types.FunctionType | type) and len(self._definitions) > MOST_DEFINITIONS:
            return value.__name__
        if kind is types.FunctionType:
            return self._function(value)
        if issubclass(kind, type):
            return self._class(value)
        if issubclass(kind, functools.partial | functools.partialmethod):
            arguments = {**dict(enumerate(value.args)), **value.keywords}
            # A partial may have been given a name and a docstring, which a model is shown for a tool.
            labels = [vars(value).get("__name__"), words_of(vars(value).get("__doc__"))]
            return [self.digest(value.func, allowance), self._variables(value, arguments), labels]
        if kind is types.MethodType:
            return [self.digest(value.__func__, allowance), self._instance(value.__self__, allowance, True)]
        if kind is types.BuiltinFunctionType:
            is_method = not isinstance(value.__self__, types.ModuleType | None)
            return [value.__qualname__, self.digest(value.__self__, allowance) if is_method else None]
        if issubclass(kind, staticmethod | classmethod):
            return self.digest(value.__func__, allowance)
        if issubclass(kind, property):
            return [self.digest(accessor, allowance) for accessor in (value.fget, value.fset)]
        if issubclass(kind, functools.cached_property):
            return self.digest(value.func, allowance)
        if issubclass(kind, types.ModuleType):
            if is_library_module(value.__name__):
                return value.__name__
            return self._variables(value, without_dunders(vars(value)))
        return self._instance(value, allowance, callable(value))

    def _function(self, function: types.FunctionType) -> Any:
        code = function.__code__
        values: dict[Any, Any] = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                values[name] = cell.cell_contents
            except ValueError:
                values[name] = UNDEFINED
        if is_library_file(code.co_filename):
            # A library's closure holds the settings of its factory, or the user's function that it wraps.
            values["__wrapped__"] = vars(function).get("__wrapped__")
            return [library_name(function), self._variables(function, values)]

        uses = variables_read(code)
        # A name that the module lacks is a builtin. The module's own `__file__` and `__name__` do not count.
        global_values = without_dunders(
            {name: function.__globals__.get(name, UNDEFINED) for name in uses if name not in values}
        )
        values = attributes_read({**values, **global_values}, uses)
        positional = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        values.update(
            {f"{name}=": own for name, own in {**defaults, **(function.__kwdefaults__ or {})}.items()}
        )
        values.update({f".{name}": own for name, own in without_dunders(vars(function)).items()})
        variables = self._variables(function, values, global_names=global_values.keys())
        return [describe_code(code), words_of(function.__doc__), describe_local_imports(code), variables]

    def _class(self, kind: type) -> Any:
        if is_library_module(kind.__module__):
            return library_name(kind)
        members = {name: own for name, own in vars(kind).items() if is_written_by_user(kind, name, own)}
        bases = [self.digest(base, ALLOWANCE) for base in kind.__bases__]
        # Python makes up a docstring for these, which differs between versions and may hold addresses.
        is_generated = dataclasses.is_dataclass(kind) or issubclass(kind, enum.Enum)
        docstring = None if is_generated else words_of(kind.__doc__)
        return [bases, docstring, self._variables(kind, members)]

    def _instance(self, value: Any, allowance: int, is_called: bool) -> Any:
        """`is_called` is true for a callable object, and for the owner of a bound method."""
        kind = type(value)
        if issubclass(kind, type):
            return self.digest(value, allowance)
        described = [self.digest(kind, allowance), self._contents(value, allowance)]
        attributes = attributes_of(value)
        if issubclass(kind, enum.Enum) or allowance == 0:
            return described
        is_record = issubclass(kind, RECORDS) or dataclasses.is_dataclass(kind)
        if is_library_module(kind.__module__) and not is_record:
            # A client's attributes are its connections and ids, which differ in each process.
            attributes = settings_of(attributes) if is_called else {}
        elif is_instance_of(kind, "torch.nn", "Module"):
            # A module's hooks are kept under ids from a global counter.
            attributes = {name: own for name, own in attributes.items() if "_hook" not in name}
            attributes.pop("training", None)
        # The share is rounded, so that it stays the same when a run adds an attribute.
        share = allowance // max(16, 1 << len(attributes).bit_length())
        if is_instance_of(kind, "torch.nn", "Module"):
            # A model is nested too deeply for that share, and its `_modules` divide the allowance anyway.
            share = allowance // 2
        return [*described, self._variables(value, attributes, max(share, 1))]

    def _contents(self, value: Any, allowance: int) -> Any:
        kind = type(value)
        if issubclass(kind, enum.Enum):
            return [value.name, self.digest(value.value, allowance)]
        if issubclass(kind, (*SCALARS, bytearray)):
            return describe_scalar(value)
        if issubclass(kind, WRITTEN_AS_TEXT + SHOWN_BY_REPR):
            return str(value)
        if kind is re.Pattern:
            return [value.pattern, value.flags]
        if issubclass(kind, list | tuple | collections.deque):
            return [len(value), self._items_of(sampled(value, len(value), allowance), allowance)]
        if issubclass(kind, dict | types.MappingProxyType | set | frozenset):
            return [len(value), self._unordered(value, allowance) if len(value) <= MOST_SORTED else None]
        if is_instance_of(kind, "torch", "Tensor") or is_instance_of(kind, "numpy", "ndarray"):
            return [tuple(value.shape), str(value.dtype), self._elements(value, allowance)]
        if is_instance_of(kind, "numpy", "generic"):
            return self.digest(value.item(), allowance)
        return None

    def _unordered(self, value: Any, allowance: int) -> list[str]:
        """A set's order, and that of a dict which was made from one, depend on the hash seed."""
        if allowance == 0:
            return []
        keys = sampled(sorted(value, key=sort_key_of), len(value), allowance)
        if isinstance(value, set | frozenset):
            return self._items_of(keys, allowance)
        items = [own for key in keys if not is_credential(key) for own in (key, value[key])]
        return self._items_of(items, allowance)

    def _items_of(self, items: list[Any], allowance: int) -> list[str]:
        share = max(0, allowance - 1) // max(1, sum(type(item) not in SCALARS for item in items))
        return [self.digest(item, share) for item in items]

    def _elements(self, array: Any, allowance: int) -> list[str]:
        is_torch = is_instance_of(type(array), "torch", "Tensor")
        if is_torch and array.is_meta:
            return []
        size = array.numel() if is_torch else array.size
        count = min(size, max(allowance, FEW_ITEMS), MOST_TENSOR_ELEMENTS)
        positions = [index * size // count for index in range(count)]
        if is_torch:
            torch = sys.modules["torch"]
            elements = array.detach().take(torch.tensor(positions, dtype=torch.long, device=array.device))
        else:
            elements = array.flat[positions]
        return self._items_of(elements.tolist(), allowance)

    def _variables(
        self,
        owner: Any,
        values: Mapping[Any, Any],
        allowance: int = ALLOWANCE,
        global_names: Iterable[str] = (),
    ) -> list[tuple[str, str]]:
        variables = []
        for name, value in sorted(
            ((str(name), own) for name, own in values.items()), key=lambda item: item[0]
        ):
            if is_credential(name):
                continue
            anchor = value
            if type(value) in SCALARS:
                anchor = owner.__globals__ if name.partition(".")[0] in global_names else owner
            share = allowance if self._items < MOST_ITEMS else min(allowance, FEW_ITEMS)
            variables.append(Variable(name, anchor, self.digest(value, share)))
        return sorted(self._state.digests(owner, allowance, variables).items())
