"""`zrl eval RUN`, against what transformers computes for the same rows."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from shop import ROWS, price
from support import (
    FIXTURES,
    MODEL,
    REPOSITORY,
    assistant,
    command,
    pairs,
    prompts,
    recipe,
    user,
    write,
    write_lines,
)

import zrl

LORA = {"lora": {"rank": 4}}
WORDS = ["sky", "sea", "sun", "oak", "cat", "dog", "tea", "ice"]


def rows(count, first=0):
    """Returns pairs whose preference is easy to learn."""
    return [
        {
            "prompt": user(f"Row {number}: {WORDS[number % 8]}?"),
            "chosen": assistant(f"Yes, {WORDS[number % 7]}."),
            "rejected": assistant(f"No, {WORDS[number % 5]}!"),
        }
        for number in range(first, first + count)
    ]


def swapped(row):
    return {**row, "chosen": row["rejected"], "rejected": row["chosen"]}


def next_token_logprobs(model, row, side):
    """Returns the log-softmax at each token of a completion, and those tokens."""
    prompt, completion = row["prompt"], row[side]
    with torch.no_grad():
        logits = model(torch.tensor([prompt + completion])).logits[0]
    return logits[len(prompt) - 1 : -1].log_softmax(-1), completion


def summed(model, row, side):
    logprobs, tokens = next_token_logprobs(model, row, side)
    return logprobs[range(len(tokens)), tokens].sum().item()


def held_out(run="run"):
    stored = json.loads(Path(run, "held-out.json").read_text())["sets"][0]["rows"]
    return [
        dict(zip(["chosen", "rejected"], row["completions"], strict=False), prompt=row["prompt"])
        for row in stored
    ]


@pytest.mark.parametrize("sections", [{}, LORA], ids=["whole weights", "adapter"])
def test_a_run_is_measured_as_transformers_does_without_its_data(sections):
    from transformers import AutoModelForCausalLM

    settings = recipe(data={"eval": 0.4}, train={"max_steps": 12}, **sections)
    run = zrl.train("dpo", settings, data=rows(60))
    found = zrl.eval(run, ranks=2, data={"other": pairs()})
    assert (found["verdict"], found["decided_by"], found["rows"], found["step"]) == (
        "better",
        "preference_accuracy",
        24,
        12,
    )

    before, after = (AutoModelForCausalLM.from_pretrained(path) for path in (MODEL, run.model))
    scores = torch.tensor(
        [
            [[summed(model, row, side) for side in ("chosen", "rejected")] for row in held_out()]
            for model in (before, after)
        ]
    )
    tokens = sum(len(row["chosen"]) for row in held_out())
    gains = scores[1] - scores[0]
    measures = found["measures"]
    assert measures["preference_accuracy"]["after"] == pytest.approx(
        (gains[:, 0] > gains[:, 1]).float().mean().item()
    )
    assert measures["preference_accuracy"]["after"] == pytest.approx(
        run.metrics[-1]["eval_rewards/accuracies"]
    )
    for name, own in zip(("before", "after"), scores, strict=True):
        assert measures["loss"][name] == pytest.approx(-own[:, 0].sum().item() / tokens, rel=1e-4)
        assert measures["ranking_accuracy"][name] == pytest.approx(
            (own[:, 0] > own[:, 1]).float().mean().item()
        )
    assert found["sets"]["other"]["rows"] == len(pairs()) and len(found["answers"]) == 3

    # Greedy samples are known, so the KL on them can be computed again.
    greedy = zrl.eval(run, overrides={"generation.temperature": 0})["measures"]
    terms = []
    for row in held_out():
        ids = after.generate(torch.tensor([row["prompt"]]), max_new_tokens=8, do_sample=False)[0].tolist()
        sample = {**row, "sampled": ids[len(row["prompt"]) :]}
        ours, theirs = (next_token_logprobs(model, sample, "sampled")[0] for model in (after, before))
        terms.append((ours.exp() * (ours - theirs)).sum(-1))
    assert greedy["kl"]["after"] == pytest.approx(torch.cat(terms).mean().item(), rel=1e-3)
    assert greedy["mean_length"]["after"] == pytest.approx(len(torch.cat(terms)) / 24)

    opposite = zrl.eval(run, eval_data=[swapped(row) for row in rows(30, first=100)], prompts=0)
    assert opposite["verdict"] == "worse" and "mean_length" not in opposite["measures"]


def test_a_model_that_has_not_changed_ties_on_every_measure():
    run = zrl.train("dpo", recipe(data={"eval": 0.5}, optimizer={"lr": 0.0}), data=rows(40))
    found = zrl.eval(run)
    assert found["verdict"] == "unclear" and found["measures"]["preference_accuracy"]["after"] == 0.5
    assert max(abs(measure["difference"]) for measure in found["measures"].values()) < 1e-6
    assert command("eval", "run").stdout.splitlines()[-1].startswith("verdict: unclear")


def test_forgetting_and_a_gain_with_longer_answers_each_get_a_line():
    def chats(answer, first):
        return [{"prompt": row["prompt"], "completion": assistant(answer)} for row in rows(40, first)]

    def train(name, start, answer):
        settings = recipe(
            model={"path": start},
            data={"eval": 0.3},
            train={"max_steps": 60, "keep_best": "eval_loss", "eval_every": 30},
            optimizer={"lr": 1e-2},
            generation={"max_tokens": 40},
            output={"dir": name},
        )
        return zrl.train("sft", settings, data=chats(answer, 0))

    train("brief", MODEL, "No.")
    run = train("wordy", "brief", "Yes, and there is a lot more to say.")
    write_lines("brief.jsonl", chats("No.", 100))
    printed = command("eval", run.best_checkpoint, "--data", "brief.jsonl").stdout
    assert "times as long" in printed and "the loss on brief has risen" in printed
    assert "verdict: better" in printed.splitlines()[-1]
    assert "Earlier stage: `tied`, trained with `zrl sft`" in (run.model / "README.md").read_text()


def test_each_objective_is_judged_by_its_own_measure():
    def short(completion_ids, **_):
        return [-len(ids) for ids in completion_ids]

    def run_of(method, data, **sections):
        settings = recipe(data={"eval": 0.4}, train={"max_steps": 10}, output={"dir": method}, **sections)
        return zrl.train(method, settings, data=data, **({"rewards": short} if method == "grpo" else {}))

    for method, measure in [("kto", "preference_accuracy"), ("reward", "ranking_accuracy")]:
        found = zrl.eval(run_of(method, rows(100), **LORA), prompts=2)
        assert (found["verdict"], found["decided_by"]) == ("better", measure)
    found = zrl.eval(run_of("distill", prompts(), teacher={"path": str(FIXTURES / "other")}))
    assert found["decided_by"] == "teacher_kl" and found["measures"]["teacher_kl"]["before"] > 0

    run = run_of("grpo", prompts())
    without = zrl.eval(run)
    assert without["decided_by"] is None and "Pass it to zrl.eval again" in without["notes"][-1]
    measures = zrl.eval(run, rewards=short, ranks=2)["measures"]
    assert measures["reward"]["after"] == pytest.approx(-measures["mean_length"]["after"])
    assert measures["reward"]["after"] == pytest.approx(run.metrics[-1]["eval_reward"])


def test_a_run_with_tools_is_evaluated_on_episodes(shopper):
    def calls(completions, **_):
        return [len(turns) for turns in completions]

    settings = recipe(
        model={"path": shopper}, generation={"max_tokens": 400, "min_p": 0.25}, train={"max_steps": 1}
    )
    given = {"rewards": calls, "tools": [price]}
    run = zrl.train("grpo", settings, data=ROWS[:2], eval_data=ROWS[2:], **given)
    assert zrl.eval(run, **given)["measures"]["reward"]["after"] == run.metrics[-1]["eval_reward"] >= 3


def test_a_start_that_has_moved_or_changed_is_never_taken_for_the_runs_own():
    shutil.copytree(MODEL, "start")
    zrl.train("dpo", recipe(model={"path": "start"}, data={"eval": 0.3}, **LORA), data=rows(20))
    expected = zrl.eval("run", prompts=1)
    Path("start").rename("moved")
    assert "--set model.path" in command("eval", "run", status=2).stderr
    shutil.copytree(FIXTURES / "other", "start")
    assert "has changed since" in command("eval", "run", status=2).stderr
    assert zrl.eval("run", prompts=1, overrides={"model.path": "moved"}) == expected

    assert "not the model that the run began" in command("eval", "run", "--set=model.path=./start").stderr

    for arguments, words in [
        (["start"], "zrl compare"),
        (["run", "--set=model.path=moved", "--data=missing.csv"], "missing.csv"),
        (["run", "--set=grpo.rewards=[{kind='length',target=1}]"], "zrl compare"),
    ]:
        assert words in command("eval", *arguments, status=2).stderr
    zrl.train("dpo", recipe(output={"dir": "plain"}), data=rows(8))
    assert "--set data.eval=FILE" in command("eval", "plain", status=2).stderr


def test_code_in_the_run_of_a_stranger_runs_only_with_a_flag():
    write("own.py", "def one(completions, **_):\n    return [1.0] * len(completions)")
    write("theirs.py", "open('ran', 'w')\n" + Path("own.py").read_text())
    write_lines("prompts.jsonl", prompts()[:2])
    zrl.train("grpo", recipe(data={"eval": 0.2}), data=prompts(), rewards="own.py:one")
    commands = [["eval", "run"], ["compare", MODEL, "run", "--data=prompts.jsonl"]]
    for arguments in commands:
        assert "reward" in command(*arguments).stdout

    record = Path("run/run.json")
    record.write_text(record.read_text().replace("own.py", "theirs.py"))
    for arguments in commands:
        assert '"theirs.py:one"' in command(*arguments, status=2).stderr and not Path("ran").exists()
        command(*arguments, "--trust-code")
        Path("ran").unlink()


def test_held_out_rows_of_format_1_are_read_and_an_older_run_uses_its_data():
    """tests/fixtures/held-out-v1.json must never be written again: it stands for what users have on disk."""
    write_lines("rows.jsonl", rows(12))
    zrl.train("dpo", recipe(data={"train": "rows.jsonl", "eval": 0.25}))
    expected = zrl.eval("run")
    Path("run/held-out.json").unlink()
    assert zrl.eval("run") == expected
    Path("rows.jsonl").unlink()
    assert "--set data.eval=FILE" in command("eval", "run", status=2).stderr
    shutil.copy(REPOSITORY / "tests/fixtures/held-out-v1.json", "run/held-out.json")
    assert zrl.eval("run") == expected
