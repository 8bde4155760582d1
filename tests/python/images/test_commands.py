"""Objectives, caches, exports and the server, with rows that have images."""

import json
import re
import subprocess
import sys
from pathlib import Path

import openai
import pytest
import torch
import transformers
from after_training.judge_stand_in import Judge
from peft import PeftModel
from support import (
    PATIENCE,
    PROGRAM,
    assistant,
    column,
    command,
    recipe,
    wait_until,
    write_lines,
    write_recipe,
)
from test_rows import ANSWERS, data_uri
from tiny_vlms import asking, encoded, load, logprobs_of, noise

import zrl

PROMPT = asking(None, "What is it?")
# OpenAI's client marks its calls for fine-tuning as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
FP32 = {"train.precision": "fp32"}


def twins(count=4, **fields):
    """Returns rows that differ only in their image."""
    return [{"prompt": PROMPT, "images": [noise(seed)], **(fields or ANSWERS)} for seed in range(count)]


def sums(model, processor, rows, side="chosen"):
    return [logprobs_of(model, processor, row, side).sum().item() for row in rows]


def test_the_references_cache_and_the_run_go_by_an_images_content(vlm):
    row = {"prompt": PROMPT, "images": ["a.png"], **ANSWERS}
    write_lines("rows.jsonl", [row])
    settings = recipe(model={"path": vlm("idefics3")}, data={"train": "rows.jsonl"}, train={"max_steps": 1})
    write_recipe("recipe.toml", settings)
    for seed in (0, 1):
        noise(seed).save("a.png")
        if seed:
            assert "--overwrite" in command("dpo", "recipe.toml", status=2).stderr
        step = zrl.train("dpo", settings, overwrite=True).metrics[0]
        # The policy is still the reference, so a stale log-prob would show as a reward.
        assert step["rewards/chosen"] == pytest.approx(0, abs=1e-5)
        assert [step["logps/chosen"]] == pytest.approx(sums(*load(vlm("idefics3")), twins()[seed : seed + 1]))


def test_damaged_embeddings_in_the_cache_are_computed_again(vlm):
    settings = recipe(
        model={"path": vlm("idefics3")}, reference={"cache": False}, output={"cache_dir": "cache"}
    )
    first = zrl.logprobs(settings, data=twins())
    files = [path for path in Path("cache/images").iterdir() if path.is_file() and not path.suffix]
    assert len(files) == 4
    files[0].write_bytes(bytes(files[0].stat().st_size))
    files[1].write_bytes(b"")
    assert column(zrl.logprobs(settings, data=twins()), "ref_chosen_logps") == column(
        first, "ref_chosen_logps"
    )


def test_grpo_samples_each_image_apart_and_gives_it_to_the_rewards(vlm):
    seen = {}

    def remember(images, completion_ids, **_):
        seen.update({own[0]: ids for own, ids in zip(images, completion_ids, strict=True)})
        return [float(index) for index in range(len(images))]

    rows = [{"prompt": PROMPT, "images": [data_uri(noise(seed))]} for seed in range(4)]
    settings = recipe(
        model={"path": vlm("qwen3_5")}, train={"max_steps": 1}, generation={"top_k": 1}, grpo={"beta": 0.1}
    )
    step = zrl.train("grpo", settings, data=rows, rewards=remember, ranks=2).metrics[0]
    model, processor = load(vlm("qwen3_5"))
    for seed, row in enumerate(rows):
        inputs = encoded(processor, PROMPT, [noise(seed)], True)
        greedy = model.generate(**inputs, max_new_tokens=8, do_sample=False)[
            0, inputs["input_ids"].shape[1] :
        ]
        assert seen[row["images"][0]] == greedy.tolist()
    assert len(set(map(tuple, seen.values()))) > 1 and step["kl"] == pytest.approx(0, abs=1e-6)


