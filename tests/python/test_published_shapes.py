"""Trains on the simulated GPU at published hidden sizes and heads, which the fixtures' tiny models lack."""

import json
import math
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import tomllib
from scripts.running import SIMULATED_ZRL, steps_of
from scripts.shapes import HUB_NAMES, PUBLISHED, cut_down, save_config
from support import FIXTURES, MODEL, REPOSITORY
from transformers import LlamaConfig

SIMULATED_PROGRAM = Path(os.environ.get("ZRL_SIMULATED_BINARY", REPOSITORY / SIMULATED_ZRL))
# Gemma 4 31B takes the longest: half a minute on an idle core, and several times that on a busy one.
TIME_LIMIT = 280
RECIPES = sorted(path.stem for path in REPOSITORY.glob("recipes/*.toml"))
# The fixtures have the default config of every family but Llama. T5 is no decoder, and has a recipe.
DECODERS = sorted(json.loads((FIXTURES / "default-configs.json").read_text()).keys() - {"t5"} | {"llama"})
FAST_PATHS = {
    "joined matmuls",
    "RMSNorm kernels",
    "RoPE kernels",
    "SwiGLU and GeGLU kernels",
    "log-softmax kernels",
    "dequantisation kernels",
    "routing kernels",
    "grouped matmuls",
    "AdamW kernels",
    "paged attention kernels",
    "CUDA graphs",
    "cuDNN attention calls",
    "convolution and recurrence kernels",
    "chunked delta rule kernels",
    "attention kernels",
    "expert matmul kernels",
}
# These rows replace the sample data, whose longer rows would only cost time. A recipe's `data.eval` holds one
# row out.
ROWS = {
    "data/preferences.csv": "prompt,chosen,rejected\nHi,Yes,No\nHo,No,Yes\nHa,Yes,No\n",
    "data/feedback.csv": "prompt,completion,label\nHi,Yes,good\nHo,No,bad\nHa,Yes,good\n",
    "data/sums.csv": "prompt,answer\nHi,1\nHo,2\nHa,3\n",
    # A model with random weights has no vision tower, so these rows have no pictures.
    "data/shapes.csv": "prompt,chosen,rejected\nHi,One,Two\nHo,Two,One\n",
    "data/shapes-held-out.csv": "prompt,chosen,rejected\nHa,One,Two\n",
}


def zrl(*arguments):
    ended = subprocess.run(
        [SIMULATED_PROGRAM, *arguments], capture_output=True, text=True, timeout=TIME_LIMIT
    )
    assert ended.returncode == 0, ended.stderr
    return ended


def default_config(model_type):
    if model_type == "llama":
        return json.loads(LlamaConfig().to_json_string())
    config = json.loads((FIXTURES / "default-configs" / model_type / "config.json").read_text())
    if model_type == "qwen4_moe_text":
        # The default config has no n-gram embedding.
        config.update(ple_layer_ids=[1], eos_token_id=2)
    return config


def random_weights(section, config):
    save_config(cut_down(config), Path(section))
    return {f"{section}.path": section, f"{section}.init": "random", f"{section}.tokenizer": MODEL}


def assert_trains_with_all_fast_paths(method, recipe, keys):
    Path("data").mkdir(exist_ok=True)
    for file, rows in ROWS.items():
        Path(file).write_text(rows)
    keys = keys | {
        "train.device": "cuda",
        "train.precision": "bf16",
        "train.batch_size": 2,
        "train.max_steps": 1,
        "train.save_every": "never",
        "output.dir": "run",
    }
    ended = zrl(method, recipe, *(f"--set={key}={value}" for key, value in keys.items()))

    assert "warning:" not in ended.stderr
    assert set(json.loads(Path("run/run.json").read_text())["fast_paths"]) == FAST_PATHS
    (step,) = steps_of(Path("run"))
    assert math.isfinite(step["loss"])
    assert 0 < step["grad_norm"] < math.inf
    # pytest keeps each test's folder, and the exports together take gigabytes.
    shutil.rmtree("run")


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_trains_at_the_hidden_size_and_heads_of_its_model(name):
    *_, method, recipe = zrl("init", name).stdout.split()
    sections = tomllib.loads(Path(recipe).read_text())
    keys = {}
    for section in {"model", "teacher"} & sections.keys():
        keys |= random_weights(section, PUBLISHED[HUB_NAMES[sections[section]["path"]]])
    if method == "grpo":
        # Random weights get no sum right, and equal rewards give no gradient.
        keys["grpo.rewards"] = '[{ kind = "regex", pattern = "[a-z]$" }]'
    assert_trains_with_all_fast_paths(method, recipe, keys)


@pytest.mark.parametrize("model_type", DECODERS)
def test_a_family_trains_at_the_hidden_size_and_heads_of_its_default_config(model_type):
    # An adapter spares the simulator the update and the export of the weights, which the recipes cover.
    keys = {"data.train": "data/preferences.csv", "lora.rank": 8}
    keys |= random_weights("model", default_config(model_type))
    assert_trains_with_all_fast_paths("sft", os.devnull, keys)
