"""Log-probs, gradients and greedy tokens of rows with images, against transformers."""

import pytest
import torch
from support import PROGRAM, REPOSITORY, assistant, column, distance, recipe, user
from tiny_vlms import FAMILIES, asking, encoded, load, logprobs_of, noise

import zrl

SIMULATOR = REPOSITORY / "target/sim/zrl"
# With these settings Adam's first update is -g / (1 + |g|), from which the gradient g can be read.
READABLE = {"lr": 1.0, "epsilon": 1.0, "clip": 1e9, "weight_decay": 0.0}


def rows():
    """The first two differ only in their image, and the third only in its question from the first."""
    prompts = [
        (asking(None, "What is it?"), [noise(0)]),
        (asking(None, "What is it?"), [noise(1)]),
        (asking(None, "What colour has it?"), [noise(0)]),
        (user("No picture here."), []),
        (asking("Is ", None, " like ", None, "?"), [noise(2, (9, 23)), noise(0)]),
        ([*user("Hi."), *assistant("Hello."), *asking(None, None, "Twice?")], [noise(3), noise(3)]),
    ]
    answers = {"chosen": assistant("A red sky."), "rejected": assistant("I do not know.")}
    return [{"prompt": prompt, "images": images, **answers} for prompt, images in prompts]


def gradients(before, after):
    changed = dict(load(after)[0].named_parameters())
    updates = {name: own.detach() - changed[name].detach() for name, own in before.named_parameters()}
    return {name: update / (1 - update.abs()) for name, update in updates.items()}


def is_frozen(name):
    is_language_model = any(part in name for part in ("language_model", "text_model", "lm_head"))
    return not is_language_model or "ngram_embedding" in name


def assert_same_gradients(model, folder):
    found = gradients(model, folder)
    largest = max(own.grad.abs().max() for own in model.parameters() if own.grad is not None)
    for name, own in model.named_parameters():
        expected = torch.zeros_like(own) if own.grad is None or is_frozen(name) else own.grad
        assert (found[name] - expected).abs().max() <= 1e-4 * largest, name


@pytest.mark.parametrize("family", FAMILIES)
def test_dpo_and_greedy_sampling_agree_with_transformers(family, vlm, monkeypatch):
    model, processor = load(vlm(family))
    sums = torch.stack(
        [
            torch.stack([logprobs_of(model, processor, row, side).sum() for side in ("chosen", "rejected")])
            for row in rows()
        ]
    )
    assert abs(sums[0, 0] - sums[1, 0]) > 1e-2
    margins = sums[:, 0] - sums[:, 1]
    (-torch.nn.functional.logsigmoid(0.1 * (margins - margins.detach()))).mean().backward()
    greedy = []
    for row in rows():
        inputs = encoded(processor, row["prompt"], row["images"], True)
        ids = model.generate(**inputs, max_new_tokens=12, do_sample=False)
        greedy.append(ids[0, inputs["input_ids"].shape[1] :].tolist())

    for program, ranks in [(PROGRAM, 1), (PROGRAM, 3), (SIMULATOR, 1)]:
        monkeypatch.setenv("ZRL_BINARY", str(program))
        settings = recipe(
            model={"path": vlm(family)},
            reference={"cache": False},
            train={"batch_size": 6, "max_steps": 1},
            optimizer=READABLE,
            output={"dir": f"{program.parent.name}-{ranks}"},
        )
        scored = zrl.logprobs(settings, data=rows(), ranks=ranks)
        for index, side in enumerate(("chosen", "rejected")):
            assert column(scored, f"ref_{side}_logps") == pytest.approx(sums[:, index].tolist(), rel=1e-5)
        assert_same_gradients(model, zrl.train("dpo", settings, data=rows(), ranks=ranks).model)
        sampled = zrl.generate(
            vlm(family), data=rows(), max_tokens=12, temperature=0, precision="fp32", ranks=ranks
        )
        assert column(sampled, "completion_ids") == greedy


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_an_image_in_a_later_turn_is_context_even_with_recomputation_and_tiles(family, vlm):
    messages = [
        *asking(None, "What?"),
        *assistant("A sky."),
        *asking("And ", None, "?"),
        *assistant("A sea."),
    ]
    images = [noise(0), noise(1, (12, 20))]
    model, processor = load(vlm(family))
    turns = [
        {"prompt": messages[:end], "turn": messages[end : end + 1], "images": images[:count]}
        for end, count in [(1, 1), (3, 2)]
    ]
    (-torch.cat([logprobs_of(model, processor, turn, "turn") for turn in turns]).mean()).backward()
    settings = recipe(
        model={"path": vlm(family)},
        train={"max_steps": 1, "recompute": True, "tile_tokens": 16},
        optimizer=READABLE,
    )
    assert_same_gradients(
        model, zrl.train("sft", settings, data=[{"messages": messages, "images": images}]).model
    )


@pytest.mark.parametrize("family", ["qwen3_5", "qwen4", "gemma3", "gemma4"])
def test_the_simulated_gpus_kernels_in_bf16_stay_near_fp32(family, vlm, monkeypatch):
    exact = zrl.logprobs(recipe(model={"path": vlm(family)}), data=rows())
    monkeypatch.setenv("ZRL_BINARY", str(SIMULATOR))
    settings = recipe(model={"path": vlm(family)}, train={"precision": "bf16"}, lora={"rank": 8})
    rounded = zrl.logprobs(settings, data=rows())
    assert column(rounded, "ref_chosen_logps") == pytest.approx(column(exact, "ref_chosen_logps"), rel=0.01)
    run = zrl.train("grpo", settings, data=rows(), rewards={"kind": "regex", "pattern": "e"})
    assert max(column(run.metrics, "sampling/sampling_logp_difference/mean")) < 0.05


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_ranks_that_share_a_pack_may_each_have_a_part_of_an_image(family, vlm):
    def trained(ranks):
        settings = recipe(
            model={"path": vlm(family)},
            train={"batch_size": 6, "max_steps": 1, "context_ranks": ranks},
            optimizer=READABLE,
            output={"dir": f"on-{ranks}"},
        )
        return zrl.train("dpo", settings, data=rows(), ranks=ranks).model

    assert distance(trained(3), trained(1)) < 1e-5
