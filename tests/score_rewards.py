"""Prints transformers' mean margin on rows.jsonl, for each reward model or adapter that is named."""

import json
import sys
from pathlib import Path

import peft
import torch
from transformers import AutoModelForSequenceClassification as Classifier


def load(folder):
    if (folder / "adapter_config.json").exists():
        base = json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]
        return peft.PeftModel.from_pretrained(
            Classifier.from_pretrained(base, num_labels=1, pad_token_id=2), folder
        )
    model, facts = Classifier.from_pretrained(folder, output_loading_info=True)
    assert not facts["missing_keys"] and not facts["unexpected_keys"], facts
    return model


@torch.no_grad()
def margin(model, row):
    chosen, rejected = (
        model(torch.tensor([row["prompt_ids"] + row[side]])).logits for side in ("chosen_ids", "rejected_ids")
    )
    return float(chosen - rejected)


rows = [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()]
models = [load(Path(name)) for name in sys.argv[1:]]
print(json.dumps([sum(margin(model, row) for row in rows) / len(rows) for model in models]))
