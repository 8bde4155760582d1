"""Describes a function's code apart from its layout, and finds the names that it reads.

The description is the syntax tree of the source, which is the same under every version of Python. The file
may have been edited since it was imported, so its source only counts if it compiles to the code that is
running. Otherwise, and where there is no source, the description is the bytecode.
"""

import __future__

import ast
import copy
import dis
import functools
import importlib.machinery
import linecache
import os
import site
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

from ..._errors import PACKAGE

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

# These instructions depend on the code around a function, or on its size, and not on what it does.
INCIDENTAL_INSTRUCTIONS = {"EXTENDED_ARG", "NOP", "PUSH_NULL", "RESUME"}
VARIABLE_READS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}
ATTRIBUTE_READS = {"LOAD_ATTR", "LOAD_METHOD"}
INCIDENTAL_FIELDS = {"ctx", "kind", "type_comment", "type_ignores"}


@functools.lru_cache(maxsize=4096)
def is_library_file(filename: str) -> bool:
    if filename.startswith("<"):
        return filename.startswith("<frozen")
    path = Path(os.path.realpath(filename))
    folders = [str(PACKAGE), sysconfig.get_path("stdlib"), site.getusersitepackages()]
    is_installed = bool({"site-packages", "dist-packages"} & set(path.parts))
    return is_installed or any(path.is_relative_to(os.path.realpath(folder)) for folder in folders)


def is_library_module(name: str) -> bool:
    filename = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    if filename:
        return is_library_file(filename)
    package = name.partition(".")[0]
    # An extension's submodule has no file, and is a library if its package is.
    return package in sys.builtin_module_names or (package != name and is_library_module(package))


def describe_code(code: CodeType) -> str:
    """Leaves out the function's name, docstring, decorators and defaults, whose values count instead."""
    running = instructions_of(code)
    for node in definitions_in(source_of(code.co_filename)).get((code.co_firstlineno, code.co_name), []):
        bare = without_header(node)
        if compiled_instructions(bare, code) == running:
            body = bare.body
            if not isinstance(bare, ast.Lambda) and ast.get_docstring(bare) is not None:
                body = bare.body[1:]
            return describe_tree([type(bare).__name__, bare.args, body])
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return repr((arguments, running))


def source_of(filename: str) -> str:
    # A notebook's cells are only in this cache, and `checkcache` leaves those in place.
    linecache.checkcache(filename)
    return "".join(linecache.getlines(filename))


@functools.lru_cache(maxsize=16)
def definitions_in(source: str) -> dict[tuple[int, str], list[Definition]]:
    """Returns a file's functions by the first line and the name that their code objects have."""
    found: dict[tuple[int, str], list[Definition]] = {}
    for node in ast.walk(parsed(source)):
        if isinstance(node, ast.Lambda):
            found.setdefault((node.lineno, "<lambda>"), []).append(node)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            found.setdefault((line, node.name), []).append(node)
    return found


def parsed(source: str | bytes) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def without_header(node: Definition) -> Definition:
    bare = copy.copy(node)
    bare.args = copy.copy(node.args)
    bare.args.defaults = []
    bare.args.kw_defaults = [None] * len(node.args.kwonlyargs)
    if not isinstance(bare, ast.Lambda):
        bare.decorator_list = []
    return bare


def compiled_instructions(node: Definition, like: CodeType) -> list[Any] | None:
    """Compiles one function, inside another that provides the variables which `like` captures."""
    module: Any = ast.parse(f"def outer({', '.join(like.co_freevars)}): pass")
    statement = ast.copy_location(ast.Expr(node), node) if isinstance(node, ast.Lambda) else node
    module.body[0].body = [statement]
    if not isinstance(node, ast.Lambda) and node.name not in like.co_freevars:
        # Without this, a function that calls itself would capture its own name.
        module.body[0].body.insert(0, ast.parse(f"global {node.name}").body[0])
    flags = like.co_flags & __future__.annotations.compiler_flag
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compiled = compile(module, "<zrl>", "exec", flags=flags, dont_inherit=True)
    except (SyntaxError, ValueError):
        return None
    return next((instructions_of(own) for own in nested(compiled, 2) if own.co_name == like.co_name), None)


def nested(code: CodeType, least_depth: int = 0) -> Iterator[CodeType]:
    """Yields `code` and the code of every function, class and comprehension in it, outer ones first."""
    if least_depth <= 0:
        yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant, least_depth - 1)


def instructions_of(code: CodeType) -> list[Any]:
    kept: list[dis.Instruction] = []
    positions = {}
    for instruction in dis.get_instructions(code):
        positions[instruction.offset] = len(kept)
        if instruction.opname not in INCIDENTAL_INSTRUCTIONS:
            kept.append(instruction)
    described = []
    for instruction in kept:
        name = "LOAD_ATTR" if instruction.opname in ATTRIBUTE_READS else instruction.opname
        is_jump = instruction.opcode in dis.hasjrel or instruction.opcode in dis.hasjabs
        is_constant = instruction.opcode in dis.hasconst and instruction.arg is not None
        argument = code.co_consts[instruction.arg or 0] if is_constant else instruction.argval
        described.append((name, positions.get(argument) if is_jump else describe_constant(argument)))
    return described


def describe_constant(value: Any) -> Any:
    if isinstance(value, CodeType):
        return instructions_of(value)
    if isinstance(value, frozenset):
        # A set's order depends on the hash seed.
        return sorted(map(repr, value))
    if isinstance(value, str):
        # A nested function's name begins with those of the functions around it.
        return repr(value.rpartition(".<locals>.")[2])
    return getattr(value, "__name__", None) or repr(value)


def describe_tree(node: Any) -> str:
    """Unlike `ast.dump`, this leaves out empty fields, which each version of Python adds to."""
    if isinstance(node, list):
        return f"[{','.join(map(describe_tree, node))}]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = [
        f"{name}={describe_tree(value)}"
        for name, value in sorted(ast.iter_fields(node), key=lambda field: field[0])
        if name not in INCIDENTAL_FIELDS and value is not None and value != []
    ]
    return f"{type(node).__name__}({','.join(fields)})"


def variables_read(code: CodeType) -> dict[str, set[str | None]]:
    """Returns the attributes that are read of each global or captured variable. None is any other use."""
    uses: dict[str, set[str | None]] = {}
    for own in nested(code):
        steps = [step for step in dis.get_instructions(own) if step.opname not in INCIDENTAL_INSTRUCTIONS]
        for step, following in zip(steps, steps[1:], strict=False):
            is_captured = "DEREF" in step.opname
            if step.opname in VARIABLE_READS and (not is_captured or step.argval in code.co_freevars):
                attribute = following.argval if following.opname in ATTRIBUTE_READS else None
                uses.setdefault(step.argval, set()).add(attribute)
    return uses


def describe_local_imports(code: CodeType) -> list[str]:
    """Describes the user's files that a function imports in its body. They may not have been imported yet."""
    steps = (step for own in nested(code) for step in dis.get_instructions(own))
    described = []
    for name in sorted({step.argval for step in steps if step.opname == "IMPORT_NAME"}):
        spec = None
        for part in name.split("."):
            folders = None if spec is None else list(spec.submodule_search_locations or [])
            if (spec := importlib.machinery.PathFinder.find_spec(part, folders)) is None:
                break
        if spec and spec.origin and spec.origin.endswith(".py") and not is_library_file(spec.origin):
            described.append(describe_tree(parsed(Path(spec.origin).read_bytes())))
    return described
