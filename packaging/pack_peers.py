"""Installs the peers for each Python, and lists their files in the order to compress them in.

One full installation takes 360 MB. Several fit in the bundle because unused files are removed, libraries are
stripped, equal files become hard links, and a library's builds for different Pythons are compressed together.
"""

import argparse
import hashlib
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

PYTHONS = ("3.11", "3.12", "3.13", "3.14")
# `datasets` needs these two, whose compiled modules take 5 MiB of the bundle for each Python.
LARGE = ["pandas*", "pyarrow*"]
# pip takes a wheel only if its exact tag is named. torch's own wheel needs glibc 2.28.
PLATFORMS = ("manylinux_2_28", "manylinux_2_27", "manylinux_2_24", "manylinux_2_17", "manylinux2014")
UNUSED = [
    "bin",
    "pandas/tests",
    "pyarrow/tests",
    "pyarrow/include",
    "pyarrow/src",
    # transformers generates its modeling files from these.
    "transformers/models/*/modular_*.py",
    # pyarrow treats its clients for Flight and for cloud storage as optional.
    *(f"pyarrow/*{client}*.so*" for client in ("flight", "s3", "gcs", "azure", "encryption", "cpp_tests")),
    # The wheel has this library under three names, and the loader asks for `libarrow_python.so.N`.
    "pyarrow/libarrow_python.so",
    "pyarrow/libarrow_python.so.*.*",
    *(f"**/*.{source}" for source in ("pyi", "pyx", "pxd", "pxi")),
]


def install(requirements: Path, python: str, site: Path, left_out: list[str]) -> None:
    platforms = [f"--platform={name}_{platform.machine()}" for name in PLATFORMS]
    options = ["--quiet", "--no-compile", "--no-deps", "--disable-pip-version-check", "--only-binary=:all:"]
    target = [f"--target={site}", f"--python-version={python}", *platforms]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, *target, "-r", requirements], check=True
    )
    for pattern in left_out:
        for path in list(site.glob(pattern)):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def is_library(file: Path) -> bool:
    return ".so" in file.suffixes


def identity(file: Path) -> str:
    """Returns a key that is equal for two files if either can take the other's place."""
    # Each of pyarrow's wheels has its own build of Arrow's C++ libraries, but only one of them calls Python.
    if file.name.startswith(("libarrow", "libparquet")) and "python" not in file.name:
        return file.name
    return hashlib.sha256(file.read_bytes()).hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requirements", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("pythons", nargs="+", choices=PYTHONS, help="those that get pandas and pyarrow too")
    options = parser.parse_args()

    originals: dict[str, Path] = {}
    files: list[tuple[bool, Path, Path]] = []
    for python in PYTHONS:
        # dill fails to pickle pyarrow's tables unless the package is in a folder of this name.
        site = options.folder / python / "site-packages"
        install(options.requirements, python, site, UNUSED if python in options.pythons else UNUSED + LARGE)
        for file in sorted(filter(Path.is_file, site.rglob("*"))):
            original = originals.setdefault(identity(file), file)
            if original != file:
                file.unlink()
                os.link(original, file)
            elif is_library(file):
                subprocess.run(["strip", "--strip-unneeded", file], check=True)
            files.append((is_library(file), file.relative_to(site), file))

    # The sort puts the builds of a library side by side, where xz finds what they have in common.
    for *_, file in sorted(files):
        print(file)


if __name__ == "__main__":
    main()
