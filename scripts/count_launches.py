"""Counts the launches, memory traffic and waits of one layer of one DPO pass on the simulated GPU.

A pass is the reference's forward and the policy's forward and backward, in bf16 and without recomputation.
One layer's share is the difference between models of three and two layers, and between steps of two passes
and one, so that loading, the head and the optimizer cancel. The script fails if a count exceeds its budget.
"""

import argparse
import json
import os
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from .running import SIMULATED_ZRL, Keys, output_of, write_llama_config, write_random_pairs, zrl_command

# These are Llama-3.1-8B's proportions.
WIDTH, MLP_WIDTH, HEADS = 256, 896, 4
VOCABULARY = 1000
PROMPT, COMPLETION = 128, 192
LAUNCHES = ("product", "attention", "other", "upload")
EXPERTS = {
    "model_type": "qwen3_moe",
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 64,
}
DELTA_NET = {
    "model_type": "qwen3_5_text",
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
MAMBA = {"model_type": "nemotron_h", "mamba_num_heads": 8, "n_groups": 1}
QWEN4 = {"model_type": "qwen4_text", "hc_lowrank": 40}
SOFT_CAPS = {"model_type": "gemma2", "query_pre_attn_scalar": 64}
# Even two heads are wider for this hidden size than those of any Gemma 4.
WIDE_HEADS = {
    "model_type": "gemma4_text",
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 0,
}
GPT_OSS = {"model_type": "gpt_oss", "num_local_experts": 8, "intermediate_size": WIDTH}
FUSED: dict[str, float] = {"launches": 130, "bytes": 450, "waits": 0}
# Rows of any length have the same budget, which leaves no room for a launch with each further chunk.
DELTA_LAUNCHES = {"launches": 77}


@dataclass
class Layer:
    name: str
    budget: dict[str, float]
    keys: Keys = field(default_factory=dict)
    config: Keys = field(default_factory=dict)
    major_capability: int = 9
    # The entry of `layer_types` that all layers have.
    kind: str | None = None
    completion: int = COMPLETION


LAYERS = [
    Layer("dense", {"launches": 55, "bytes": 240, "waits": 0}),
    Layer("LoRA of rank 8", {"launches": 65, "waits": 0}, {"lora.rank": 8}),
    Layer(
        "NF4 with LoRA of rank 8",
        {"launches": 80, "bytes": 360, "waits": 0},
        {"model.quantize": "nf4", "lora.rank": 8},
    ),
    Layer("32 experts, 4 chosen", {"launches": 130, "waits": 0}, config=EXPERTS),
    Layer("the same on an A100", {"launches": 130, "waits": 0}, config=EXPERTS, major_capability=8),
    Layer("DeltaNet", FUSED | DELTA_LAUNCHES, config=DELTA_NET, kind="linear_attention"),
    Layer(
        "the same on longer rows",
        FUSED | DELTA_LAUNCHES,
        config=DELTA_NET,
        kind="linear_attention",
        completion=3 * COMPLETION,
    ),
    Layer("Mamba-2, with no MLP", {"launches": 130, "waits": 0}, config=MAMBA, kind="linear_attention"),
    Layer("Qwen4's DeltaNet layer", {"waits": 0}, config=DELTA_NET | QWEN4, kind="linear_attention"),
    Layer("soft-capped attention", FUSED, config=SOFT_CAPS),
    Layer("heads of 512", FUSED, config=WIDE_HEADS, kind="full_attention"),
    Layer("gpt-oss", FUSED, config=GPT_OSS),
]


def trace_step(layer: Layer, kernels: str, layers: int, passes: int, scratch: Path) -> Counter[str]:
    """Returns the counts of a whole run of one step."""
    model = write_llama_config(scratch / "model", WIDTH, MLP_WIDTH, layers, HEADS, VOCABULARY)
    config = json.loads((model / "config.json").read_text()) | {"head_dim": WIDTH // HEADS} | layer.config
    if layer.kind:
        config["layer_types"] = layers * [layer.kind]
    (model / "config.json").write_text(json.dumps(config))
    keys = layer.keys | {
        "model.path": model,
        "model.init": "random",
        "model.tokenizer": "target/fixtures/tied",
        "reference.cache": False,
        # zrl adds the end token to each completion.
        "data.train": write_random_pairs(scratch / "rows.csv", passes, PROMPT, layer.completion - 1),
        "data.template": "none",
        "train.batch_size": passes,
        "train.micro_tokens": PROMPT + 2 * layer.completion,
        "train.precision": "bf16",
        "train.recompute": False,
        "train.kernels": kernels,
        "train.save_every": "never",
        "output.dir": scratch / "run",
        "output.cache_dir": scratch / "cache",
    }
    trace = scratch / "trace.txt"
    machine = {"SIM_TRACE": str(trace), "SIM_SM": str(layer.major_capability), "SIM_GPUS": "1"}
    output_of(zrl_command(SIMULATED_ZRL, "dpo", keys, "--overwrite"), os.environ | machine)
    return counts_of_trace(trace)


def counts_of_trace(trace: Path) -> Counter[str]:
    return counts_of_lines(trace.read_text().splitlines())


def counts_of_lines(lines: list[str]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for line in lines:
        kind, _, size = line.split()
        counts.update(launches=kind in LAUNCHES, bytes=int(size) * (kind == "other"), waits=kind == "sync")
    return counts


def count_layer(layer: Layer, kernels: str) -> dict[str, float]:
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for layers, passes, sign in [(3, 2, 1), (2, 2, -1), (3, 1, -1), (2, 1, 1)]:
            for name, count in trace_step(layer, kernels, layers, passes, Path(scratch)).items():
                counts[name] += sign * count
    return dict(counts) | {"bytes": counts["bytes"] / (PROMPT + 2 * layer.completion) / WIDTH}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", nargs="+", default=["auto", "libtorch"], help="values of train.kernels")
    options = parser.parse_args()

    print("Bytes are those of kernels other than matmuls and attention, for each token and unit of width.")
    print(f"{'layer':26}{'kernels':10}{'launches':>9}{'bytes':>7}{'waits':>7}")
    exceeded = []
    for layer in LAYERS:
        for kernels in options.kernels:
            counts = count_layer(layer, kernels)
            print(
                f"{layer.name:26}{kernels:10}{counts['launches']:9}{counts['bytes']:7.0f}{counts['waits']:7}"
            )
            budget = layer.budget if kernels == "auto" else {}
            exceeded += [
                f"{layer.name}: over {most} {name}" for name, most in budget.items() if counts[name] > most
            ]
    if exceeded:
        raise SystemExit("\n".join(exceeded))


if __name__ == "__main__":
    main()
