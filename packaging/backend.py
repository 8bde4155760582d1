"""pip's way into the build: maturin, told where the torch is that pip has installed for it."""

import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import maturin
from maturin import build_sdist, prepare_metadata_for_build_wheel  # noqa: F401


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    if shutil.which("cargo") is None:
        raise SystemExit("building zrl needs Rust 1.95 or later, and cargo is not on the PATH")
    lines = Path("requirements/build.txt").read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def build_wheel(*arguments: Any, **options: Any) -> str:
    torch = find_spec("torch")
    if torch is None or torch.origin is None:
        raise SystemExit("zrl is built against torch: install requirements/build.txt first")
    # Unlike LIBTORCH, this has its version checked before anything is compiled.
    os.environ["LIBTORCH_USE_PYTORCH"] = "1"
    # It asks the first Python on the PATH, which must be this one even if its environment is not active.
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return maturin.build_wheel(*arguments, **options)
