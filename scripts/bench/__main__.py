"""Runs zrl and TRL in turn on the same rows, and prints their medians side by side.

Both start from the same weights and compute the reference in every step. Unless --peer gives them,
TRL's settings are first searched for, one at a time.
"""

import argparse
import csv
import json
import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

from ..running import MODEL, ZRL
from .limit import matmul_rate, needed_flops
from .sides import ALLOCATORS, Measure, PeerSettings, RunFailed, Workload, with_trl, with_zrl

# A workload is a command, a number of ranks and a LoRA rank, which is 0 for no adapter.
WORKLOADS = {
    "dpo": ("dpo", 1, 0),
    "dpo-2": ("dpo", 2, 0),
    "sft": ("sft", 1, 0),
    "lora": ("dpo", 1, 16),
    "logprobs": ("logprobs", 1, 0),
}
COLUMNS = ["prompt", "chosen", "rejected"]
# A setting is given up once it takes this many times as long as the first.
PATIENCE = 6


def parse() -> argparse.Namespace:
    has_bf16 = any(flag in Path("/proc/cpuinfo").read_text().split() for flag in ("avx512_bf16", "bf16"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a CSV file with the columns prompt, chosen and rejected")
    parser.add_argument("--joined", type=int, default=2, help="without --data, sample rows to join into one")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16" if has_bf16 else "fp32")
    parser.add_argument("--runs", type=int, default=3, help="0 only searches")
    parser.add_argument("--steps", type=int, default=4, help="the first is not timed")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--peer", type=json.loads, help='such as {"micro": 2, "allocator": "glibc"}')
    parser.add_argument("--zrl", default=ZRL)
    return parser.parse_args()


def write_rows(args: argparse.Namespace, path: Path) -> str:
    with open(args.data or "data/preferences.csv", newline="", encoding="utf-8-sig") as file:
        rows = [[row[column] for column in COLUMNS] for row in csv.DictReader(file)]
    count, draw = args.steps * args.batch, random.Random(0)
    if not args.data:
        rows = [
            [" ".join(cells) for cells in zip(*draw.sample(rows, args.joined), strict=True)]
            for _ in range(count)
        ]
    if len(rows) < count:
        raise SystemExit(f"{args.data} has {len(rows)} rows, and {args.steps} steps need {count}")
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([COLUMNS, *rows[:count]])
    return str(path)


def search(work: Workload, scratch: Path) -> PeerSettings:
    most = work.batch // work.ranks
    choices: dict[str, list] = {
        "micro": [micro for micro in range(1, most + 1) if most % micro == 0],
        "allocator": list(ALLOCATORS),
        "grouped": [True, False],
        "compile": [False, True],
    }
    speeds: dict[PeerSettings, float] = {}
    best, patience = PeerSettings(micro=1), None
    for key, values in choices.items():
        for settings in (replace(best, **{key: value}) for value in values):
            if settings not in speeds:
                began = time.perf_counter()
                try:
                    speeds[settings] = with_trl(work, settings, scratch, patience).rows_per_second
                except RunFailed:
                    if patience is None:
                        raise
                    speeds[settings] = 0.0
                patience = patience or PATIENCE * (time.perf_counter() - began)
                print(
                    f"  {settings}: {speeds[settings]:.3f} rows/s"
                    if speeds[settings]
                    else f"  {settings}: failed or too slow"
                )
        best = max(speeds, key=speeds.__getitem__)
    return best


def compare(zrl: str, work: Workload, settings: PeerSettings, runs: int, scratch: Path) -> None:
    sides: dict[str, list[Measure]] = {"zrl": [], "TRL": []}
    rates = []
    for _ in range(runs):
        rates.append(matmul_rate(work.precision))
        sides["zrl"].append(with_zrl(zrl, work, scratch))
        sides["TRL"].append(with_trl(work, settings, scratch))
    limit = work.timed_rows() * max(rates) / needed_flops(zrl, work, scratch)
    print(f"  TRL has {settings}. The limit is {limit:.3f} rows/s, at {max(rates) / 1e9:.0f} GFLOP/s")
    medians = {}
    for side, measures in sides.items():
        speeds = sorted(measure.rows_per_second for measure in measures)
        speed, peak = medians[side] = median(speeds), median(measure.peak_gib for measure in measures)
        spread = f"{speeds[0]:.3f} to {speeds[-1]:.3f}"
        print(f"  {side}  {speed:7.3f} rows/s ({spread}), {speed / limit:4.0%} of the limit, {peak:5.2f} GiB")
    speed_ratio, memory_ratio = (ours / theirs for ours, theirs in zip(*medians.values(), strict=True))
    print(f"  zrl is {speed_ratio:.2f} times as fast, in {memory_ratio:.2f} of the memory")
    if work.command != "logprobs":
        profile = json.loads((scratch / "run/run.json").read_text())["profile"]
        print(
            "  "
            + ", ".join(f"{name} {seconds / sum(profile.values()):.0%}" for name, seconds in profile.items())
        )
    if (work.command, work.ranks, work.lora) == WORKLOADS["dpo"]:
        with_zrl(zrl, replace(work, command="logprobs"), scratch, cached=True)
        cached = with_zrl(zrl, work, scratch, cached=True)
        gain = cached.rows_per_second / medians["zrl"][0]
        print(f"  with the reference cached: {gain:.2f} times as fast again, in {cached.peak_gib:.2f} GiB")


def main() -> None:
    args = parse()
    with tempfile.TemporaryDirectory() as folder:
        data = write_rows(args, Path(folder, "rows.csv"))
        for name in args.workloads:
            print(f"{name}, {args.precision}, {args.steps} steps of {args.batch} rows")
            work = Workload(*WORKLOADS[name], args.model, args.precision, data, args.batch, args.steps)
            try:
                settings = PeerSettings(**args.peer) if args.peer else search(work, Path(folder))
                if args.runs:
                    compare(args.zrl, work, settings, args.runs, Path(folder))
            except RunFailed as failure:
                raise SystemExit(str(failure)) from None


if __name__ == "__main__":
    main()
