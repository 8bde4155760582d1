"""Kills a rank or the launcher at random moments, and checks that every run ends as an unbroken one does."""

import argparse
import json
import os
import random
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

STEPS = 10
PATIENCE = 300
RECIPE = """
[model]
path = "{fixtures}/deep"
persist_below = 200
[data]
train = "{fixtures}/pairs.csv"
eval = 0.2
[train]
batch_size = 4
max_steps = {steps}
eval_every = 4
save_every = 2
precision = "bf16"
device = "cpu"
[optimizer]
lr = 1e-4
"""


class Job:
    """A job is a DPO run on two ranks, with a folder and a cache of its own."""

    def __init__(self, zrl: str, recipe: Path, folder: Path) -> None:
        self.output = folder / "run"
        settings = [f"--set=output.dir={self.output}", f"--set=output.cache_dir={folder / 'cache'}"]
        self.command = [zrl, "dpo", str(recipe), "--ranks=2", *settings]

    def start(self) -> subprocess.Popen[str]:
        return subprocess.Popen(self.command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)

    def finish(self) -> tuple[bytes, list[dict[str, Any]]]:
        """Runs the job to its end, and returns the exported weights and the metrics without their times."""
        subprocess.run(self.command, capture_output=True, timeout=PATIENCE).check_returncode()
        lines = (self.output / "metrics.jsonl").read_text().splitlines()
        metrics = [
            json.loads(line) | dict.fromkeys(["seconds", "tokens_per_second", "mfu"]) for line in lines
        ]
        return (self.output / "model/model.safetensors").read_bytes(), metrics

    def half_written(self) -> set[Path]:
        places = (self.output, self.output / "checkpoints")
        return {path for place in places for path in place.glob(".zrl-partial-*") if path.is_dir()}


def ranks_of(launcher: int) -> list[int]:
    children = Path(f"/proc/{launcher}/task/{launcher}/children")
    return [int(child) for child in children.read_text().split()] if children.exists() else []


def wait_for(process: subprocess.Popen[str], condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while process.poll() is None and not condition():
        if time.monotonic() > deadline:
            process.kill()
            raise SystemExit("the job hangs")
        time.sleep(0.002)


def start_and_kill(job: Job, rng: random.Random, duration: float, counts: Counter[str]) -> bool:
    """Starts the job and kills one of its processes. Returns False if the job finished first."""
    left_over = job.half_written()
    process = job.start()
    deadline = time.monotonic() + rng.uniform(0, duration / 2)
    wait_for(process, lambda: time.monotonic() > deadline)
    if rng.random() < 0.5:
        wait_for(process, lambda: job.half_written() - left_over)
        time.sleep(rng.uniform(0, 0.05))
    saving = bool(job.half_written() - left_over)
    victim = rng.choice([process.pid, *ranks_of(process.pid)])
    try:
        if process.poll() is None:
            os.kill(victim, signal.SIGKILL)
    except ProcessLookupError:
        pass
    # The pipe closes only when the last rank is gone.
    errors = process.communicate(timeout=PATIENCE)[1]
    if process.returncode == 0:
        return False
    if (process.returncode != -signal.SIGKILL and "SIGKILL" not in errors) or "damaged" in errors:
        raise SystemExit(f"the job went wrong by itself:\n{errors}")
    counts.update(kills=1, of_the_launcher=int(victim == process.pid), during_a_save=int(saving))
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--zrl", default="target/release/zrl")
    parser.add_argument("--fixtures", default="target/fixtures")
    args = parser.parse_args()
    rng = random.Random(args.seed)
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        recipe = Path(scratch, "recipe.toml")
        recipe.write_text(RECIPE.format(fixtures=Path(args.fixtures).resolve(), steps=STEPS))
        began = time.monotonic()
        unbroken = Job(args.zrl, recipe, Path(scratch, "unbroken")).finish()
        duration = time.monotonic() - began
        while counts["kills"] < args.kills:
            with tempfile.TemporaryDirectory() as folder:
                job = Job(args.zrl, recipe, Path(folder))
                while counts["kills"] < args.kills and start_and_kill(job, rng, duration, counts):
                    pass
                if job.finish() != unbroken:
                    raise SystemExit(f"a run ended with other weights or metrics, after {dict(counts)}")
                counts.update(runs=1)
    print(f"every run ended with the unbroken run's weights and metrics: {dict(counts)}")


if __name__ == "__main__":
    main()
