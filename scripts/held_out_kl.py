"""Measures a student's reverse KL from its teacher before and after a run of `zrl distill`.

Each student samples a completion for every held-out prompt. transformers then computes the KL over the whole
vocabulary, averaged over each completion. The standard error is that of the difference, over the prompts.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from .running import ZRL, output_of


def load(path: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).requires_grad_(False)


def divergences(path: str, teacher: Any, rows: list[dict[str, Any]], max_tokens: int) -> list[float]:
    with tempfile.TemporaryDirectory() as scratch:
        prompts, samples = Path(scratch, "prompts.jsonl"), Path(scratch, "samples.jsonl")
        prompts.write_text("".join(f"{json.dumps(row['columns'])}\n" for row in rows))
        output_of(
            [ZRL, "generate", path, f"--input={prompts}", f"--output={samples}", f"--max-tokens={max_tokens}"]
        )
        completions = [json.loads(line)["completion_ids"] for line in samples.read_text().splitlines()]

    student = load(path)
    values = []
    for row, completion in zip(rows, completions, strict=True):
        tokens = torch.tensor([row["prompt_ids"] + completion[:-1]])
        own, taught = (
            model(tokens, logits_to_keep=len(completion)).logits.log_softmax(2)
            for model in (student, teacher)
        )
        values.append((own.exp() * (own - taught)).sum(2).mean().item())
    return values


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("run", type=Path, help="the run's output folder")
    args = parser.parse_args()
    recipe = json.loads((args.run / "run.json").read_text())["recipe"]
    rows = list(map(json.loads, output_of([ZRL, "data", args.recipe, "--held-out", "--json"]).splitlines()))
    teacher = load(recipe["teacher"]["path"])
    before, after = (
        divergences(path, teacher, rows, recipe["generation"]["max_tokens"])
        for path in (recipe["model"]["path"], str(args.run / "model"))
    )
    error = stdev(one - other for one, other in zip(before, after, strict=True)) / len(rows) ** 0.5
    print(
        f"{len(rows)} prompts: {mean(before):.4f} before, {mean(after):.4f} after, standard error {error:.4f}"
    )


if __name__ == "__main__":
    main()
