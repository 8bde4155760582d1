"""Measures how zrl's memory changes over an epoch and with the length of a row, and how soon it starts."""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

from .running import MODEL, ZRL, Keys, output_of, peak_bytes, steps_of, zrl_command

LENGTHS = [1024, 2048, 4096, 8192]


def start(zrl: str, keys: Keys) -> "subprocess.Popen[bytes]":
    """Starts a run, and returns when its first step begins, which is when the run makes its log."""
    process = subprocess.Popen(
        zrl_command(zrl, "dpo", keys), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    while not Path(keys["output.dir"], "metrics.jsonl").exists():
        if process.poll() is not None:
            raise SystemExit("zrl failed")
        time.sleep(0.01)
    return process


def time_starts(zrl: str, keys: Keys, scratch: Path) -> None:
    for attempt in range(5):
        began = time.perf_counter()
        with start(zrl, keys | {"output.dir": scratch / f"start-{attempt}"}) as process:
            print(f"the first step began after {time.perf_counter() - began:.1f} s")
            process.kill()


def follow_epoch(zrl: str, keys: Keys, scratch: Path) -> None:
    peaks: dict[int, int] = {}
    with start(zrl, keys | {"output.dir": scratch / "epoch"}) as process:
        while process.poll() is None:
            pages = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
            tens = len(steps_of(scratch / "epoch")) // 10
            peaks[tens] = max(peaks.get(tens, 0), pages * os.sysconf("SC_PAGE_SIZE"))
            time.sleep(0.5)
    print("GiB in each ten steps:", *(f"{peak / 2**30:.2f}" for peak in peaks.values()))


def grow_rows(zrl: str, keys: Keys, scratch: Path) -> None:
    (scratch / "row.csv").write_text(f"prompt,completion\nGo on.,{'a b ' * LENGTHS[-1]}\n")
    for length in LENGTHS:
        own = {"data.train": scratch / "row.csv", "data.max_length": length, "train.recompute": False}
        own["data.min_prompt_length"] = length // 4
        output_of(zrl_command(zrl, "sft", keys | own | {"output.dir": scratch / "long"}, "--overwrite"))
        print(f"SFT on a row of {length} tokens: {peak_bytes(scratch / 'long') / 2**30:.2f} GiB")


def main() -> None:
    parts = {"start": time_starts, "epoch": follow_epoch, "lengths": grow_rows}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="data/preferences.csv")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--zrl", default=ZRL)
    args = parser.parse_args()
    keys = {
        "model.path": MODEL,
        "reference.cache": False,
        "data.train": args.data,
        "train.save_every": "never",
    }
    with tempfile.TemporaryDirectory() as scratch:
        for part in args.parts:
            parts[part](args.zrl, keys | {"train.device": "cpu"}, Path(scratch))


if __name__ == "__main__":
    main()
