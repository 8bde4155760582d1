"""Fine-tunes a real T5 on translations with zrl and with transformers, and prints both losses.

zrl runs on two ranks, with three passes in a step, and evaluates and saves after every step.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from .running import ZRL, output_of, zrl_command

PREFIX, BATCH, RATE, TOLERANCE = "translate English to German: ", 6, 1e-4, 1e-4
SUBJECTS = {
    "The teacher": "Die Lehrerin",
    "My neighbour": "Mein Nachbar",
    "A small child": "Ein kleines Kind",
}
DEEDS = {
    "opens the window.": "öffnet das Fenster.",
    "is waiting for the last train to Cologne.": "wartet auf den letzten Zug nach Köln.",
    "has lost 3 keys!": "hat 3 Schlüssel verloren!",
    "likes bread, but not cheese.": "mag Brot, aber keinen Käse.",
    "sleeps. ": "schläft.\n",
    "crosses the wide street  slowly.": "überquert langsam die breite Straße.",
    "asks why.": "fragt, warum.",
    "reads the newspaper every morning.": "liest jeden Morgen die Zeitung.",
}
ROWS = [
    {"en": f"{who} {what}", "de": f"{wer} {was}"}
    for what, was in DEEDS.items()
    for who, wer in SUBJECTS.items()
]


def with_transformers(name: str, held_out: list[dict[str, str]]) -> list[float]:
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForSeq2SeqLM.from_pretrained(name).eval()
    adamw, losses = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0.0), []

    def loss_of(rows: list[dict[str, str]]) -> Any:
        sources, targets = [PREFIX + row["en"] for row in rows], [row["de"] for row in rows]
        inputs = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
        inputs["labels"][inputs["labels"] == tokenizer.pad_token_id] = -100
        return model(**inputs).loss

    for first in range(BATCH, len(ROWS), BATCH):
        loss = loss_of(ROWS[first : first + BATCH])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adamw.step()
        adamw.zero_grad()
        losses += [loss.item(), loss_of(held_out).item()]
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--zrl", default=ZRL)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name, rows in [("train", ROWS[BATCH:]), ("eval", ROWS[:BATCH])]:
            Path(scratch, f"{name}.jsonl").write_text(
                "\n".join(json.dumps({"translation": row}) for row in rows)
            )
        keys = {
            "model.path": args.model,
            "data.train": f"{scratch}/train.jsonl",
            "data.eval": f"{scratch}/eval.jsonl",
            "data.languages": '["en", "de"]',
            "data.source_prefix": json.dumps(PREFIX),
            "data.shuffle": False,
            "train.batch_size": BATCH,
            "train.micro_tokens": 1,
            "train.dropout": False,
            "train.precision": "fp32",
            "train.eval_every": 1,
            "train.save_every": 1,
            "optimizer.lr": RATE,
            "optimizer.schedule": "constant",
            "output.dir": f"{scratch}/run",
        }
        output_of(zrl_command(args.zrl, "sft", keys, "--ranks=2"))
        lines = map(json.loads, Path(scratch, "run/metrics.jsonl").read_text().splitlines())
        ours = [line.get("loss", line.get("eval_loss")) for line in lines]
    theirs = with_transformers(args.model, ROWS[:BATCH])
    error = max(abs(one - other) for one, other in zip(ours, theirs, strict=True))
    print(json.dumps({"zrl": ours, "transformers": theirs, "max_error": error}))
    if error > TOLERANCE:
        raise SystemExit("the losses differ")


if __name__ == "__main__":
    main()
