"""The package's functions: their data, their results, their errors, and the processes that they start."""

import datetime
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
from support import (
    MODEL,
    PATIENCE,
    column,
    command,
    distance,
    lines,
    pairs,
    processes_in,
    prompts,
    recipe,
    saved_steps,
    untimed,
    user,
    wait_until,
    write,
    write_lines,
    write_recipe,
)

import zrl
from zrl._channel import VERSION
from zrl._host.calls import Host
from zrl._program.job import Job


def test_every_form_of_data_and_of_recipe_trains_alike():
    import numpy
    import pandas
    import polars
    from datasets import Dataset

    rows = [
        {**row, "day": datetime.date(2026, 1, 2), "weight": None if n % 2 else 0.5}
        for n, row in enumerate(pairs())
    ]
    write_lines("pairs.jsonl", pairs())
    write_recipe("recipe.toml", recipe(data={"train": "pairs.jsonl"}))
    command("dpo", "recipe.toml", "--set=output.dir=by-command")
    expected = untimed(lines("by-command/metrics.jsonl"))

    frame = pandas.DataFrame(rows, index=range(100, 100 + len(rows)))
    frame["chosen"] = frame["chosen"].map(numpy.array)
    reversed_twice = Dataset.from_list(rows[::-1]).select(reversed(range(len(rows))))
    for data in (None, Path("pairs.jsonl"), rows, iter(rows), reversed_twice, frame, polars.DataFrame(rows)):
        seen = []
        run = zrl.train("dpo", Path("recipe.toml"), data=data, on_metrics=seen.append, overwrite=True)
        assert untimed(run.metrics) == expected, type(data)
        assert seen == run.metrics == lines("run/metrics.jsonl")
    assert (
        run.finished
        and run.model == Path("run/model").absolute()
        and distance(run.model, "by-command/model") == 0
    )

    # A finished run is returned as it is.
    assert zrl.train("dpo", "recipe.toml", data=rows) == run


def test_a_run_names_its_best_checkpoint():
    overrides = {"train.keep_best": "eval_loss", "train.eval_every": 1, "optimizer.lr": 0.05}
    run = zrl.train("sft", recipe(), data=pairs()[:12], eval_data=pairs()[12:15], overrides=overrides)
    best = min((line for line in run.metrics if "eval_loss" in line), key=lambda line: line["eval_loss"])
    assert run.best_checkpoint == run.folder / "checkpoints" / f"step-{best['step']}"
    assert run.best_checkpoint.is_dir()


def test_held_out_rows_reach_on_metrics_and_a_bar_shows_the_steps(capsys):
    seen = []
    settings = recipe(output={"dir": None})
    run = zrl.train("sft", settings, data=pairs()[:12], eval_data=pairs()[12:15], on_metrics=seen.append)
    assert run.folder == Path("runs/python-sft").absolute() and run.best_checkpoint is None
    assert seen == run.metrics and column(seen, "eval_examples") == [3]
    shown = capsys.readouterr()
    assert "training: 100%" in shown.err and "12 rows to train on" in shown.err and shown.out == ""


