"""Reward functions with TRL's signature."""

import asyncio
import functools
import math
import os
import re
import sys
import time
from pathlib import Path

import pytest
from support import (
    PATIENCE,
    assert_same_metrics,
    assistant,
    calling,
    column,
    command,
    distance,
    lines,
    processes_in,
    prompts,
    recipe,
    saved_steps,
    trl_arguments,
    user,
    wait_until,
    write,
    write_lines,
    write_recipe,
)

import zrl
from zrl._host.calls import Host
from zrl._host.rewards import ZRLS_METRICS

ANSWERS = [
    r"<think>Half.</think> It is \boxed{\frac{1}{2}}",
    r"\boxed{0.5}",
    r"<think>no no no no no no no no</think> \boxed{3}",
    "I do not know",
]


@pytest.fixture(scope="module")
def solver(tmp_path_factory):
    """Returns a model that gives one of ANSWERS at random, so that each of TRL's rewards varies."""
    rows = [
        {"prompt": user(f"Task {n}"), "completion": assistant(text)} for n in range(4) for text in ANSWERS
    ]
    output = {"dir": tmp_path_factory.mktemp("solver")}
    settings = recipe(
        train={"batch_size": 16, "max_steps": 200}, optimizer={"lr": 1e-2, "epsilon": 1e-8}, output=output
    )
    return str(zrl.train("sft", settings, data=rows).model)