def test_kto_and_distillation_read_the_image(vlm):
    rows = twins(completion=assistant("A sky."), label=True)
    rows += twins(completion=assistant("A sea."), label=False)
    settings = recipe(model={"path": vlm("idefics3")}, train={"batch_size": 8, "max_steps": 1})
    step = zrl.train("kto", settings, data=rows).metrics[0]
    assert step["logps/chosen"] == pytest.approx(
        sum(sums(*load(vlm("idefics3")), rows[:4], "completion")) / 4
    )

    for seed in (0, 1):
        overrides = {"teacher.path": vlm("idefics3", seed), "output.dir": f"student-{seed}"}
        loss = zrl.train("distill", settings, data=twins(answer=""), overrides=overrides).metrics[0]["loss"]
        assert loss > 1e-3 if seed else loss == pytest.approx(0, abs=1e-5)


def test_a_reward_model_trains_on_images_and_scores_them_as_in_transformers(vlm):
    run = zrl.train("reward", recipe(model={"path": vlm("gemma3")}), data=twins())
    model = transformers.AutoModelForSequenceClassification.from_pretrained(run.model)
    processor = transformers.AutoProcessor.from_pretrained(run.model)
    rows = twins(completion=assistant("A sky."))
    expected = [
        model(**encoded(processor, PROMPT + row["completion"], row["images"])).logits.item() for row in rows
    ]
    overrides = {"reward_model.path": str(run.model), **FP32}
    scored = zrl.score(data=rows, rewards={"kind": "model"}, overrides=overrides)
    assert column(scored, "reward") == pytest.approx(expected, abs=1e-4) and len(set(expected)) == 4


def test_an_adapter_is_evaluated_and_exported_with_its_processors_settings(vlm):
    write_lines("rows.jsonl", [{**row, "images": [data_uri(row["images"][0])]} for row in twins()])
    keys = {
        "train": "rows.jsonl",
        "eval": "held-out.jsonl",
        "processor_kwargs": {"do_image_splitting": False},
    }
    write_lines("held-out.jsonl", [{**row, "images": [data_uri(row["images"][0])]} for row in twins(8)[4:]])
    settings = recipe(model={"path": vlm("idefics3")}, lora={"rank": 4}, data=keys)
    run = zrl.train("dpo", settings)
    merged = zrl.export(run, "merged", merge=True)
    model, processor = load(merged)
    assert type(model).__name__ == "Idefics3ForConditionalGeneration"
    assert not processor.image_processor.do_image_splitting
    expected = sums(model, processor, twins(8)[4:])
    adapted = PeftModel.from_pretrained(load(vlm("idefics3"))[0], run.model)
    assert sums(adapted, processor, twins(8)[4:]) == pytest.approx(expected, rel=1e-5)
    assert run.metrics[-1]["eval_logps/chosen"] == pytest.approx(sum(expected) / 4, rel=1e-5)

    tokens = 4 * len(logprobs_of(model, processor, twins()[0], "chosen"))
    assert zrl.eval(run, overrides=FP32)["measures"]["loss"]["after"] == pytest.approx(
        -sum(expected) / tokens
    )

    noise(0).save("a.png")
    options = [
        "--prompt=What is it?",
        "--image=a.png",
        "--temperature=0",
        "--max-tokens=8",
        "--precision=fp32",
    ]
    sampled = json.loads(command("generate", "run", *options, "--json").stdout)["completion_ids"]
    with torch.no_grad():
        greedy = model.generate(
            **encoded(processor, PROMPT, [noise(0)], True), max_new_tokens=8, do_sample=False
        )
    assert sampled == greedy[0, -len(sampled) :].tolist()


def test_the_tower_cannot_be_trained_and_the_plan_counts_it(vlm):
    settings = recipe(model={"path": vlm("idefics3")})
    with pytest.raises(zrl.InputError, match="vision tower"):
        zrl.train("dpo", settings, data=twins(), overrides={"lora.targets": ["q_proj", "vision_model"]})
    with_images = zrl.plan(settings, method="dpo", data=twins())
    text = zrl.plan(settings, method="dpo", data=[{"prompt": asking("What is it?"), **ANSWERS}] * 4)
    assert with_images["vision_tower"]["host_bytes"] > text["vision_tower"]["host_bytes"] == 0


