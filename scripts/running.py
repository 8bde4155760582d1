"""Starts zrl and reads what it wrote, for the scripts that measure it."""

import csv
import json
import os
import random
import subprocess
from pathlib import Path
from typing import Any

ZRL = "target/release/zrl"
SIMULATED_ZRL = "target/sim/zrl"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Keys = dict[str, Any]


def zrl_command(zrl: str, command: str, keys: Keys, *options: str) -> list[str]:
    """Returns a command that has an empty recipe, and sets every key on the command line."""
    text = {key: json.dumps(value) if isinstance(value, bool) else value for key, value in keys.items()}
    return [zrl, command, os.devnull, *options, *(f"--set={key}={value}" for key, value in text.items())]


def output_of(command: list[str], environment: dict[str, str] | None = None) -> str:
    ended = subprocess.run(command, capture_output=True, text=True, env=environment)
    if ended.returncode:
        raise SystemExit(f"{' '.join(command)}\n{ended.stdout}{ended.stderr}")
    return ended.stdout


def steps_of(run: Path) -> list[dict[str, Any]]:
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if "seconds" in line]


def peak_bytes(run: Path, kind: str = "host_bytes") -> int:
    """Returns the peak memory of the rank that took the most."""
    return max(rank[kind] for rank in json.loads((run / "run.json").read_text())["peak_memory"])


def write_random_pairs(path: Path, pairs: int, prompt: int, completion: int) -> Path:
    """Writes pairs with this many tokens. The fixtures' tokenizer never merges these signs."""
    draw = random.Random(0)

    def text(first: str, length: int) -> str:
        return first + "".join(draw.choices("^@#%&|", k=length - 1))

    # The completions differ from their first token on, so that a pack shares only the prompt.
    rows = [[text("#", prompt), text("^", completion), text("@", completion)] for _ in range(pairs)]
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([["prompt", "chosen", "rejected"], *rows])
    return path


def write_llama_config(
    folder: Path, width: int, mlp_width: int, layers: int, heads: int, vocabulary: int, **changes: object
) -> Path:
    """Writes a model with no weights, for `model.init = "random"`. Four query heads share a key head."""
    config: Keys = dict(
        model_type="llama",
        hidden_size=width,
        intermediate_size=mlp_width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        vocab_size=vocabulary,
        tie_word_embeddings=False,
    )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def random_model(
    folder: Path, width: int, mlp_width: int, layers: int, heads: int, **changes: object
) -> Keys:
    """Returns the keys of a model with random weights and SmolLM2's tokenizer."""
    write_llama_config(folder, width, mlp_width, layers, heads, 49152, **changes)
    return {"model.path": folder, "model.init": "random", "model.tokenizer": MODEL}
