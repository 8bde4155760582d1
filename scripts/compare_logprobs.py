"""Compares files that `zrl logprobs` wrote with what transformers computes in fp32, and prints JSON."""

import argparse
import csv
import json
from pathlib import Path
from typing import Any

import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

SIDES = ("chosen", "rejected")


def read(path: str) -> list[dict[str, str]]:
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@torch.no_grad()
def score(name: str, dtype: Any, rows: list[dict[str, str]]) -> list[float]:
    loader = AutoPeftModelForCausalLM if Path(name, "adapter_config.json").exists() else AutoModelForCausalLM
    model, tokenizer = loader.from_pretrained(name, dtype=dtype), AutoTokenizer.from_pretrained(name)
    sums = []
    for row in rows:
        prompt = [{"role": "user", "content": row["prompt"]}]
        start = len(tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"])
        for side in SIDES:
            completion = [{"role": "assistant", "content": row[side]}]
            ids = torch.tensor(tokenizer.apply_chat_template(prompt + completion)["input_ids"])
            logits = model(ids[None], logits_to_keep=len(ids) - start + 1).logits[0, :-1].float()
            # TRL also subtracts the logsumexp. On a CPU, log_softmax is about 1e-5 too high for each token,
            # which adds up.
            logprobs = logits.gather(1, ids[start:, None])[:, 0] - logits.logsumexp(-1)
            sums.append(logprobs.double().sum().item())
    return sums


def errors(sums: list[float], exact: list[float]) -> dict[str, float]:
    gaps = [abs(one - other) for one, other in zip(sums, exact, strict=True)]
    return {"answers": len(gaps), "max_error": max(gaps), "mean_error": sum(gaps) / len(gaps)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model, or an adapter that PEFT loads")
    parser.add_argument("data", help="a CSV file with the columns prompt, chosen and rejected")
    parser.add_argument("scores", nargs="+", help="CSV files from zrl logprobs")
    parser.add_argument("--bf16", action="store_true", help="also show the error of transformers' own bf16")
    args = parser.parse_args()
    rows = read(args.data)
    exact = score(args.model, torch.float32, rows)
    results = {
        path: errors([float(row[f"ref_{side}_logps"]) for row in read(path) for side in SIDES], exact)
        for path in args.scores
    }
    if args.bf16:
        results["transformers in bf16"] = errors(score(args.model, torch.bfloat16, rows), exact)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
