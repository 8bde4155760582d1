"""A loop of one's own, on `zrl.Engine`."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from shop import PRICES, ROWS, price
from support import (
    MODEL,
    PATIENCE,
    REPOSITORY,
    assistant,
    column,
    distance,
    lines,
    processes_in,
    recipe,
    saved_steps,
    user,
    wait_until,
    write,
    write_recipe,
)

import zrl
from zrl._program.engine_folder import EngineFolder

QUESTIONS = ["What is one?", "And what comes after it?", user("Why?")]


def weighted_likelihood(batch):
    return torch.stack(
        [-(row + 1) * tokens.mean() for row, tokens in zip(batch.rows, batch.logprobs, strict=True)]
    )


def logprobs_of(model, sample):
    logits = model(torch.tensor([sample.prompt_ids + sample.completion_ids])).logits[0]
    scored = logits[len(sample.prompt_ids) - 1 : -1].log_softmax(-1)
    return scored[range(len(scored)), sample.completion_ids]


def test_a_loop_on_two_ranks_equals_one_in_torch():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-4, weight_decay=0)
    with zrl.Engine(recipe(train={"micro_tokens": 48}), ranks=2) as engine:
        (given,) = engine.encode(["Hi"], ["Hello"])
        chat = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(user("Hi") + assistant("Hello"))
        assert given.prompt_ids + given.completion_ids == chat["input_ids"]

        for _ in range(2):
            sampled = engine.sample([*QUESTIONS, given.prompt_ids], 2)
            for sample, scored in zip(sampled, engine.logprobs(sampled), strict=True):
                assert sample.logprobs == pytest.approx(logprobs_of(model, sample).tolist(), abs=1e-4)
                assert scored == pytest.approx(sample.logprobs, abs=1e-4)
            # The gradients of two calls add up, and the second leaves one rank idle.
            for samples in (sampled, [given]):
                loss = torch.stack(
                    [-(row + 1) * logprobs_of(model, own).mean() for row, own in enumerate(samples)]
                ).mean()
                loss.backward()
                assert engine.forward_backward(samples, weighted_likelihood) == pytest.approx(
                    loss.item(), rel=1e-4
                )
            assert engine.step() == pytest.approx(
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item(), rel=1e-3
            )
            optimizer.step()
            optimizer.zero_grad()
        assert distance(engine.export("tuned"), model) < 2e-5 < 1e-3 < distance("tuned", MODEL)


def test_an_engine_outlives_mistakes_and_leaves_no_process(folder):
    with zrl.Engine(recipe(), ranks=2) as engine:
        samples = engine.sample(QUESTIONS)
        assert engine.sample(QUESTIONS) != samples
        assert engine.sample(QUESTIONS, seed=1) == engine.sample(QUESTIONS, seed=1)
        for call, message in [
            (lambda: engine.sample("One text"), "a list of them"),
            (lambda: engine.sample({"One", "Two"}), "is a set"),
            (lambda: engine.sample(QUESTIONS, top_p=2), "generation.top_p"),
            (lambda: engine.sample(QUESTIONS, -1), "an argument is wrong"),
            (lambda: engine.logprobs([zrl.Sample([1], [99999])]), "outside the vocabulary"),
            (lambda: engine.forward_backward(samples, weighted_likelihood, 2), "3 samples.*groups of 2"),
            (lambda: engine.forward_backward(samples, weighted_likelihood, 0), "group_size is 0"),
            (lambda: engine.step(-1), "learning rate"),
            (
                lambda: engine.forward_backward(samples, lambda batch: 1 / 0),
                "(?s)the loss failed.*ZeroDivisionError",
            ),
        ]:
            with pytest.raises(zrl.Error, match=message):
                call()
        assert engine.step() == 0 and distance(engine.export("same"), MODEL) == 0
    assert not processes_in(folder)
    with pytest.raises(zrl.Error, match="closed"):
        engine.step()

    zrl.Engine(recipe(), ranks=2)
    wait_until(lambda: not processes_in(folder))
    with pytest.raises(zrl.InputError, match="no/such"):
        zrl.Engine(recipe(model={"path": "./no/such/model"}))


def test_a_group_of_samples_stays_together_and_in_order():
    micro_batches = []

    def pairwise(batch):
        micro_batches.append(batch.rows)
        sums = torch.stack([tokens.sum() for tokens in batch.logprobs])
        return -torch.nn.functional.logsigmoid(sums[0::2] - sums[1::2]).repeat_interleave(2)

    questions = [f"What is {number}?" + " Say." * (number % 5) for number in range(24) for _ in range(2)]
    answers = ["It is" + " so" * (number * 7 % 11) for number in range(48)]
    with zrl.Engine(recipe(train={"micro_tokens": 96}), ranks=2) as engine:
        samples = engine.encode(questions, answers)
        sums = torch.tensor([sum(logprobs) for logprobs in engine.logprobs(samples)])
        mean = engine.forward_backward(samples, pairwise, group_size=2)

    assert len(micro_batches) > 4
    pairs = [tuple(rows[first : first + 2]) for rows in micro_batches for first in range(0, len(rows), 2)]
    assert sorted(pairs) == [(first, first + 1) for first in range(0, 48, 2)]
    expected = -torch.nn.functional.logsigmoid(sums[0::2] - sums[1::2]).mean()
    assert mean == pytest.approx(expected.item(), rel=1e-3)


def test_engines_without_a_folder_never_share_one(capsys):
    settings = recipe()
    del settings["output"]
    write_recipe("loop.toml", settings)
    with zrl.Engine(settings) as unsaved:
        unsaved.save()
    assert not Path("runs").exists() and "saved to" not in capsys.readouterr().err

    with zrl.Engine("loop.toml") as first:
        for _ in range(2):
            first.forward_backward(first.encode(["Hi"], ["Hello"]), weighted_likelihood)
            first.step()
            first.save()
    assert capsys.readouterr().err.count(f"saved to {first.folder}") == 1
    with zrl.Engine("loop.toml") as second:
        assert second.steps == 0
    assert list(Path("runs").absolute().iterdir()) == [first.folder]
    with zrl.Engine("loop.toml", overrides={"output.dir": first.folder}) as resumed:
        assert (resumed.steps, resumed.folder) == (2, first.folder)


@pytest.mark.parametrize("has_parser", [True, False])
def test_the_folder_that_a_recipes_file_names_is_kept(has_parser, monkeypatch, folder):
    if not has_parser:
        monkeypatch.setitem(sys.modules, "tomllib", None)
    for text in [
        '[output]\ndir = "mine" # dir = "old"',
        "output.dir = 'mine'",
        'output = { "dir" = "mine" }',
    ]:
        for encoding in ("utf-8-sig", "utf-16"):
            Path("loop.toml").write_text(text, encoding=encoding)
            assert EngineFolder("loop.toml", {}).path == folder / "mine"
    write("loop.toml", """[output]\n# dir = "old"\ncache_dir = "dir = 'x'" """)
    assert EngineFolder("loop.toml", {}).is_new


