"""Runs each test in a folder of its own, with the program that `make build` has made."""

import os
import tempfile
from pathlib import Path

import pytest
from support import FIXTURES, PROGRAM

# The libraries read these when they are imported.
SCRATCH = tempfile.TemporaryDirectory()
os.environ.update(
    HOME=SCRATCH.name,
    HF_HOME=f"{SCRATCH.name}/huggingface",
    XDG_CACHE_HOME=f"{SCRATCH.name}/cache",
    HF_HUB_OFFLINE="1",
    CUDA_VISIBLE_DEVICES="",
    OMP_NUM_THREADS="1",
    ZRL_BINARY=str(PROGRAM),
    PYTHONPATH=str(Path(__file__).parents[2] / "python"),
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "fixtures").symlink_to(FIXTURES)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def shopper(tmp_path_factory):
    from shop import train_shopper

    return train_shopper(tmp_path_factory.mktemp("shopper"))