def test_the_other_commands_return_what_they_write():
    write_lines("pairs.jsonl", pairs()[:5])
    write_recipe("recipe.toml", recipe(data={"train": "pairs.jsonl"}))
    command("logprobs", "recipe.toml", "--output=scores.jsonl")
    assert zrl.logprobs(recipe(), data=pairs()[:5]) == lines("scores.jsonl") != []

    planned = json.loads(
        command("plan", "recipe.toml", "--json", "--for=sft", "--gpu=h100-80gb", "--ranks=8").stdout
    )
    assert zrl.plan("recipe.toml", method="sft", gpu="h100-80gb", ranks=8) == planned

    texts = ["--help", 'a "quoted"\nline \u2028 é']
    write_lines("prompts.jsonl", [{"prompt": text} for text in texts])
    flags = ["--samples=3", "--max-tokens=6", "--stop=a", "--stop=b"]
    command("generate", MODEL, "--input=prompts.jsonl", "--output=samples.jsonl", *flags)
    samples = zrl.generate(MODEL, texts, samples=3, max_tokens=6, stop=["a", "b"])
    assert samples == lines("samples.jsonl") and column(samples, "prompt") == [texts[0]] * 3 + [texts[1]] * 3
    assert zrl.generate(MODEL, texts[0], max_tokens=6, stop=["a", "b"]) == samples[:1]

    assert column(zrl.generate(MODEL, user("Hi"), max_tokens=1), "prompt") == [user("Hi")]

    def first_token(completion_ids, sample):
        return [None if number == 2 else ids[0] for ids, number in zip(completion_ids, sample, strict=True)]

    graded = zrl.score(data=samples, rewards=first_token)
    assert column(graded, "reward") == [
        None if row["sample"] == 2 else row["completion_ids"][0] for row in samples
    ]
    best = [max(graded[first : first + 2], key=lambda row: row["reward"])["completion"] for first in (0, 3)]
    assert column(zrl.score(data=samples, rewards=first_token, pairs=True), "chosen") == best


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: zrl.train("ppo", recipe()), "must be one of sft, dpo"),
        (lambda: zrl.train("dpo", "missing.toml"), "missing.toml"),
        (
            lambda: zrl.train("dpo", recipe(optimizer={"learning_rate": 1}), data=pairs()),
            "nearest is `optimizer.lr`",
        ),
        (lambda: zrl.train("dpo", recipe(optimizer={"lr": {1}}), data=pairs()), "optimizer.lr is {1}"),
        (lambda: zrl.train("dpo", recipe(), data=prompts(), ranks=2), "chosen"),
        (lambda: zrl.train("dpo", recipe(), data={"train": pairs()}), "one of its splits"),
        (lambda: zrl.train("dpo", recipe(), data=["text"]), "row 0 of the data"),
        (lambda: zrl.train("grpo", recipe(), data=[{"raw": b"abc"}]), "column `raw` of row 0.*type bytes"),
        (lambda: zrl.score(data=[{}, {"judge": {"by": [object()]}}]), "column `judge` of row 1.*type object"),
        (lambda: zrl.generate(MODEL, [{"prompt": "Hi", "tags": {"a", "b"}}]), "column `tags`.*type set"),
        (lambda: zrl.train("dpo", recipe(), data=pairs(), ranks=0), "--ranks"),
        (lambda: zrl.train("dpo", recipe(), data=pairs(), rewards=len), "are for grpo"),
        (lambda: zrl.train("reward", recipe(), data=pairs(), loss=len), "not with reward"),
        (lambda: zrl.generate(MODEL, "Hi", length=3), "--length"),
    ],
)
def test_bad_input_raises_an_input_error(call, message, capsys):
    with pytest.raises(zrl.InputError, match=message):
        call()
    assert "error: " not in capsys.readouterr().err


def test_a_missing_program_and_another_protocol_are_named(monkeypatch):
    monkeypatch.setenv("ZRL_BINARY", "/no/such/zrl")
    with pytest.raises(zrl.InputError, match="cannot start /no/such/zrl"):
        zrl.plan(recipe())

    host = Host()
    rank, other_end = socket.socketpair()
    host.attach(other_end)
    with rank, rank.makefile("rw") as channel:
        print(
            json.dumps({"version": VERSION + 1, "id": 1, "call": "load", "arguments": {}}),
            file=channel,
            flush=True,
        )
        assert "Install both from one release" in json.loads(channel.readline())["error"]
    host.close()


def test_an_exception_in_on_metrics_saves_the_run_and_a_time_limit_returns_it_unfinished():
    def watch(line):
        assert line["step"] != 2, "too far"

    settings = recipe(train={"max_steps": 5})
    with pytest.raises(zrl.Error, match="(?s)on_metrics failed.*too far"):
        zrl.train("dpo", settings, ranks=2, data=pairs(), on_metrics=watch)
    assert saved_steps() == [2]
    run = zrl.train("dpo", settings, data=pairs(), overrides={"train.max_time": "1ms"})
    assert not run.finished and column(run.metrics, "step") == [1, 2, 3]