def test_trls_rewards_give_what_its_trainer_gets_for_the_same_samples(solver):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer, rewards

    def only_halves(solution, **_):
        return [1.0 if "frac" in text else None for text in solution]

    functions = {name: getattr(rewards, name) for name in rewards.__all__ if callable(getattr(rewards, name))}
    functions["get_cosine_scaled_reward"] = rewards.get_cosine_scaled_reward(max_len=48)
    functions["get_repetition_penalty_reward"] = rewards.get_repetition_penalty_reward(ngram_size=2)
    functions["get_soft_overlong_punishment"] = rewards.get_soft_overlong_punishment(48, 40)
    functions = [*functions.values(), only_halves]
    weights = [1 + index / 4 for index in range(len(functions))]
    solutions = [r"\frac{1}{2}", "3", "unknown", r"\frac{2}{4}"]
    data = Dataset.from_list([{"prompt": user(f"Task {n}"), "solution": solutions[n]} for n in range(4)])

    settings = recipe(model={"path": solver}, generation={"max_tokens": 48}, optimizer={"lr": 1e-4})
    weighted = [
        {"function": function, "weight": weight} for function, weight in zip(functions, weights, strict=True)
    ]
    run = zrl.train("grpo", settings, ranks=2, data=data, rewards=weighted)
    samples = lines("run/samples.jsonl")
    upcoming = iter(samples)
    theirs = []

    class Replaying(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            return [next(upcoming)["completion_ids"] for _ in prompt_ids], None, None

        def _calculate_rewards(self, *arguments, **keywords):
            values = super()._calculate_rewards(*arguments, **keywords)
            theirs.extend(values.tolist())
            return values

    sizes = {"per_device_train_batch_size": 16, "num_generations": 4, "max_completion_length": 48}
    config = GRPOConfig(
        **trl_arguments(**sizes, learning_rate=1e-4, shuffle_dataset=False, reward_weights=weights)
    )
    trainer = Replaying(solver, functions, args=config, train_dataset=data)
    trainer.train()

    assert list(samples[0]["rewards"]) == trainer.reward_func_names
    ours = [[math.nan if value is None else value for value in line["rewards"].values()] for line in samples]
    for name, own, other in zip(
        trainer.reward_func_names, zip(*ours, strict=True), zip(*theirs, strict=True), strict=True
    ):
        assert own == pytest.approx(other, abs=1e-6, nan_ok=True), name
        assert len(set(map(str, own))) > 1, name
    means = [f"rewards/{name}/mean" for name in trainer.reward_func_names]
    assert_same_metrics(run, trainer, ["reward", "reward_std", "grad_norm", *means], rel=1e-3, abs=1e-5)
    assert distance(run.model, trainer.model) < 2e-6 < 1e-4 < distance(run.model, solver)


def test_closures_lambdas_and_async_functions_get_the_columns_and_may_print():
    rows = [
        {"prompt": f"Say {n}", "answer": n, "label": n % 2, "tags": {"even": n % 2 == 0}} for n in range(12)
    ]
    calls = []
    has_begun = asyncio.Event()

    def closure(prompts, completions, answer, label, tags, trainer_state, log_metric, log_extra, **others):
        print("grading")
        assert prompts == [f"Say {n}" for n in answer] and all(isinstance(text, str) for text in completions)
        assert tags == [{"even": not odd} for odd in label] and list(others) == ["completion_ids"]
        calls.append((trainer_state.global_step, trainer_state.max_steps))
        log_metric("largest", max(answer))
        log_extra("double", [2 * n for n in answer])
        return [n if odd else None for n, odd in zip(answer, label, strict=True)]

    # The first of these ends only if both run at once.
    async def waits(answer):
        await has_begun.wait()
        return [None] * len(answer)

    async def signals(completion_ids, answer, scale):
        has_begun.set()
        return [scale * sum(ids) if n else None for ids, n in zip(completion_ids, answer, strict=True)]

    nothing = [lambda answer: [None] * len(answer), lambda answer: [math.nan] * len(answer)]
    functions = [closure, waits, functools.partial(signals, scale=0.001), *nothing]
    run = zrl.train("grpo", recipe(), ranks=3, data=rows, rewards=functions)

    assert calls == [(0, 3), (1, 3), (2, 3)] and column(run.metrics, "largest") == [3, 7, 11]
    assert column(run.metrics, "rewards/closure/mean") == [2, 6, 10]
    assert not column(run.metrics, "rewards/waits/mean")
    for line in lines("run/samples.jsonl"):
        row = line["row"]
        assert list(line["rewards"]) == ["closure", "waits", "signals", "<lambda>", "<lambda>_2"]
        assert line["extra"] == {"double": 2 * row}
        if row == 0:
            assert (line["reward"], line["advantage"]) == (None, 0)
        else:
            assert line["reward"] == pytest.approx(row % 2 * row + 0.001 * sum(line["completion_ids"]))


def raises(completions, trainer_state):
    if trainer_state.global_step == 2:
        raise KeyError("no such answer")
    return list(map(len, completions))


def hangs(completions, trainer_state):
    while trainer_state.global_step == 2:
        time.sleep(PATIENCE)
    return list(map(len, completions))


async def hangs_async(completions, trainer_state):
    if trainer_state.global_step == 2:
        await asyncio.sleep(PATIENCE)
    return list(map(len, completions))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (raises, r"`mine` failed:\nTraceback.*in raises\n.*KeyError: 'no such answer'"),
        (hangs, r"`mine` took more than 1s \(grpo.timeout\).*in hangs\n +time.sleep"),
        (hangs_async, r"`mine` took more than 1s.*in hangs_async\n +await asyncio.sleep"),
    ],
)
def test_an_exception_or_a_timeout_shows_the_users_traceback_and_saves(function, message):
    settings = recipe(grpo={"timeout": "1s"})
    with pytest.raises(zrl.Error, match=f"(?s){message}.*The run is saved") as raised:
        zrl.train("grpo", settings, ranks=2, data=prompts(), rewards={"function": function, "name": "mine"})
    assert "python/zrl" not in str(raised.value)
    assert saved_steps() == [2]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (1.0, "not a list"),
        (["good"] * 16, "not a list"),
        ([1.0], "1 rewards for 16"),
        ([math.inf] * 16, "infinite"),
    ],
)
def test_a_wrong_result_is_explained(result, message):
    with pytest.raises(zrl.Error, match=message):
        zrl.train("grpo", recipe(), data=prompts(), rewards=lambda: result)


def recipe_file(function, **grpo):
    write_lines("prompts.jsonl", prompts())
    rewards = [{"kind": "python", "function": function}]
    write_recipe("recipe.toml", recipe(data={"train": "prompts.jsonl"}, grpo={"rewards": rewards, **grpo}))


