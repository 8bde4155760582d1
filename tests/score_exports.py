"""Prints how far transformers' log-probs are from those in FOLDER.jsonl, for each folder that is named.

A folder holds a model or an adapter, and FOLDER.rows has the tokens.
"""

import json
import sys
from pathlib import Path

import peft
import torch

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.oracle.families import loader  # noqa: E402
from tests.oracle.numbers import token_logprobs  # noqa: E402


def load(folder):
    if (folder / "adapter_config.json").exists():
        base = json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]
        return peft.PeftModel.from_pretrained(load(Path(base)), folder)
    kind = json.loads((folder / "config.json").read_text())["model_type"]
    model, facts = loader(kind).from_pretrained(folder, output_loading_info=True)
    assert not facts["missing_keys"] and not facts["unexpected_keys"], facts
    return model


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


errors = {}
for name in sys.argv[1:]:
    model = load(Path(name))
    with torch.no_grad():
        theirs = [
            token_logprobs(model, row["prompt_ids"], row["chosen_ids"]).sum() for row in lines(f"{name}.rows")
        ]
    ours = [row["ref_chosen_logps"] for row in lines(f"{name}.jsonl")]
    errors[name] = max(abs(one - float(other)) for one, other in zip(ours, theirs, strict=True))
print(json.dumps(errors))
