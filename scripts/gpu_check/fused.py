"""Times each of zrl's fused kernels against libtorch's operators, and against a plain copy's bandwidth."""

import json

from ..running import write_llama_config
from .part import Part, Skipped
from .report import Facts
from .speed import LLAMA_8B, SMALL

# The doctor also computes every check on the CPU, which takes minutes at the whole vocabulary.
VOCABULARY = 32768
LARGE_PACK, SMALL_PACK = 8192, 200


def check(part: Part) -> None:
    def measure() -> Facts:
        if not part.machine.gpus:
            raise Skipped("only a GPU has these kernels")
        is_real = part.machine.has_real_gpus
        width, mlp_width, layers, heads, vocabulary = LLAMA_8B if is_real else SMALL
        model = write_llama_config(part.scratch, width, mlp_width, layers, heads, min(vocabulary, VOCABULARY))
        tokens = LARGE_PACK if is_real else SMALL_PACK
        command = [part.zrl, "doctor", "--json", "--ranks=1", f"--model={model}", f"--time-kernels={tokens}"]
        # A failed check is the doctor part's to report, and leaves the times valid.
        times = json.loads(part.run(command, 400).stdout)["precisions"]["bf16"]["kernel_times"]

        lines = [f"a copy moves {times['bandwidth'] / 1e9:.0f} GB/s"]
        for kernel in times["kernels"]:
            speedup = kernel["libtorch_seconds"] / kernel["seconds"]
            share = kernel["bytes"] / kernel["seconds"] / times["bandwidth"]
            rates = f"{speedup:4.1f} x libtorch's speed, {share:4.0%} of a copy's"
            lines.append(f"{kernel['seconds'] * 1e6:8.0f} µs, {rates}: {kernel['name']}")
        return {"summary": "\n".join(lines), "times": times}

    part.case("fused kernels, forward and backward", measure)