def test_the_example_is_short_and_resumes_exactly():
    example = REPOSITORY / "examples/own_loop.py"
    assert len(example.read_text().splitlines()) < 60

    def run(folder, steps):
        arguments = [sys.executable, example, MODEL, folder, steps]
        return subprocess.run(arguments, capture_output=True, text=True, check=True, timeout=PATIENCE).stdout

    assert run("unbroken", "4") == run("resumed", "2") + run("resumed", "4")
    assert (
        distance("unbroken/adapter-4", "resumed/adapter-4")
        == 0
        < distance("resumed/adapter-2", "resumed/adapter-4")
    )
    assert saved_steps("resumed") == [3, 4]


@pytest.mark.parametrize("lora", [{}, {"lora": {"rank": 2}}])
def test_an_engine_on_a_base_model_exports_the_template_and_end_token_that_sft_does(lora):
    import json

    settings = recipe(model={"path": str(Path(MODEL).parent / "base")}, data={"template": "chatml"}, **lora)
    with zrl.Engine(settings, overrides={"output.dir": "loop"}) as engine:
        engine.forward_backward(engine.encode(["Hi"], ["Hello"]), weighted_likelihood)
        engine.step()
        ours = engine.export("exported")
    theirs = zrl.train("sft", settings, data=[{"messages": user("Hi") + assistant("Hello")}]).model

    for name in ("chat_template.jinja", "tokenizer_config.json"):
        assert (ours / name).read_text() == (theirs / name).read_text()
    file, key = (
        ("adapter_config.json", "trainable_token_indices")
        if lora
        else ("generation_config.json", "eos_token_id")
    )
    assert json.loads((ours / file).read_text())[key] == json.loads((theirs / file).read_text())[key]


