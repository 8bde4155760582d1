"""LoRA on mixtures of experts, against what PEFT adapts, loads and merges."""

import json
import re
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file, save_file
from support import FIXTURES, command, pairs, recipe, write_lines, write_recipe
from transformers import AutoModelForCausalLM

SEVEN_NAMES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
TOKENS = torch.arange(5, 45)[None]


def base(family):
    return AutoModelForCausalLM.from_pretrained(FIXTURES / family, dtype=torch.float32)


def write_run(family, **sections):
    write_lines("pairs.jsonl", pairs())
    model = {"path": str(FIXTURES / family)} | sections.pop("model", {})
    write_recipe("r.toml", recipe(model=model, data={"train": "pairs.jsonl"}, **sections))


def assert_merges_to(adapter, family, expected):
    command("export", adapter, "--merge", "--base", str(FIXTURES / family), "--output", "merged")
    merged = AutoModelForCausalLM.from_pretrained("merged", dtype=torch.float32)(TOKENS).logits
    torch.testing.assert_close(merged, expected(TOKENS).logits, atol=2e-4, rtol=1e-4)
    assert (merged - base(family)(TOKENS).logits).abs().max() > 1e-2


@pytest.mark.parametrize(
    "family, targets", [("glm4-moe", "all-linear"), ("qwen3-moe", SEVEN_NAMES), ("mixtral", "all-linear")]
)
def test_targets_choose_what_peft_adapts_and_peft_loads_the_result(family, targets):
    write_run(family, lora={"rank": 3, "alpha": 5, "targets": targets}, optimizer={"lr": 0.02})
    command("sft", "r.toml", "--set", "train.max_steps=2")
    ours = load_file("run/model/adapter_model.safetensors")
    theirs = get_peft_model(base(family), LoraConfig(r=3, lora_alpha=5, target_modules=targets))
    shapes = {name: tensor.shape for name, tensor in get_peft_model_state_dict(theirs).items()}
    assert {name: tensor.shape for name, tensor in ours.items()} == shapes
    assert all(tensor.any() for tensor in ours.values())
    assert_merges_to("run/model", family, PeftModel.from_pretrained(base(family), "run/model"))


@pytest.mark.parametrize("family", ["glm4-moe", "qwen3-moe"])
def test_an_adapter_of_peft_with_routers_has_pefts_gradients(family):
    torch.manual_seed(0)
    config = LoraConfig(r=3, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(base(family), config)
    model.save_pretrained("adapter")
    assert_merges_to("adapter", family, model)

    write_run(family, model={"adapter": "adapter"}, train={"max_steps": 1, "batch_size": len(pairs())})
    rows = [
        json.loads(line) for line in command("data", "r.toml", "--for", "sft", "--json").stdout.splitlines()
    ]
    command("sft", "r.toml")
    loss = 0
    for row in rows:
        logits = model(torch.tensor([row["prompt_ids"] + row["completion_ids"]])).logits[0]
        targets = torch.tensor(row["completion_ids"])
        loss += torch.nn.functional.cross_entropy(logits[-len(targets) - 1 : -1], targets, reduction="sum")
    loss /= sum(len(row["completion_ids"]) for row in rows)
    loss.backward()
    norm = torch.stack([each.grad.norm() for each in model.parameters() if each.grad is not None]).norm()
    step = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[0])
    assert (step["loss"], step["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)


@pytest.mark.parametrize("family, rslora", [("qwen3-moe", False), ("mixtral", True)])
def test_an_adapter_with_an_update_for_each_expert_merges(family, rslora):
    torch.manual_seed(0)
    stored = {
        name: tensor
        for file in (FIXTURES / family).glob("*.safetensors")
        for name, tensor in load_file(file).items()
    }
    updates = {}
    for name, weight in stored.items():
        if re.search(r"\.(experts\.\d+\.\w+|gate|q_proj)\.weight", name):
            down, up = 0.2 * torch.randn(2, weight.shape[1]), 0.2 * torch.randn(weight.shape[0], 2)
            module = "base_model.model." + name.removesuffix(".weight")
            updates |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
            stored[name] = weight + 3 / (2**0.5 if rslora else 2) * up @ down
    assert any(".experts.1." in name for name in updates)
    config = LoraConfig(r=2, lora_alpha=3, lora_dropout=0.05, use_rslora=rslora, target_modules=["q_proj"])
    config.save_pretrained("adapter")
    save_file(updates, "adapter/adapter_model.safetensors")
    base(family).config.save_pretrained("expected")
    save_file(stored, "expected/model.safetensors")
    assert_merges_to("adapter", family, AutoModelForCausalLM.from_pretrained("expected", dtype=torch.float32))
