"""Looks into the values that a function refers to, and picks the parts that count for its fingerprint."""

import argparse
import dataclasses
import enum
import hashlib
import itertools
import math
import re
import sys
import types
from collections.abc import Mapping
from typing import Any

from ..._data import WRITTEN_AS_TEXT
from .code import describe_code, is_library_file, is_library_module

# An object with this attribute is known by that attribute's value alone.
OWN_FINGERPRINT = "zrl_fingerprint"
# A container this small is read whole, so a setting beside a large table always counts.
FEW_ITEMS = 64
MOST_TEXT = 1 << 20
# Replacing a credential changes no result.
CREDENTIAL = re.compile(r"(?i)(api_?key|password|secret_?key|(access|api|auth|hf)_?token)$")

SCALARS = (type(None), bool, int, float, complex, str, bytes)
RECORDS = (argparse.Namespace, types.SimpleNamespace)
TORCH_MODULE_CONTENTS = ("_modules", "_parameters", "_buffers")


def hashed(description: Any) -> str:
    return hashlib.blake2b(ascii(description).encode(), digest_size=16).hexdigest()


def describe_scalar(value: Any) -> str:
    if isinstance(value, str | bytes | bytearray):
        if len(value) <= FEW_ITEMS:
            return ascii(value)
        return hashed((len(value), value[:: len(value) // MOST_TEXT + 1]))
    # Python refuses to write a very large integer in decimal.
    return hex(value) if isinstance(value, int) and not isinstance(value, bool) else ascii(value)


def sort_key_of(key: Any) -> str:
    """Describes a dict's key or a set's member well enough to order it, without following any code."""
    if type(key) is str:
        return key
    if isinstance(key, SCALARS):
        return f"\0{describe_scalar(key)}"
    if isinstance(key, WRITTEN_AS_TEXT):
        return f"\0{key}"
    if isinstance(key, tuple):
        return repr([sort_key_of(item) for item in key[:FEW_ITEMS]])
    if isinstance(key, frozenset):
        return repr(sorted(map(sort_key_of, key)))
    if isinstance(key, types.FunctionType):
        return key.__qualname__ + describe_code(key.__code__)
    if isinstance(key, type | types.BuiltinFunctionType):
        return key.__qualname__
    settings = sorted((name, repr(own)) for name, own in attributes_of(key).items() if type(own) in SCALARS)
    return f"{type(key).__qualname__}{settings}"


def sampled(items: Any, length: int, allowance: int) -> list[Any]:
    """Returns all items, or evenly spaced ones. Most of the allowance is left for what is inside them."""
    if allowance == 0:
        return []
    step = 1 if length <= FEW_ITEMS else math.ceil(4 * length / allowance)
    return list(items[::step] if isinstance(items, list | tuple) else itertools.islice(items, 0, None, step))


def attributes_of(value: Any) -> dict[str, Any]:
    """Returns an object's stored attributes, and runs none of its properties."""
    attributes = {}
    if type(value).__dictoffset__:
        attributes.update(object.__getattribute__(value, "__dict__"))
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(slot, types.MemberDescriptorType) and hasattr(value, name):
                attributes[name] = slot.__get__(value)
    wrapped = {"__wrapped__": attributes["__wrapped__"]} if "__wrapped__" in attributes else {}
    return {**without_dunders(attributes), **wrapped}


def settings_of(attributes: dict[str, Any]) -> dict[str, Any]:
    """Returns those attributes of a library's callable object that its user has chosen."""
    kept = (*TORCH_MODULE_CONTENTS, "__wrapped__")
    return {
        name: own
        for name, own in attributes.items()
        if name in kept or not (name.startswith("_") or name == "training")
    }


def attributes_read(values: dict[str, Any], uses: Mapping[str, set[str | None]]) -> dict[str, Any]:
    """Replaces `args` by `args.beta` if only that is read, since `args.ranks` may change on a resume."""
    narrowed = {}
    for name, value in values.items():
        kind = type(value)
        is_module = issubclass(kind, types.ModuleType) and not is_library_module(value.__name__)
        is_record = is_module or issubclass(kind, RECORDS) or dataclasses.is_dataclass(kind)
        stored = attributes_of(value) if is_record else {}
        if name in uses and uses[name] <= stored.keys() and OWN_FINGERPRINT not in stored:
            narrowed.update(
                {f"{name}.{attribute}": stored[attribute] for attribute in uses[name] if attribute}
            )
        else:
            narrowed[name] = value
    return narrowed


def is_written_by_user(kind: type, name: str, member: Any) -> bool:
    """Python and `dataclass` add members to a class, which differ between versions."""
    if not is_dunder(name):
        return name != "_abc_impl" and not (issubclass(kind, enum.Enum) and name.startswith("_"))
    if not isinstance(member, types.FunctionType) or name.startswith("__annotate"):
        return False
    filename = member.__code__.co_filename
    is_generated = filename == "<string>" and dataclasses.is_dataclass(kind)
    return not is_generated and not is_library_file(filename)


def is_instance_of(kind: type, module: str, name: str) -> bool:
    """Asks without importing the library, which takes seconds."""
    return module in sys.modules and issubclass(kind, getattr(sys.modules[module], name, ()))


def library_name(definition: Any) -> str:
    # Libraries move definitions between their private modules.
    return f"{str(definition.__module__).partition('.')[0].lstrip('_')}.{definition.__qualname__}"


def is_credential(name: Any) -> bool:
    return type(name) is str and len(name) <= FEW_ITEMS and CREDENTIAL.search(name) is not None


def is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def without_dunders(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if not is_dunder(name)}


def words_of(docstring: Any) -> list[str] | None:
    """A docstring counts since a tool's is shown to the model. Python 3.13 strips its indentation."""
    return docstring.split() if isinstance(docstring, str) else None
