"""Times a step of DPO on one device with random weights, in zrl and in plain transformers."""

import csv
import json
import random
import sys
import time
from pathlib import Path
from typing import Any

import torch

from ..running import Keys, output_of, peak_bytes, steps_of, write_llama_config, zrl_command

LORA_RANK = 16
STEPS, BATCH = 4, 8
# Width, MLP width, layers, heads and vocabulary, and the characters in a prompt and in an answer.
LLAMA_8B, LARGE_ROWS = (4096, 14336, 32, 32, 128256), (250, 370)
SMALL, SMALL_ROWS = (256, 896, 8, 4, 4000), (20, 30)


def write_rows(path: Path, prompt: int, answer: int) -> Path:
    """These signs never merge, so each is a token."""
    draw = random.Random(0)
    rows = [
        ["".join(draw.choices("^@#%&|", k=k)) for k in (prompt, answer, answer)] for _ in range(STEPS * BATCH)
    ]
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([["prompt", "chosen", "rejected"], *rows])
    return path


def useful_flops(shape: tuple[int, ...], rows: list[dict[str, Any]], has_lora: bool) -> float:
    """Of a step: the policy forward and backward and the reference forward, with each prompt once."""
    width, mlp_width, layers, _, vocabulary = shape
    total = 0.0
    for row in rows:
        prompt, answers = len(row["prompt_ids"]), [len(row[side]) for side in ("chosen_ids", "rejected_ids")]
        weights = (prompt + sum(answers)) * layers * width * (2.5 * width + 3 * mlp_width) + sum(
            answers
        ) * width * vocabulary
        keys = prompt**2 / 2 + sum(answer * (prompt + answer / 2) for answer in answers)
        total += (6 if has_lora else 8) * weights + 16 * layers * width * keys
    return total / STEPS


def product_rate(on_gpu: bool) -> float:
    side, kind, device = (8192, torch.bfloat16, "cuda") if on_gpu else (1024, torch.float32, "cpu")
    matrix = torch.randn(side, side, dtype=kind, device=device)
    (matrix @ matrix)[0, 0].item()
    began = time.perf_counter()
    for _ in range(20):
        product = matrix @ matrix
    product[0, 0].item()
    return 20 * 2 * side**3 / (time.perf_counter() - began)


def compare(zrl: str, on_gpu: bool, scratch: Path) -> bool:
    whole, sizes = (LLAMA_8B, LARGE_ROWS) if on_gpu else (SMALL, SMALL_ROWS)
    data, rate = write_rows(scratch / "rows.csv", *sizes), product_rate(on_gpu)
    print(f"  MFU is against {rate / 1e12:.2f} TFLOP/s, measured on a large product", flush=True)
    # Plain transformers cannot train all 32 layers on one GPU.
    for has_lora, layers in [(True, whole[2]), (False, whole[2] // 8)]:
        shape, run = (*whole[:2], layers, *whole[3:]), scratch / "speed"
        keys: Keys = {
            "model.path": write_llama_config(scratch / "model", *shape),
            "model.init": "random",
            "model.tokenizer": "fixtures/tied",
            "reference.cache": False,
            "data.train": data,
            "data.template": "none",
            "data.shuffle": False,
            "train.batch_size": BATCH,
            "train.precision": "bf16" if on_gpu else "fp32",
            "train.save_every": "never",
            "output.dir": run,
            "output.cache_dir": scratch / "cache",
        } | ({"lora.rank": LORA_RANK} if has_lora else {})
        (scratch / "rows.jsonl").write_text(output_of(zrl_command(zrl, "data", keys, "--json")))
        rows = [json.loads(line) for line in (scratch / "rows.jsonl").read_text().splitlines()]
        tokens = sum(len(ids) for row in rows for name, ids in row.items() if name != "row") / STEPS
        flops = useful_flops(shape, rows, has_lora)

        output_of(zrl_command(zrl, "dpo", keys, "--ranks=1", "--overwrite"))
        results = {
            "zrl": (
                [step["seconds"] for step in steps_of(run)],
                peak_bytes(run, "device_bytes" if on_gpu else "host_bytes"),
            )
        }
        plain = [
            sys.executable,
            "-m",
            "scripts.gpu_check.plain",
            str(scratch),
            str(BATCH),
            str(LORA_RANK * has_lora),
        ]
        try:
            results["transformers"] = json.loads(output_of(plain))
        finally:
            kind = "LoRA" if has_lora else "full"
            print(f"  {kind} DPO, {layers} layers of width {shape[0]}, {tokens:.0f} tokens a step")
            for name, (seconds, peak) in results.items():
                mean = sum(seconds[1:]) / len(seconds[1:])
                speed = f"{tokens / mean:9.0f} tokens/s, MFU {flops / mean / rate:4.0%}"
                print(f"    {name:13}{speed}, peak {peak / 2**30:.1f} GiB", flush=True)
    return True