def test_a_loop_that_samples_before_it_saves_resumes_to_the_same_draws(capsys):
    with zrl.Engine(recipe()) as engine:
        engine.forward_backward(engine.sample(QUESTIONS), weighted_likelihood)
        engine.step()
        for _ in range(2):
            engine.sample(QUESTIONS)
            engine.save()
        unbroken = engine.sample(QUESTIONS)
    with zrl.Engine(recipe()) as engine:
        assert engine.sample(QUESTIONS) == unbroken
    assert "resuming after step 1" in capsys.readouterr().err


def test_the_reference_is_the_start_on_the_policys_base_and_steps_are_logged(capfd):
    seen = []

    def loss(batch):
        seen.extend(zip(batch.rows, batch.reference_logprobs, strict=True))
        return weighted_likelihood(batch)

    with zrl.Engine(recipe(lora={"rank": 4}), ranks=2) as engine:
        samples = engine.sample(QUESTIONS)
        start = engine.logprobs(samples)
        losses = []
        for step in range(3):
            losses.append(engine.forward_backward(samples, loss, reference=True))
            engine.step()
            engine.log({"a/b": step}, reward=torch.tensor(0.5))
            if step == 1:
                engine.save()
        assert engine.logprobs(samples, reference=True) == start != engine.logprobs(samples)
    assert "shares the policy's base" in "".join(capfd.readouterr())
    assert len(seen) == 9 and all(own.tolist() == pytest.approx(start[row], abs=1e-5) for row, own in seen)
    assert column(lines("run/metrics.jsonl"), "loss") == losses

    with zrl.Engine(recipe(lora={"rank": 4})) as resumed:
        resumed.log(other=1)
        assert resumed.logprobs(samples, reference=True)[0] == pytest.approx(start[0], abs=1e-5)
    assert column(lines("run/metrics.jsonl"), "a/b") == [0, 1]


def test_samples_with_tools_are_episodes_whose_results_get_no_logprobs(shopper):
    with zrl.Engine(recipe(model={"path": shopper}), ranks=2) as engine:
        for _ in range(2):
            samples = engine.sample(
                [row["prompt"] for row in ROWS], 2, tools=[price], max_tokens=400, min_p=0.25
            )
        for sample, logprobs in zip(samples, engine.logprobs(samples), strict=True):
            assert (
                sample.messages[-2]["content"] in PRICES.values()
                and sample.messages[-1]["role"] == "assistant"
            )
            assert len(logprobs) == sum(sample.tool_mask) < len(sample.completion_ids)
            assert logprobs == pytest.approx(sample.logprobs, abs=1e-3)
        [cut] = engine.sample([ROWS[0]["prompt"]], tools=[price], max_turns=1, max_tokens=400, temperature=0)
        assert len(cut.messages) == 1 and cut.messages[0]["tool_calls"]
        with pytest.raises(zrl.InputError, match="token ids"):
            engine.sample([[1, 2]], tools=[price])
