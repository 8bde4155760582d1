"""Completions from `zrl serve`, through OpenAI's client and as the sampler of GRPO."""

import json
import os
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import openai
import pytest
import torch
from shop import ROWS, price
from support import (
    FIXTURES,
    MODEL,
    PATIENCE,
    PROGRAM,
    column,
    distance,
    lines,
    pairs,
    prompts,
    recipe,
    untimed,
    user,
    wait_until,
)

import zrl

# OpenAI's client marks its calls for fine-tuning and for plain completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

KEY = "a-key-for-the-tests"
WITH_IDS = {"return_token_ids": True}


@contextmanager
def serving(model, *options, key=None):
    log = Path("server.log")
    arguments = [PROGRAM, "serve", model, "--listen=127.0.0.1:0", "--set=train.precision=fp32", *options]
    environment = {**os.environ, **({"ZRL_API_KEY": key} if key else {})}
    with log.open("w") as stderr, subprocess.Popen(arguments, stderr=stderr, env=environment) as server:
        try:
            wait_until(lambda: "ready for" in log.read_text() or server.poll() is not None)
            url = re.search(r"listening on (\S+),", log.read_text())
            assert url and server.poll() is None, log.read_text()
            settings = {"max_retries": 0, "timeout": PATIENCE, "_strict_response_validation": True}
            yield openai.OpenAI(base_url=f"{url[1]}/v1", api_key=key or "unused", **settings)
        finally:
            server.terminate()
            assert server.wait(PATIENCE) == 0 and "ranks again" not in log.read_text(), log.read_text()


def chat(client, model, text, extra=(), **fields):
    messages = user(text) if isinstance(text, str) else text
    return client.chat.completions.create(
        model=model, messages=messages, extra_body={**WITH_IDS, **dict(extra)}, **fields
    )


def joined(chunks, field):
    return "".join(getattr(choice.delta, field, None) or "" for chunk in chunks for choice in chunk.choices)


def test_a_runs_completions_are_those_of_generate_with_transformers_logprobs():
    from transformers import AutoModelForCausalLM

    zrl.train("sft", recipe(lora={"rank": 4}, output={"dir": "tuned"}), data=pairs())
    with serving("tuned") as client:
        assert [model.id for model in client.models.list()] == ["tied", "tuned"]
        for name, path in [("tied", MODEL), ("tuned", "tuned")]:
            expected = zrl.generate(
                path, "Why?", samples=2, seed=7, top_p=0.9, max_tokens=20, precision="fp32"
            )
            reply = chat(
                client, name, "Why?", n=2, seed=7, top_p=0.9, max_tokens=20, logprobs=True, top_logprobs=3
            )
            assert [choice.token_ids for choice in reply.choices] == column(expected, "completion_ids")
            assert [choice.message.content for choice in reply.choices] == column(expected, "completion")

        choice = reply.choices[0]
        prompt, tokens = choice.prompt_token_ids, choice.token_ids
        logits = AutoModelForCausalLM.from_pretrained("tuned/model")(torch.tensor([prompt + tokens])).logits[
            0
        ]
        theirs = logits[len(prompt) - 1 : -1].log_softmax(-1).detach()
        ours = choice.logprobs.content
        assert [own.logprob for own in ours] == pytest.approx(
            theirs[range(len(tokens)), tokens].tolist(), abs=1e-4
        )
        assert [top.logprob for top in ours[0].top_logprobs] == pytest.approx(
            theirs[0].topk(3).values.tolist(), abs=1e-4
        )
        assert reply.usage.total_tokens == len(prompt) + sum(len(own.token_ids) for own in reply.choices)

        fields = {"model": "tuned", "prompt": prompt, "seed": 7, "top_p": 0.9, "max_tokens": 20}
        plain = client.completions.create(**fields, logprobs=1).choices[0]
        assert plain.text == choice.message.content and len(plain.logprobs.token_logprobs) == len(tokens)

        # A stop string may begin in one token and end in another, and no chunk may hold its start.
        text = choice.message.content
        stop = re.findall(r"[ -~]{3}", text)[-1]
        for limits, content in [({}, text), ({"stop": stop}, text[: text.index(stop)])]:
            fields = {"seed": 7, "top_p": 0.9, "max_tokens": 20, **limits}
            chunks = list(
                chat(client, "tuned", "Why?", stream=True, stream_options={"include_usage": True}, **fields)
            )
            whole = chat(client, "tuned", "Why?", **fields)
            assert joined(chunks, "content") == whole.choices[0].message.content == content
            assert (
                chunks[-2].choices[0].finish_reason == whole.choices[0].finish_reason
                and chunks[-1].usage == whole.usage
            )


