"""Describes a function to a model, as a JSON schema from its type hints and its docstring."""

import functools
import inspect
import json
import re
import types
import typing
from collections.abc import Callable
from typing import Any, Literal

from .._functions import bound_keywords, name_of

JSON_TYPES = {int: "integer", float: "number", str: "string", bool: "boolean", type(None): "null"}
HEADING = re.compile(r"^\s*(Args|Returns|Raises):", re.MULTILINE)
CHOICES = re.compile(r"\(choices:\s*(\[.*\])\)\s*$", re.IGNORECASE)


def tool_schema(function: Callable[..., Any]) -> dict[str, Any]:
    """Returns the JSON schema that a model is shown for a tool, as for the `tools` column of SFT data.

    It is the one that transformers makes from type hints and a docstring in Google's style. Unlike
    transformers, this also accepts a function that lacks those, a callable object, and a `functools.partial`,
    whose bound arguments the model is not shown.
    """
    description, *rest = HEADING.split(docstring_of(function))
    sections = dict(zip(rest[::2], rest[1::2], strict=True))
    signature = signature_of(function)
    bound = bound_keywords(function)
    hints = hints_of(function)
    descriptions = argument_descriptions(sections.get("Args", ""))

    properties = {}
    required = []
    for name, parameter in signature.parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) or name in bound:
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
        "name": tool_name(function),
        "description": description.strip(),
        "parameters": parameters,
    }
    if "return" in hints:
        schema["return"] = type_schema(hints["return"])
        if "Returns" in sections:
            schema["return"]["description"] = sections["Returns"].strip()
    return {"type": "function", "function": schema}


def tool_name(function: Any) -> str:
    """A partial may have been given a `__name__`, so that one function can be several tools."""
    return getattr(function, "__name__", None) or name_of(function)


def docstring_of(function: Any) -> str:
    while isinstance(function, functools.partial) and "__doc__" not in vars(function):
        function = function.func
    if inspect.isroutine(function) or inspect.isclass(function):
        return inspect.getdoc(function) or ""
    return inspect.getdoc(function) or inspect.cleandoc(own_call_docstring(function))


def own_call_docstring(instance: Any) -> str:
    """`inspect.getdoc` would inherit "Call self as a function." from `type`."""
    method = type(instance).__call__
    return (method.__doc__ or "") if inspect.isfunction(method) else ""


def signature_of(function: Any) -> inspect.Signature:
    # `functools.update_wrapper` makes a partial claim the arguments that it has bound, so a bare one is made.
    if isinstance(function, functools.partial):
        function = functools.partial(function.func, *function.args, **function.keywords)
    return inspect.signature(function)


def hints_of(function: Any) -> dict[str, Any]:
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    if not inspect.isroutine(function):
        function = type(function).__call__
    return typing.get_type_hints(function)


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