def test_a_job_on_the_server_reads_only_the_images_in_its_upload(vlm, monkeypatch):
    monkeypatch.setenv("ZRL_PYTHON", sys.executable)
    noise(0).save("secret.png")
    log = Path("server.log")
    arguments = [PROGRAM, "serve", vlm("idefics3"), "--listen=127.0.0.1:0"]
    with log.open("w") as stderr, subprocess.Popen(arguments, stderr=stderr) as server:
        try:
            wait_until(lambda: "ready for" in log.read_text() or server.poll() is not None)
            url = re.search(r"listening on (\S+),", log.read_text())[1]
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", timeout=PATIENCE)

            def job_on(image):
                write_lines("rows.jsonl", [{"prompt": PROMPT, "images": [image], **ANSWERS}])
                file = client.files.create(file=Path("rows.jsonl"), purpose="fine-tune")
                jobs = client.fine_tuning.jobs
                job = jobs.create(model=client.models.list().data[0].id, training_file=file.id)
                wait_until(lambda: jobs.retrieve(job.id).status in ("succeeded", "failed"))
                return jobs.retrieve(job.id)

            for path in (str(Path("secret.png").resolve()), "../../../secret.png"):
                assert "is a path" in job_on(path).error.message
            assert job_on(data_uri(noise(0))).status == "succeeded"
        finally:
            server.terminate()
            server.wait(PATIENCE)


def test_samples_keep_their_images_through_scoring_into_pairs(vlm):
    Path("rows").mkdir()
    for seed in range(2):
        noise(seed).save(f"rows/{seed}.png")
    write_lines("rows/prompts.jsonl", [{"prompt": "What?", "image": f"{seed}.png"} for seed in range(2)])
    samples = zrl.generate(vlm("idefics3"), data="rows/prompts.jsonl", samples=3, max_tokens=8)
    pairs = zrl.score(data=samples, rewards=lambda completions, **_: [*range(len(completions))], pairs=True)
    assert column(pairs, "images") == [[str(Path(f"rows/{seed}.png").resolve())] for seed in range(2)]
    assert len(zrl.logprobs(recipe(model={"path": vlm("idefics3")}), data=pairs)) == 2


def test_a_judge_sees_the_image_when_models_are_compared(vlm):
    rows = [{"prompt": "What?", "image": data_uri(noise(seed))} for seed in range(2)]
    with Judge() as judge:
        settings = {"generation": {"max_tokens": 8}}
        zrl.compare(vlm("idefics3"), vlm("idefics3", 1), data=rows, recipe=settings, rewards=judge.reward)
    sent = [request["messages"][1]["content"][0]["image_url"]["url"] for request in judge.requests]
    assert sorted(sent) == sorted(column(rows, "image") * 2)


def test_a_run_goes_on_with_other_ranks_and_without_its_cache(vlm):
    settings = recipe(model={"path": vlm("qwen3_vl")}, train={"batch_size": 2, "save_every": 1})
    whole = zrl.train("dpo", settings, data=twins(6), overrides={"output.dir": "whole"})
    first = zrl.train("dpo", settings, data=twins(6), overrides={"train.max_steps": 1}).metrics[0]
    resumed = zrl.train("dpo", settings, data=twins(6), ranks=2, overrides={"output.cache_dir": "new"})
    assert column(resumed.metrics, "loss") == pytest.approx(column(whole.metrics, "loss"), rel=1e-4)
    assert resumed.metrics[0]["seconds"] == first["seconds"]


def test_a_judge_is_sent_no_file_but_the_prompts_images():
    Path("notes.txt").write_text("private")
    rows = [{"prompt": "What?", "completion": text, "images": ["notes.txt"]} for text in ("A sky.", "No.")]
    with Judge() as judge:
        with pytest.raises(zrl.Error, match="not an image file"):
            zrl.score(data=rows, rewards=judge.reward)
        assert not judge.requests
        graded = zrl.score(data=rows, rewards=judge.reward, overrides={"data.columns.images": ""})
    assert column(graded, "reward") == [1, 0] and "image_url" not in json.dumps(judge.requests)
