"""Today's package must keep the interface in tests/fixtures/python-v1, and resume the runs in runs-v2."""

import dataclasses
import inspect
import runpy
import shutil
import sys
from pathlib import Path

import pytest
from support import (
    REPOSITORY,
    column,
    command,
    distance,
    lines,
    pairs,
    recipe,
    saved_steps,
    untimed,
    write_lines,
    write_recipe,
)

import zrl

RELEASED = REPOSITORY / "tests/fixtures/python-v1"


def facts_of(name, member):
    yield name
    if inspect.isfunction(member):
        parameters = list(inspect.signature(member).parameters.values())
        for position, own in enumerate(parameters):
            place = f"at {position}" if own.kind is own.POSITIONAL_OR_KEYWORD else own.kind.description
            yield f"{name}: {own.name} {place}" + ("" if own.default is own.empty else f" = {own.default!r}")
        named = [own for own in parameters if own.kind is not own.VAR_KEYWORD]
        yield f"{name}: requires {[own.name for own in named if own.default is own.empty]}"
    elif dataclasses.is_dataclass(member):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(member))
    else:
        yield from (f"{name}: is a {base.__name__}" for base in member.__mro__[1:-1])
        for own, method in vars(member).items():
            if inspect.isfunction(method) and (own == "__init__" or not own.startswith("_")):
                yield from facts_of(f"{name}.{own}", method)


def interface():
    return [fact for name in zrl.__all__ for fact in facts_of(name, getattr(zrl, name))]


def test_every_released_name_and_argument_remains():
    released = (RELEASED / "api.txt").read_text().splitlines()
    assert released and not set(released) - set(interface())


def test_a_released_file_of_tracker_ids_continues_its_run():
    write_lines("pairs.jsonl", pairs())
    write_recipe("recipe.toml", recipe(data={"train": "pairs.jsonl"}))
    command("dpo", "recipe.toml", "--set=train.max_time=1ms", status=75)
    shutil.copy(RELEASED / "trackers.json", "run")
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    command("dpo", "recipe.toml", "--set=output.report_to=wandb", **offline)
    assert [file.name for file in Path("wandb").glob("offline-run-*/*.wandb")] == [
        "run-5f0c2a9e71d4b836.wandb"
    ]


@pytest.fixture
def stopped_runs(folder):
    shutil.copytree(REPOSITORY / "tests/fixtures/runs-v2", folder, dirs_exist_ok=True)
    shutil.copytree(REPOSITORY / "tests/fixtures/checkpoint-v1/model", "model")


def run_script(monkeypatch, script, *arguments):
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    monkeypatch.syspath_prepend(Path(script).parent.absolute())
    try:
        runpy.run_path(script, run_name="__main__")
    finally:
        sys.modules.pop("rewards", None)


def assert_equals_unbroken(output, unbroken, released_lines):
    """Today's program may log more metrics than the release did."""
    resumed, expected = lines(f"{output}/metrics.jsonl"), untimed(lines(f"{unbroken}/metrics.jsonl"))
    # A run that started again would have written its first lines anew, with other times.
    assert resumed[: len(released_lines)] == released_lines
    for line, wanted in zip(resumed, expected, strict=True):
        assert {name: line.get(name) for name in wanted} == pytest.approx(wanted, abs=1e-4)
    assert distance(f"{output}/model", f"{unbroken}/model") < 1e-4 < distance(f"{output}/model", "model")


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("default-length", "dpo"),
        ("conversations", "sft"),
        ("cispo", "grpo"),
        ("windows-1252", "sft"),
        ("named-function", "grpo"),
        ("function", None),
    ],
)
def test_a_released_run_resumes_to_the_numbers_of_an_unbroken_one(name, method, stopped_runs, monkeypatch):
    released_lines = lines(f"{name}/run/metrics.jsonl")
    if method:
        command(method, f"{name}/recipe.toml")
    else:
        run_script(monkeypatch, f"{name}/train.py")
    assert_equals_unbroken(f"{name}/run", f"{name}/unbroken", released_lines)
    if Path(name, "unbroken/samples.jsonl").exists():
        resumed, expected = (lines(f"{name}/{run}/samples.jsonl") for run in ("run", "unbroken"))
        assert column(resumed, "completion_ids") == column(expected, "completion_ids")


def test_a_released_engines_folder_resumes_to_the_numbers_of_an_unbroken_loop(stopped_runs, monkeypatch):
    released_lines = lines("engine/metrics.jsonl")
    run_script(monkeypatch, "engine/loop.py", "engine", "4")
    assert_equals_unbroken("engine", "engine/unbroken", released_lines)
    assert saved_steps("engine/run") == [2, 4]


def test_a_released_engines_folder_resumes_to_the_same_draws(stopped_runs, monkeypatch):
    shutil.copytree(REPOSITORY / "tests/fixtures/engine-draws-v1", "engine-draws")
    saved = Path("engine-draws/run/draws.json").stat().st_mtime_ns
    run_script(monkeypatch, "engine-draws/loop.py")
    assert Path("drawn.json").read_text() == Path("engine-draws/unbroken.json").read_text()
    assert Path("engine-draws/run/draws.json").stat().st_mtime_ns == saved
