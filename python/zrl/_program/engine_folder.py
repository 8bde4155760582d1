"""Chooses the output folder of a `zrl.Engine`."""

import codecs
import contextlib
import importlib
import os
import re
import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .recipe import Recipe

RUNS = "runs"
# The program makes this file as soon as it opens a folder.
LOCK_FILE = ".zrl-lock"
# This matches each string and comment of a TOML file, and captures the value of a key called `dir`.
STRING_OR_DIR = re.compile(
    r"""(?<![\w-])(?:dir|"dir"|'dir')\s*=\s*(?:"([^"\n]*)"|'([^'\n]*)')|"(?:\\.|[^"\\\n])*"|'[^'\n]*'|#.*"""
)


class EngineFolder:
    """The folder that `output.dir` names, or else a new one, which no other engine can share."""

    def __init__(self, recipe: Recipe, overrides: Mapping[str, Any]) -> None:
        named = overrides.get("output.dir") or dir_in(overrides) or dir_in(sections_of(recipe))
        # A value of another type is left for the program to refuse.
        self.is_new = named is None
        if not isinstance(named, str | os.PathLike):
            stem = Path(recipe).stem if isinstance(recipe, str | os.PathLike) else "python"
            named = Path(RUNS, f"{stem}-engine-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}")
        self.path = Path(os.path.expanduser(named)).absolute()
        self._had_parent = os.path.exists(self.path.parent)

    def remove_if_unused(self) -> None:
        if not self.is_new:
            return
        with contextlib.suppress(OSError):
            if set(os.listdir(self.path)) <= {LOCK_FILE}:
                (self.path / LOCK_FILE).unlink(missing_ok=True)
                self.path.rmdir()
                if not self._had_parent:
                    self.path.parent.rmdir()


def dir_in(sections: Mapping[str, Any]) -> Any:
    output = sections.get("output")
    return output.get("dir") if isinstance(output, Mapping) else None


def sections_of(recipe: Recipe) -> Mapping[str, Any]:
    """Returns enough of a recipe to find `output.dir`. The program reports a recipe that cannot be read."""
    if not isinstance(recipe, str | os.PathLike):
        return recipe if isinstance(recipe, Mapping) else {}
    try:
        content = Path(recipe).read_bytes()
    except (OSError, ValueError):
        return {}
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    # Python 3.10 has no TOML parser, and the later ones lack some of the syntax that the program accepts.
    with contextlib.suppress(ImportError, ValueError, RecursionError):
        return importlib.import_module("tomllib").loads(text)
    values = [match[1] or match[2] for match in STRING_OR_DIR.finditer(text) if match[1] or match[2]]
    return {"output": {"dir": values[-1]}} if values else {}