@pytest.mark.parametrize("ranks", [1, 2])
def test_32_clients_get_their_own_tokens_while_a_job_trains(ranks):
    with serving(MODEL, f"--ranks={ranks}", "--set=optimizer.lr=1e-2") as client:
        jobs = client.fine_tuning.jobs
        data = client.files.create(file=FIXTURES / "pairs.csv", purpose="fine-tune")
        first = jobs.create(model="tied", training_file=data.id)
        wait_until(lambda: jobs.retrieve(first.id).status == "succeeded")
        adapter = jobs.retrieve(first.id).fine_tuned_model

        def ask(number):
            sampler = [{"temperature": 0}, {"top_p": 0.8}, {"temperature": 1.5}][number % 3]
            extra = {"ignore_eos": True, "repetition_penalty": 1 + number % 5 / 10}
            model = adapter if number % 4 else "tied"
            reply = chat(
                client,
                model,
                f"Count to {number}." * (1 + number % 3),
                extra,
                seed=number,
                max_tokens=10 + number,
                **sampler,
            )
            return reply.choices[0].token_ids

        alone = [ask(number) for number in range(32)]
        assert (
            chat(client, adapter, "Hi", seed=1, max_tokens=9).choices
            != chat(client, "tied", "Hi", seed=1, max_tokens=9).choices
        )
        endless = jobs.create(
            model="tied", training_file=data.id, extra_body={"settings": {"train.max_steps": 99_999}}
        )
        metrics = Path("runs/tied-serve/jobs", endless.id, "run/metrics.jsonl")
        wait_until(lambda: metrics.exists() and metrics.stat().st_size)
        before = metrics.stat().st_size
        with ThreadPoolExecutor(32) as pool:
            assert list(pool.map(ask, range(32))) == alone
        assert jobs.retrieve(endless.id).status == "running" and metrics.stat().st_size > before


def test_in_bf16_on_a_cpu_a_request_gets_the_same_logprobs_in_any_batch():
    with serving(MODEL, "--set=train.precision=bf16") as client:

        def ask(number):
            return chat(client, "tied", "Go " * number, seed=number, max_tokens=30, logprobs=True).choices

        with ThreadPoolExecutor(32) as pool:
            assert list(pool.map(ask, range(1, 33))) == [ask(number) for number in range(1, 33)]


def test_a_stream_that_gives_way_to_another_model_goes_on_unchanged():
    zrl.train("sft", recipe(lora={"rank": 4}, output={"dir": "tuned"}), data=pairs())
    with serving("tuned", "--ranks=2") as client:

        def tokens(model, until):
            """Reads a stream until `until` has a true value, and then hangs up."""
            found = []
            with chat(
                client, model, "Go on.", {"ignore_eos": True}, seed=1, stream=True, n=24, max_tokens=400
            ) as chunks:
                for choice in (choice for chunk in chunks for choice in chunk.choices if choice.index == 23):
                    found += choice.token_ids
                    until(found)
            return found

        alone = tokens("tuned", lambda _: None)
        with ThreadPoolExecutor() as pool:
            others = []
            shared = tokens(
                "tuned", lambda _: others or others.append(pool.submit(tokens, "tied", lambda _: None))
            )
            assert shared == alone != others[0].result()