def test_a_recipes_function_is_imported_once_and_nothing_that_it_does_spoils_the_run(folder):
    Path("code").mkdir()
    write("code/neighbour.py", "SCALE = 2")
    source = """
        import os, subprocess, sys
        from neighbour import SCALE

        open("imports.txt", "a").write("x")
        subprocess.Popen(["sleep", "600"])

        def length(completions, **kwargs):
            print('{"id": 1, "result": null}')
            os.write(1, b"raw output\\n")
            assert sys.stdin.read() == ""
            return [SCALE * len(turns[0]["content"]) for turns in completions]
    """
    write("code/rewards.py", source)
    recipe_file("code/rewards.py:length")
    ended = command("grpo", "recipe.toml", "--ranks=2")
    assert ended.stdout == "model: run/model\n" and "raw output" in ended.stderr
    assert Path("imports.txt").read_text() == "x"
    assert all(
        line["rewards"] == {"length": 2 * len(line["completion"])} for line in lines("run/samples.jsonl")
    )
    wait_until(lambda: not processes_in(folder))


@pytest.mark.parametrize(
    ("action", "words"),
    [
        ("raise ValueError('bad row')", ['rewards.py", line 6, in reward', "ValueError: bad row"]),
        ("sys.exit(3)", ["SystemExit: 3"]),
        ("os._exit(3)", ["the Python worker ended with exit status: 3"]),
        ("time.sleep(600)", ["took more than 1s", "time.sleep(600)"]),
    ],
)
def test_a_worker_that_fails_ends_the_command_with_the_run_saved(action, words, folder):
    source = f"""
        import os, sys, time

        def reward(completions, trainer_state, **kwargs):
            if trainer_state.global_step == 1:
                {action}
            return list(range(len(completions)))
    """
    write("rewards.py", source)
    recipe_file("rewards.py:reward", timeout="1s")
    ended = command("grpo", "recipe.toml", "--ranks=2", status=1)
    assert all(word in ended.stderr for word in [*words, "The run is saved"]), ended.stderr
    assert ended.stderr.count("error: ") == 1 and saved_steps() == [1]
    wait_until(lambda: not processes_in(folder))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("missing.py:reward", "there is no file missing.py"),
        ("rewards.py:other", "rewards.py has no `other`"),
        ("rewards.py:number", "neither a function nor a class"),
        ("broken.py:reward", "SyntaxError"),
        ("no_such_package:reward", "No module named 'no_such_package'"),
        ("reward", "must name a file or a module"),
    ],
)
def test_a_function_that_cannot_be_loaded_is_refused_before_anything_is_written(function, message):
    write("rewards.py", "number = 3")
    write("broken.py", "def reward(")
    recipe_file(function)
    assert message in command("grpo", "recipe.toml", status=2).stderr
    assert not Path("run").exists()


def test_a_process_that_a_reward_forks_can_be_terminated():
    source = """
        import multiprocessing, signal, time

        def sandboxed(completions, **kwargs):
            for delay in (0, 0.1):
                child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
                child.start()
                child.join(delay)
                child.terminate()
                child.join()
                assert child.exitcode == -signal.SIGTERM
            return list(range(len(completions)))
    """
    write("rewards.py", source)
    recipe_file("rewards.py:sandboxed", timeout="20s")
    command("grpo", "recipe.toml")
    assert zrl.train("grpo", "recipe.toml", overwrite=True).finished


def test_columns_that_make_the_prompt_are_passed_too_and_rewards_that_never_apply_are_reported(capsys):
    def reward(prompts, question, system, trainer_state):
        assert [[turn["content"] for turn in turns] for turns in prompts] == [
            ["Be brief.", text] for text in question
        ]
        assert set(system) == {"Be brief."} and trainer_state.epoch == trainer_state.global_step / 2
        return [None] * len(prompts)

    rows = [{"question": f"Why {n}?", "system": "Be brief."} for n in range(8)]
    zrl.train("grpo", recipe(), data=rows, rewards=reward)
    assert capsys.readouterr().err.count("warning: every reward is None for a completion of row 0") == 1


