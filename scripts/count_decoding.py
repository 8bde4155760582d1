"""Counts the host's work in one decoding step on the simulated GPU, and the kernels of one layer in it.

A step decodes one token of eight samples, in bf16. A layer's share is the difference between models of three
and two layers. The script fails if a count exceeds its budget, or if the traffic grows with the context.
"""

import os
import tempfile
from collections import Counter
from pathlib import Path

from .count_launches import EXPERTS, HEADS, MLP_WIDTH, VOCABULARY, WIDTH, Layer, counts_of_lines
from .running import SIMULATED_ZRL, output_of, write_llama_config

SAMPLES = 8
# The first step is captured, the second is compared with its replay, and the third is only replayed.
TOKENS = 4
CONTEXTS = (40, 400)
MOST_GROWTH = 1.2
# These hold for a whole step, however deep the model is. A graph and a copy each count as a launch.
MOST_OF_THE_HOST: dict[str, float] = {"launches": 6, "waits": 1}
DELTA_NET = {
    "model_type": "qwen3_5_text",
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "full_attention_interval": 2,
}
LAYERS = [
    Layer("dense", {"launches": 16}),
    Layer("NF4", {"launches": 16}, {"model.quantize": "nf4"}),
    Layer("a window of 64", {"launches": 16}, config={"model_type": "mistral", "sliding_window": 64}),
    Layer("32 experts, 4 chosen", {"launches": 24}, config=EXPERTS),
    Layer("the same on an A100", {"launches": 24}, config=EXPERTS, major_capability=8),
    Layer("Gated DeltaNet", {"launches": 16}, config=DELTA_NET),
]


def last_step(layer: Layer, layers: int, context: int, scratch: Path) -> tuple[Counter[str], Counter[str]]:
    """Returns the counts of the host's own calls in a generation's last step, and those within its graph."""
    changes = {"head_dim": WIDTH // HEADS} | layer.config
    model = write_llama_config(scratch / "model", WIDTH, MLP_WIDTH, layers, HEADS, VOCABULARY, **changes)
    keys = layer.keys | {"model.init": "random", "model.tokenizer": "target/fixtures/tied"}
    options = [f"--samples={SAMPLES}", f"--max-tokens={TOKENS}", "--top-p=0.9", "--repetition-penalty=1.1"]
    options += ["--template=none", *(f"--set={key}={value}" for key, value in keys.items())]
    trace = scratch / "trace.txt"
    machine = os.environ | {"SIM_TRACE": str(trace), "SIM_GPUS": "1", "SIM_SM": str(layer.major_capability)}
    # The fixtures' tokenizer never merges these signs.
    output_of([SIMULATED_ZRL, "generate", str(model), f"--prompt={'^@' * (context // 2)}", *options], machine)

    # The first replay is followed by the eager step that it is compared with. Each step ends with a wait.
    text, wait = trace.read_text(), "sync copy 0\n"
    eager = text.split("graph replay 0\n")[1].split(wait)[0].splitlines()
    last = (text.rsplit(wait, 2)[1] + wait).splitlines()
    host = counts_of_lines(last)
    host["launches"] += sum(line.startswith(("graph ", "download ")) for line in last)
    return host, counts_of_lines(eager)


def main() -> None:
    print("Bytes are those of kernels other than matmuls and attention, at two lengths of context.")
    print(f"{'layer':22}{'kernels':>8}{'bytes':>9}{'longer':>9}{'launches of a step':>20}{'waits':>7}")
    faults = []
    for layer in LAYERS:
        of_a_layer = []
        for context in CONTEXTS:
            with tempfile.TemporaryDirectory() as scratch:
                _, shallow = last_step(layer, 2, context, Path(scratch))
                host, deep = last_step(layer, 3, context, Path(scratch))
            of_a_layer.append(deep - shallow)
        short, long = of_a_layer
        print(
            f"{layer.name:22}{long['launches']:8}{short['bytes']:9}{long['bytes']:9}"
            f"{host['launches']:20}{host['waits']:7}"
        )
        for counts, budget in [(long, layer.budget), (host, MOST_OF_THE_HOST)]:
            faults += [
                f"{layer.name}: over {most} {name}" for name, most in budget.items() if counts[name] > most
            ]
        if long["bytes"] > MOST_GROWTH * short["bytes"]:
            faults.append(f"{layer.name}: the bytes grow with the context")
    if faults:
        raise SystemExit("\n".join(faults))


if __name__ == "__main__":
    main()
