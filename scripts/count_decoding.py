"""Counts the launches, memory traffic and waits of one layer of one decoding step on the simulated GPU.

A step decodes one token of eight samples, in bf16. One layer's share is the difference between models of
three and two layers, and between completions of two lengths, so that loading, the prefill and sampling
cancel. The script fails if a count exceeds its budget, or if the traffic grows with the context.
"""

import json
import os
import tempfile
from collections import Counter
from pathlib import Path

from .count_launches import EXPERTS, HEADS, MLP_WIDTH, VOCABULARY, WIDTH, Layer, counts_of_trace
from .running import SIMULATED_ZRL, output_of, write_llama_config

SAMPLES = 8
CONTEXTS = (40, 400)
MOST_GROWTH = 1.2
LAYERS = [
    Layer("dense", {"launches": 16, "waits": 0}),
    Layer("NF4", {"launches": 16, "waits": 0}, {"model.quantize": "nf4"}),
    Layer(
        "a window of 64", {"launches": 16, "waits": 0}, config={"model_type": "mistral", "sliding_window": 64}
    ),
    Layer("32 experts, 4 chosen", {"waits": 0}, config=EXPERTS),
]


def trace_generation(layer: Layer, layers: int, context: int, tokens: int, scratch: Path) -> Counter[str]:
    changes = {"head_dim": WIDTH // HEADS} | layer.config
    model = write_llama_config(scratch / "model", WIDTH, MLP_WIDTH, layers, HEADS, VOCABULARY, **changes)
    keys = layer.keys | {"model.init": "random", "model.tokenizer": "target/fixtures/tied"}
    options = [f"--samples={SAMPLES}", f"--max-tokens={tokens}", "--top-p=0.9", "--template=none", "--json"]
    # The fixtures' tokenizer never merges these signs.
    command = [SIMULATED_ZRL, "generate", str(model), f"--prompt={'^@' * (context // 2)}", *options]
    trace = scratch / "trace.txt"
    machine = os.environ | {"SIM_TRACE": str(trace), "SIM_GPUS": "1"}
    printed = output_of([*command, *(f"--set={key}={value}" for key, value in keys.items())], machine)
    if any(json.loads(line)["finished"] for line in printed.splitlines()):
        raise SystemExit("a sample ended early, so the traces cannot be compared")
    return counts_of_trace(trace)


def count_step(layer: Layer, context: int) -> tuple[Counter[str], int]:
    """Returns the counts of one layer, and the waits of a whole step."""
    steps = {}
    with tempfile.TemporaryDirectory() as scratch:
        for layers in (2, 3):
            steps[layers] = trace_generation(layer, layers, context, 3, Path(scratch))
            steps[layers].subtract(trace_generation(layer, layers, context, 2, Path(scratch)))
    steps[3].subtract(steps[2])
    return steps[3], steps[2]["waits"]


def main() -> None:
    print("Bytes are those of kernels other than matmuls and attention, at two lengths of context.")
    print(f"{'layer':22}{'launches':>9}{'waits':>7}{'bytes':>9}{'longer':>9}{'waits of a step':>17}")
    faults = []
    for layer in LAYERS:
        (short, _), (long, waits) = (count_step(layer, context) for context in CONTEXTS)
        print(
            f"{layer.name:22}{long['launches']:9}{long['waits']:7}{short['bytes']:9}{long['bytes']:9}{waits:17}"
        )
        faults += [
            f"{layer.name}: over {most} {name}" for name, most in layer.budget.items() if long[name] > most
        ]
        if long["bytes"] > MOST_GROWTH * short["bytes"] or waits > 1:
            faults.append(f"{layer.name}: the bytes grow with the context, or a step waits more than once")
    if faults:
        raise SystemExit("\n".join(faults))


if __name__ == "__main__":
    main()
