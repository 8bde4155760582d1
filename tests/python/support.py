"""Helpers that the tests of the Python package share."""

import csv
import json
import os
import select
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from safetensors.numpy import load_file

REPOSITORY = Path(__file__).parents[2]
FIXTURES = REPOSITORY / "target/fixtures"
PROGRAM = Path(os.environ.get("ZRL_BINARY", REPOSITORY / "target/release/zrl"))
MODEL = str(FIXTURES / "tied")
PATIENCE = 120
TIMED_METRICS = ("seconds", "tokens_per_second", "mfu")


def recipe(**sections):
    """Returns a recipe for the tiny model, with these keys added to its sections."""
    usual = {
        "model": {"path": MODEL, "persist_below": 100},
        "data": {"shuffle": False},
        "train": {"batch_size": 4, "precision": "fp32", "max_steps": 3},
        # With a larger epsilon, rounding in a gradient near zero cannot flip an update's sign.
        "optimizer": {"lr": 3e-3, "epsilon": 1e-4, "schedule": "constant"},
        "generation": {"max_tokens": 8},
        "grpo": {"samples": 4},
        "output": {"dir": "run"},
    }
    return {name: {**usual.get(name, {}), **sections.get(name, {})} for name in {**usual, **sections}}


def write_recipe(path, sections):
    lines = []
    for name, keys in sections.items():
        lines += [f"[{name}]", *(f"{key} = {toml(value)}" for key, value in keys.items())]
    Path(path).write_text("\n".join(lines))


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {toml(item)}" for key, item in value.items()) + "}"
    return f"[{', '.join(map(toml, value))}]" if isinstance(value, list) else json.dumps(value)


def user(text):
    return [{"role": "user", "content": text}]


def assistant(text):
    return [{"role": "assistant", "content": text}]


def pairs():
    with open(FIXTURES / "pairs.csv", newline="") as file:
        return [
            {
                "prompt": user(row["prompt"]),
                "chosen": assistant(row["chosen"]),
                "rejected": assistant(row["rejected"]),
            }
            for row in csv.DictReader(file)
        ]


def prompts():
    return [{"prompt": row["prompt"]} for row in pairs()]


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().split("\n") if line]


def write_lines(path, rows):
    Path(path).write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def write(path, source):
    Path(path).write_text(textwrap.dedent(source))


def column(rows, name):
    return [row[name] for row in rows if name in row]


def assert_same_metrics(run, trainer, names, **tolerances):
    """Compares each step's value of these metrics with that of TRL's trainer."""
    for name in names:
        ours, theirs = column(run.metrics, name), column(trainer.state.log_history, name)
        assert ours == pytest.approx(theirs, **tolerances), f"{name} is {ours}, and in TRL {theirs}"


def untimed(metrics):
    return [{name: value for name, value in line.items() if name not in TIMED_METRICS} for line in metrics]


def weights(source):
    """Returns the weights in a folder, or those of a transformers model."""
    if isinstance(source, str | Path):
        (file,) = Path(source).glob("*.safetensors")
        return load_file(file)
    return {name: value.detach().numpy() for name, value in source.state_dict().items()}


def distance(one, other):
    """Returns the largest difference between the weights of `one` and the same weights of `other`."""
    others = weights(other)
    return max(abs(value - others[name]).max() for name, value in weights(one).items())


def saved_steps(run="run"):
    return sorted(int(path.name.removeprefix("step-")) for path in Path(run).glob("checkpoints/step-*"))


def command(*arguments, status=0, launcher=(), **environment):
    """Runs the program with this interpreter for its worker."""
    ended = subprocess.run(
        [*launcher, PROGRAM, *map(str, arguments)],
        env={**os.environ, "ZRL_PYTHON": sys.executable, **environment},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert ended.returncode == status, ended.stderr
    return ended


@contextmanager
def calling(host):
    """Yields a function that calls as a rank does, and returns the reply. The host answers on this thread."""
    from zrl._channel import VERSION

    rank, other_end = socket.socketpair()
    rank.settimeout(PATIENCE)
    host.attach(other_end)

    def call(name, **arguments):
        rank.sendall(
            json.dumps({"version": VERSION, "id": 1, "call": name, "arguments": arguments}).encode() + b"\n"
        )
        while not select.select([rank], [], [], 0.005)[0]:
            if not host.calls.empty():
                host.answer(host.calls.get())
        return json.loads(replies.readline())

    with rank, rank.makefile("rb") as replies, closing(host):
        yield call


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def processes_in(folder):
    """Returns the other processes that work in `folder`. Those that have ended have no working directory."""
    found = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        try:
            if link.readlink() == folder and int(link.parent.name) != os.getpid():
                found.append(int(link.parent.name))
        except OSError:
            continue
    return found


def trl_arguments(**further):
    """Returns the arguments of a TRL config that equal `recipe()`."""
    from tests.oracle.trl_settings import common_settings

    return {
        **common_settings("trl"),
        "max_steps": 3,
        "learning_rate": 3e-3,
        "adam_epsilon": 1e-4,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "disable_tqdm": True,
        **further,
    }
