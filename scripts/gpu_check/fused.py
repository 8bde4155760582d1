"""Times each of zrl's fused kernels against libtorch's operators, and against a plain copy's bandwidth."""

import json

from .machine import Facts
from .models import write_model
from .part import Failed, Part, Skipped

# The doctor also computes every check on the CPU, which takes minutes at the whole vocabulary.
VOCABULARY = 32768
LARGE_PACK, SMALL_PACK = 8192, 200


def check(part: Part) -> None:
    def measure() -> Facts:
        if not part.machine.gpus:
            raise Skipped("only a GPU has these kernels")
        is_real = part.machine.has_real_gpus
        changes = {"vocab_size": VOCABULARY} if is_real else {}
        model = write_model("llama-3.1-8b", part.scratch, is_small=not is_real, **changes)
        tokens = LARGE_PACK if is_real else SMALL_PACK
        command = [part.zrl, "doctor", "--json", f"--model={model}", f"--time-kernels={tokens}"]
        ended = part.run_ranks(command, 1, 420)
        # A failed check is the doctor part's to report, and leaves the times valid.
        if not ended.stdout:
            raise Failed(ended.explain())
        times = json.loads(ended.stdout)["precisions"]["bf16"]["kernel_times"]

        lines = [f"a copy moves {times['bandwidth'] / 1e9:.0f} GB/s"]
        for kernel in times["kernels"]:
            speedup = kernel["libtorch_seconds"] / kernel["seconds"]
            share = kernel["bytes"] / kernel["seconds"] / times["bandwidth"]
            rates = f"{speedup:4.1f} x libtorch's speed, {share:4.0%} of a copy's"
            lines.append(f"{kernel['seconds'] * 1e6:8.0f} µs, {rates}: {kernel['name']}")
        return {"summary": "\n".join(lines), "times": times}

    part.case("fused kernels, forward and backward", measure)
