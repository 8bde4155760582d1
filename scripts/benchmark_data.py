"""Repeats a CSV file's pairs, each with a prompt of its own, and times how zrl and TRL prepare them."""

import argparse
import csv
import json
import os
import subprocess
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from typing import Any

ROLES = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}


def write_rows(source: str, count: int, target: Path) -> None:
    with open(source, newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    with open(target, "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(ROLES)
        for number, row in enumerate(islice(cycle(rows), count)):
            writer.writerow([f"{number}. {row['prompt']}", row["chosen"], row["rejected"]])


def time_zrl(zrl: str, model: str, data: Path) -> dict[str, float]:
    """Times `zrl data` and measures its heap: its anonymous memory, which leaves out mapped files."""
    settings = [
        f"--set=model.path={model}",
        f"--set=data.train={data}",
        f"--set=output.cache_dir={data.parent}",
    ]
    began, heap = time.perf_counter(), 0
    process = subprocess.Popen([zrl, "data", os.devnull, *settings], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        status = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        heap = max([heap, *(int(line.split()[1]) for line in status if line.startswith("RssAnon"))])
        time.sleep(0.02)
    if process.returncode != 0:
        raise SystemExit("zrl failed")
    return {"seconds": time.perf_counter() - began, "peak_heap_gib": heap / 2**20}


def time_trl(name: str, data: Path, processes: int) -> dict[str, float]:
    """Times the trainer's own preparation of the rows, and not the reading of the file."""
    from datasets import Dataset
    from transformers import AutoModelForCausalLM
    from trl import DPOConfig, DPOTrainer

    def as_chat(row: dict[str, str]) -> dict[str, Any]:
        return {column: [{"role": role, "content": row[column]}] for column, role in ROLES.items()}

    rows = Dataset.from_csv(str(data), cache_dir=str(data.parent), keep_default_na=False).map(as_chat)
    policy, reference = (AutoModelForCausalLM.from_pretrained(name) for _ in range(2))
    settings = DPOConfig(str(data.parent), use_cpu=True, report_to="none", dataset_num_proc=processes)
    began = time.perf_counter()
    DPOTrainer(policy, reference, args=settings, train_dataset=rows)
    return {"seconds": time.perf_counter() - began}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a CSV file with the columns prompt, chosen and rejected")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--zrl", default="target/release/zrl")
    parser.add_argument("--without-trl", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "rows.csv")
        write_rows(args.data, args.rows, data)
        results = {"zrl": time_zrl(args.zrl, args.model, data)}
        if not args.without_trl:
            results["trl"] = time_trl(args.model, data, len(os.sched_getaffinity(0)))
    print(json.dumps(results))


if __name__ == "__main__":
    main()
