"""DPO in plain transformers, two pairs at a time. It prints the steps' seconds and the peak memory."""

import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch

PAIRS_IN_A_PASS = 2
SIDES = ("chosen_ids", "rejected_ids")


class Adapted(torch.nn.Module):
    def __init__(self, base: Any, rank: int) -> None:
        super().__init__()
        self.base, self.is_on = base, True
        self.down = torch.nn.Linear(base.in_features, rank, bias=False)
        self.up = torch.nn.Linear(rank, base.out_features, bias=False)
        torch.nn.init.zeros_(self.up.weight)

    def forward(self, inputs: Any) -> Any:
        return self.base(inputs) + 2 * self.up(self.down(inputs)) if self.is_on else self.base(inputs)


def adapt(model: Any, rank: int) -> list[Adapted]:
    model.requires_grad_(False)
    linear = [name for name, _ in model.named_modules() if name.endswith("_proj")]
    for name in linear:
        model.set_submodule(name, Adapted(model.get_submodule(name), rank))
    return [model.get_submodule(name) for name in linear]


def margins(model: Any, rows: list[dict[str, Any]]) -> Any:
    """Each pair's chosen log-prob less its rejected one. Padding comes last, so no mask is needed."""
    sequences = [torch.tensor(row["prompt_ids"] + row[side]) for row in rows for side in SIDES]
    ids = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True)
    logits = model(ids, use_cache=False).logits[:, :-1]
    tokens = -torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="none"
    ).view(len(ids), -1)
    sums = [
        tokens[index, len(rows[index // 2]["prompt_ids"]) - 1 : len(own) - 1].sum()
        for index, own in enumerate(sequences)
    ]
    return torch.stack(sums[::2]) - torch.stack(sums[1::2])


def peak_bytes() -> int:
    if torch.cuda.is_available():
        return int(torch.cuda.max_memory_reserved())
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def main() -> None:
    try:
        import transformers
    except ImportError:
        sys.path.insert(0, "site")
        import transformers

    scratch, batch, rank = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    on_gpu = torch.cuda.is_available()
    device, narrow = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    torch.set_default_device(device)
    config = transformers.AutoConfig.from_pretrained(scratch / "model")
    reference = transformers.AutoModelForCausalLM.from_config(config, dtype=narrow)
    adapters = adapt(reference, rank) if rank else []
    policy = reference if rank else transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    adamw = torch.optim.AdamW(
        [values for values in policy.parameters() if values.requires_grad], 1e-6, fused=True
    )

    rows, seconds = [json.loads(line) for line in (scratch / "rows.jsonl").read_text().splitlines()], []
    for start in range(0, len(rows), batch):
        began = time.perf_counter()
        for first in range(start, start + batch, PAIRS_IN_A_PASS):
            results = []
            for model, learns in [(reference, False), (policy, True)]:
                for adapter in adapters:
                    adapter.is_on = learns
                with torch.autocast(device, torch.bfloat16, enabled=on_gpu), torch.set_grad_enabled(learns):
                    results.append(margins(model, rows[first : first + PAIRS_IN_A_PASS]))
            (-torch.nn.functional.logsigmoid(0.1 * (results[1] - results[0])).sum() / batch).backward()
        norm = torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        adamw.step()
        adamw.zero_grad()
        # Reading a value waits for the device.
        norm.item()
        seconds.append(time.perf_counter() - began)
    print(json.dumps([seconds, peak_bytes()]))


if __name__ == "__main__":
    main()
