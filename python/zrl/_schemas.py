"""Describes a function to a model, as a JSON schema from its type hints and its docstring."""

import inspect
import json
import re
import types
import typing
from collections.abc import Callable
from typing import Any, Literal

from ._functions import name_of

JSON_TYPES = {int: "integer", float: "number", str: "string", bool: "boolean", type(None): "null"}
HEADING = re.compile(r"^\s*(Args|Returns|Raises):", re.MULTILINE)
CHOICES = re.compile(r"\(choices:\s*(\[.*\])\)\s*$", re.IGNORECASE)


def tool_schema(function: Callable[..., Any]) -> dict[str, Any]:
    """Returns the JSON schema that a model is shown for a tool, as for the `tools` column of SFT data.

    It is the one that transformers makes from type hints and a docstring in Google's style. Unlike
    transformers, this also accepts a function that lacks those.
    """
    description, *rest = HEADING.split(inspect.getdoc(function) or "")
    sections = dict(zip(rest[::2], rest[1::2], strict=True))
    signature = inspect.signature(function)
    hints = typing.get_type_hints(function) if inspect.isroutine(function) else {}
    descriptions = argument_descriptions(sections.get("Args", ""))

    properties = {}
    required = []
    for name, parameter in signature.parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        properties[name] = type_schema(hints.get(name, parameter.annotation))
        if text := descriptions.get(name):
            if choices := CHOICES.search(text):
                properties[name]["enum"] = json.loads(choices[1])
            properties[name]["description"] = CHOICES.sub("", text).strip()
        if parameter.default is parameter.empty:
            required.append(name)

    parameters = {"type": "object", "properties": properties, **({"required": required} if required else {})}
    schema: dict[str, Any] = {
        "name": name_of(function),
        "description": description.strip(),
        "parameters": parameters,
    }
    if "return" in hints:
        schema["return"] = type_schema(hints["return"])
        if "Returns" in sections:
            schema["return"]["description"] = sections["Returns"].strip()
    return {"type": "function", "function": schema}


def argument_descriptions(section: str) -> dict[str, str]:
    """Reads the `name: text` entries of a docstring in Google's style. A text may have several lines."""
    _, *entries = re.split(r"^\s*(\w+)(?: \([^)\n]*\))?:", section, flags=re.MULTILINE)
    return {name: " ".join(text.split()) for name, text in zip(entries[::2], entries[1::2], strict=True)}


def type_schema(hint: Any) -> dict[str, Any]:
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return union_schema(arguments)
    if origin is Literal:
        kinds = list(dict.fromkeys(JSON_TYPES.get(type(value), "object") for value in arguments))
        return {"type": kinds[0] if len(kinds) == 1 else kinds, "enum": list(arguments)}
    if origin is tuple and ... not in arguments:
        return {"type": "array", "prefixItems": [type_schema(item) for item in arguments]}
    if origin in (list, tuple) or hint in (list, tuple):
        return {"type": "array", **({"items": type_schema(arguments[0])} if arguments else {})}
    if origin is dict and arguments:
        return {"type": "object", "additionalProperties": type_schema(arguments[1])}
    if hint in (Any, inspect.Parameter.empty):
        return {}
    return {"type": JSON_TYPES.get(hint, "object")}


def union_schema(members: tuple[Any, ...]) -> dict[str, Any]:
    schemas = [type_schema(member) for member in members if member is not type(None)]
    if len(schemas) == 1:
        schema = schemas[0]
    elif all(list(own) == ["type"] for own in schemas):
        schema = {"type": sorted(own["type"] for own in schemas)}
    else:
        schema = {"anyOf": schemas}
    return {**schema, "nullable": True} if type(None) in members else schema