def test_a_run_on_another_thread_leaves_no_thread_or_handler_behind():
    before = set(threading.enumerate())
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    runs = []

    def train():
        runs.append(
            zrl.train(
                "grpo",
                recipe(),
                data=prompts(),
                rewards=lambda completions: map(len, completions),
                overwrite=True,
            )
        )

    thread = threading.Thread(target=train)
    thread.start()
    thread.join()
    train()
    assert untimed(runs[0].metrics) == untimed(runs[1].metrics)
    assert handlers == [signal.getsignal(number) for number in signal.valid_signals()]
    wait_until(lambda: not [own for own in set(threading.enumerate()) - before if own.name.startswith("zrl")])


SCRIPT = """
    import sys, time
    import zrl

    def reward(completions, trainer_state):
        if trainer_state.global_step == 2 and len(sys.argv) > 1:
            open("waiting", "w")
            time.sleep(float(sys.argv[1]))
        return [len(turns[0]["content"]) for turns in completions]

    zrl.train("grpo", "recipe.toml", ranks=2, rewards=reward)
    print("went on")
"""


def start_script(*arguments):
    write("script.py", SCRIPT)
    write_lines("prompts.jsonl", prompts())
    write_recipe("recipe.toml", recipe(data={"train": "prompts.jsonl"}, train={"max_steps": 5}))
    Path("temporary").mkdir(exist_ok=True)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = {**os.environ, "TMPDIR": str(Path("temporary").absolute())}
    return subprocess.Popen(
        [sys.executable, "script.py", *arguments], env=environment, start_new_session=True, **pipes
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_run_and_then_has_its_usual_effect(number, folder):
    script = start_script("2")
    wait_until(Path("waiting").exists)
    # A terminal sends Ctrl-C to the whole process group.
    os.killpg(script.pid, number)
    output, messages = script.communicate(timeout=PATIENCE)
    assert (script.returncode, output) == (-number, ""), messages
    assert "stopped after step 3 of 5" in messages and ("KeyboardInterrupt" in messages) == (
        number == signal.SIGINT
    )
    assert saved_steps() == [3] and not processes_in(folder) and not list(Path("temporary").iterdir())

    assert start_script().communicate(timeout=PATIENCE)[0] == "went on\n"
    assert column(lines("run/metrics.jsonl"), "step") == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("signals", [[signal.SIGKILL], [signal.SIGINT, signal.SIGINT]])
def test_no_process_outlives_python_and_the_next_job_removes_its_data(signals, folder, monkeypatch):
    script = start_script(str(2 * PATIENCE))
    wait_until(Path("waiting").exists)
    assert len(processes_in(folder)) == 4
    monkeypatch.setattr(tempfile, "tempdir", str(folder / "temporary"))
    Job().close()
    assert len(list(Path("temporary").glob("zrl-temporary-*"))) == 1
    for number in signals:
        script.send_signal(number)
        time.sleep(0.5)
    assert script.wait(PATIENCE) == -signals[-1]
    wait_until(lambda: not processes_in(folder))
    Job().close()
    assert not list(Path("temporary").glob("zrl-temporary-*"))


def test_a_temporary_folder_is_only_removed_if_it_is_surely_this_users_and_abandoned(folder, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    here = socket.gethostname()
    for name, host in {
        "zrl-temporary-dead": here,
        "zrl-temporary-remote": "another-host",
        "kept": here,
    }.items():
        Path(name).mkdir()
        Path(name, ".lock").write_text(host)
    Path("zrl-temporary-unlocked").mkdir()
    Path("zrl-temporary-link").symlink_to("kept")
    before = set(os.listdir())

    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        Job().close()
    assert set(os.listdir()) == before
    Job().close()
    assert set(os.listdir()) == before - {"zrl-temporary-dead"} and Path("kept/.lock").exists()