def graded(*functions, timeout=PATIENCE):
    """Returns the reply that a rank gets for each function in turn, on two completions."""
    host = Host()
    samples = [
        {"prompt": "Hi", "completion": text, "completion_ids": [1], "columns": {"scale": 9}} for text in "12"
    ]
    with calling(host) as call:
        rules = [{"name": "mine", "function": host.functions.add(function)} for function in functions]
        return [
            call("grade", functions=[rule], samples=samples, trainer_state={}, timeout=timeout)
            for rule in rules
        ]


@pytest.mark.parametrize(
    "result", [{0: 5.0, 1: 7.0}, {0.5, 1.5}, {0: 1, 1: 1}.keys(), "10", b"10", ["1", "0"]]
)
def test_a_result_that_only_iterates_like_a_list_of_numbers_is_refused(result):
    assert "which is not a list" in graded(lambda: result)[0]["error"]


def test_a_generators_exception_and_a_text_for_log_extra_are_the_users_errors():
    lazy, logging = graded(
        lambda completions: (1 / 0 for _ in completions), lambda log_extra: log_extra("a", "bc")
    )
    assert "`mine` failed" in lazy["error"] and "ZeroDivisionError" in lazy["error"]
    assert "log_extra got 'bc'" in logging["error"]


def test_a_column_does_not_replace_a_bound_argument():
    (reply,) = graded(functools.partial(lambda scale, **_: [scale, scale], scale=2))
    assert column(reply["result"], "values") == [[2], [2]]


def stuck_in_a_regex():
    re.match("(a+)+$", "a" * 100 + "b")


def retries_for_ever():
    while True:
        try:
            time.sleep(PATIENCE)
        except:  # noqa: E722
            pass


def retries_the_retries():
    while True:
        try:
            try:
                retries_for_ever()
            except BaseException:
                stuck_in_a_regex()
        except BaseException:
            pass


@pytest.mark.parametrize(
    ("function", "line"), [(stuck_in_a_regex, "re.match"), (retries_the_retries, "time.sleep(PATIENCE)")]
)
def test_a_function_that_holds_the_gil_or_catches_everything_is_ended(function, line):
    trace = sys.gettrace()
    stuck, following = graded(function, lambda: [1, 2], timeout=0.5)
    assert "`mine` took more than 0.5s" in stuck["error"] and line in stuck["error"]
    assert column(following["result"], "values") == [[1], [2]] and sys.gettrace() is trace


@pytest.mark.parametrize(
    ("ending", "status"), [(lambda: [-1, -1], 0), (lambda: sys.exit(3), 3), (lambda: 1 / 0, 1)]
)
def test_a_forked_child_never_answers_for_its_parent(ending, status):
    def forks():
        if (child := os.fork()) == 0:
            return ending()
        return [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), 7]

    async def forks_async():
        return forks()

    for reply in graded(forks, forks_async):
        assert column(reply["result"], "values") == [[status], [7]]


def test_a_reward_that_changes_directory_and_logs_zrls_names_spoils_nothing(folder):
    Path("elsewhere").mkdir()

    def wanders(completion_ids, log_metric):
        os.chdir(folder / "elsewhere")
        for name in ("loss", "step", "eval_mine", "rewards/mine"):
            log_metric(name, 99)
        return [sum(ids) % 7 for ids in completion_ids]

    settings = recipe(grpo={"beta": 0.1, "dynamic_sampling": True}, train={"max_steps": 2})
    run = zrl.train("grpo", settings, data=prompts(), rewards=wanders)
    assert run.model == folder / "run/model" and column(run.metrics, "step") == [1, 2]
    logged = {name for name, value in run.metrics[0].items() if value == 99}
    assert logged == {"logged/loss", "logged/step", "logged/eval_mine", "rewards/mine"}
    assert [name for name in run.metrics[0].keys() - logged if not ZRLS_METRICS.fullmatch(name)] == []
