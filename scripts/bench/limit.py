"""Computes a workload's speed limit: the matmuls that it needs, at the best rate that torch reaches here."""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from ..running import output_of, zrl_command
from .sides import Workload, keys_of


def matmul_rate(precision: str) -> float:
    """Returns torch's best matmul rate, in FLOP/s.

    The rate is measured in a process of its own, since a child's peak memory is never less than its parent's.
    """
    return float(subprocess.check_output([sys.executable, "-m", "scripts.bench.limit", precision]))


def best_rate(precision: str) -> float:
    import torch

    def rate(matmul: Any, left: Any, right: Any) -> float:
        began = time.perf_counter()
        matmul(left, right)
        return 2 * 2048**3 / (time.perf_counter() - began)

    left, right = torch.randn(2, 2048, 2048).to(torch.bfloat16 if precision == "bf16" else torch.float32)
    ways = [(torch.mm, left, right), (torch.nn.functional.linear, left.to_mkldnn(), right.to_mkldnn())]
    return max(rate(*way) for way in ways for _ in range(8))


def needed_flops(zrl: str, work: Workload, scratch: Path) -> float:
    """Returns the floating-point operations that the timed rows need.

    A prefix that a step's rows share counts once, and the head counts only where it scores a token.
    """
    folder = Path(work.model)
    config = json.loads(
        Path(
            folder / "config.json" if folder.is_dir() else hf_hub_download(work.model, "config.json")
        ).read_text()
    )
    width, layers, heads = config["hidden_size"], config["num_hidden_layers"], config["num_attention_heads"]
    head_width = config.get("head_dim") or width // heads
    in_attention = 2 * width * head_width * (heads + config["num_key_value_heads"])
    in_layers = layers * 3 * width * config["intermediate_size"]
    if recurrent := (config.get("layer_types") or []).count("linear_attention"):
        # Qwen3.5 gates its attention, and a Gated DeltaNet layer multiplies a token by its state three times.
        key_width = config["linear_key_head_dim"]
        values = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        in_attention += width * heads * head_width
        in_layers += recurrent * (
            width * (2 * config["linear_num_key_heads"] * key_width + 3 * values) + 3 * key_width * values
        )
        layers -= recurrent
    in_layers += layers * in_attention

    reader = "--for=sft" if work.command == "sft" else "--for=dpo"
    rows = [
        json.loads(line)
        for line in output_of(zrl_command(zrl, "data", keys_of(work, scratch), "--json", reader)).splitlines()
    ]
    rows, tokens, scored, keys = rows[-work.timed_rows() :], 0, 0, 0
    for first in range(0, len(rows), work.batch):
        places: dict[tuple[int, int], int] = {}
        predicting = set()
        for row in rows[first : first + work.batch]:
            for completion in (
                ids for name, ids in row.items() if name.endswith("_ids") and name != "prompt_ids"
            ):
                place = -1
                for position, token in enumerate(row["prompt_ids"] + completion[:-1], 1):
                    keys += position * ((place, token) not in places)
                    place = places.setdefault((place, token), len(places))
                    predicting |= {place} if position >= len(row["prompt_ids"]) else set()
        tokens, scored = tokens + len(places), scored + len(predicting)

    # A backward pass takes two matmuls for each one of the forward pass, or one where the weights are frozen.
    with_keys = {"logprobs": 1, "sft": 3, "dpo": 4}[work.command]
    with_weights = with_keys - (work.lora > 0)
    weights = tokens * in_layers + scored * width * config["vocab_size"]
    return float(2 * with_weights * weights + 4 * with_keys * keys * layers * heads * head_width)


if __name__ == "__main__":
    print(best_rate(sys.argv[1]))
