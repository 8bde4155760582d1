"""Measures the memory that one long row's activations take, on one CPU rank and on ranks that share it.

The activations are the peak of the rank that takes most, less that of the same run on a short row.
"""

import argparse
import tempfile
from pathlib import Path

from ..running import MODEL, ZRL, Keys, output_of, peak_bytes, steps_of, zrl_command

SHORT_ROW = 32


def measure(keys: Keys, ranks: int, tokens: int, scratch: Path) -> tuple[int, dict[str, float]]:
    """Returns the peak bytes and the metrics of one SFT step on a row of so many tokens."""
    (scratch / "row.csv").write_text(
        f"text\n{' '.join('abcdefg'[at * at % 7] for at in range(tokens - 1))}\n"
    )
    run = scratch / "run"
    keys = keys | {"data.train": scratch / "row.csv", "train.context_ranks": ranks, "output.dir": run}
    output_of(zrl_command(ZRL, "sft", keys, f"--ranks={ranks}", "--overwrite"))
    return peak_bytes(run), steps_of(run)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--recompute", action="store_true", help="use gradient checkpointing")
    options = parser.parse_args()
    keys: Keys = {
        "model.path": options.model,
        "lora.rank": 16,
        "data.max_length": options.tokens,
        "train.batch_size": 1,
        "train.max_steps": 1,
        "train.device": "cpu",
        "train.precision": "fp32",
        "train.recompute": options.recompute,
        "train.save_every": "never",
    }
    activations = []
    with tempfile.TemporaryDirectory() as folder:
        for ranks in 1, options.ranks:
            short, _ = measure(keys, ranks, SHORT_ROW, Path(folder))
            long, step = measure(keys, ranks, options.tokens, Path(folder))
            activations.append(long - short)
            print(
                f"{ranks} x CPU: {(long - short) >> 20} MiB of activations in a peak of {long >> 20} MiB, "
                f"{step['seconds']:.0f} s, loss {step['loss']:.6f}, gradient norm {step['grad_norm']:.6f}"
            )
    print(f"a shared row takes {activations[1] / activations[0]:.2f} of the memory")


if __name__ == "__main__":
    main()