def test_tool_calls_and_reasoning_are_read_whole_and_in_chunks(shopper):
    fields = {"tools": [zrl.tool_schema(price)], "max_tokens": 400, "extra": {"min_p": 0.25}}
    with serving(shopper) as client:
        for seed in range(30):
            choice = chat(client, "model", ROWS[0]["prompt"], seed=seed, **fields).choices[0]
            [call] = choice.message.tool_calls
            assert choice.finish_reason == "tool_calls" and choice.message.content is None
            if json.loads(call.function.arguments) == {"item": "tea"}:
                break
        chunks = list(chat(client, "model", ROWS[0]["prompt"], seed=seed, stream=True, **fields))
        assert joined(chunks, "content") == ""
        assert chunks[-1].choices[0].delta.tool_calls[0].function.to_dict() == call.function.to_dict()

        history = [
            *ROWS[0]["prompt"],
            choice.message.to_dict(),
            {"role": "tool", "tool_call_id": call.id, "content": "3"},
        ]
        answers = set()
        for seed in range(12):
            message = chat(client, "model", history, seed=seed, **fields).choices[0].message
            chunks = list(chat(client, "model", history, seed=seed, stream=True, **fields))
            answer = (getattr(message, "reasoning_content", ""), message.content)
            assert (joined(chunks, "reasoning_content"), joined(chunks, "content")) == answer
            answers.add(answer)
        assert answers == {("", "Yes."), ("Dear.", "No, thanks.")}


def test_requests_past_a_limit_are_refused_and_a_client_that_leaves_frees_its_place():
    with serving(MODEL, "--set=serve.max_completions=4", "--set=serve.max_length=400", key=KEY) as client:
        for fields, words in [
            ({"max_tokens": 400}, "serve.max_length"),
            ({"n": 5}, "serve.max_completions"),
            ({"temperature": -1}, "temperature"),
            ({"max_tokens": 0}, "max_tokens"),
            ({"frequency_penalty": 0.5}, "frequency_penalty"),
            ({"response_format": {"type": "json_object"}}, "response_format"),
            ({"tool_choice": "required"}, "tool_choice"),
            ({"stop": [""]}, "empty"),
        ]:
            with pytest.raises(openai.BadRequestError, match=words):
                chat(client, "tied", "Hi", **fields)
        for messages in (
            [],
            [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}],
            user("word " * 400),
        ):
            with pytest.raises(openai.BadRequestError):
                chat(client, "tied", messages)
        with pytest.raises(openai.BadRequestError, match="vocabulary"):
            client.completions.create(model="tied", prompt=[1 << 30])
        with pytest.raises(openai.NotFoundError):
            chat(client, "another", "Hi")
        with pytest.raises(openai.PermissionDeniedError):
            client.post(
                "/load_lora_adapter",
                body={"lora_name": "x", "lora_path": str(FIXTURES / "tied-adapter")},
                cast_to=object,
            )

        with (
            chat(client, "tied", "Hi", {"ignore_eos": True}, n=4, stream=True),
            pytest.raises(openai.RateLimitError),
        ):
            chat(client, "tied", "Hi", max_tokens=1)
        time.sleep(0.5)
        assert len(chat(client, "tied", "Hi", n=4, max_tokens=1, frequency_penalty=0).choices) == 4


@pytest.mark.parametrize(
    "sections",
    [
        {"generation": {"top_p": 0.9, "stop": ["e"], "stop_strings": ["th"]}},
        {"lora": {"rank": 4, "train_tokens": [5]}},
    ],
    ids=["whole weights", "adapter"],
)
def test_grpo_on_the_server_gives_the_run_of_the_ranks(sections, monkeypatch):
    def train(folder, **overrides):
        rewards = [{"kind": "regex", "pattern": "[aeiou].e"}, {"kind": "length", "target": 3}]
        settings = recipe(grpo={"rewards": rewards}, output={"dir": folder}, **sections)
        return zrl.train("grpo", settings, data=prompts(), overrides=overrides)

    alone = train("alone")
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    with serving(MODEL, "--ranks=2", key=KEY) as client:
        served = train("served", **{"generation.server": str(client.base_url)})
        assert [model.id for model in client.models.list()] == ["tied"]
    assert column(lines("served/samples.jsonl"), "completion_ids") == column(
        lines("alone/samples.jsonl"), "completion_ids"
    )
    for ours, theirs in zip(untimed(served.metrics), untimed(alone.metrics), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-4)
    assert distance(served.model, alone.model) < 1e-4


def test_ranks_that_divide_the_experts_answer_a_single_request_together():
    answers = []
    for options in [], ["--ranks=2", "--set=model.expert_ranks=2"]:
        with serving(FIXTURES / "qwen3-moe", *options) as client:
            answers.append(chat(client, "qwen3-moe", "Go on.", seed=1, max_tokens=12).choices[0].token_ids)
    assert answers[0] == answers[1] != []
