"""Measures how long a save holds training up, in the background and in place.

A run saves after every third step. The delay is the time between two lines of its metrics, less the later
step's own seconds. A step that overlaps with the writing may be slower, so that is printed too.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

from ..running import MODEL, ZRL, Keys, steps_of, zrl_command

STEPS, SAVE_EVERY = 10, 3


def measure(zrl: str, keys: Keys, scratch: Path) -> tuple[float, float, float]:
    """Returns the median delay of a save, and the median seconds of a step after a save and of one before."""
    keys = keys | {"output.dir": scratch / "run", "output.cache_dir": scratch / "cache"}
    metrics = scratch / "run/metrics.jsonl"
    arrivals: list[float] = []
    with subprocess.Popen(
        zrl_command(zrl, "sft", keys), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as run:
        while run.poll() is None:
            lines = metrics.read_text().count("\n") if metrics.exists() else 0
            arrivals += [time.monotonic()] * (lines - len(arrivals))
            time.sleep(0.01)
    seconds = [step["seconds"] for step in steps_of(scratch / "run")]
    after_saves = range(SAVE_EVERY, STEPS, SAVE_EVERY)
    delay = median(arrivals[step] - arrivals[step - 1] - seconds[step] for step in after_saves)
    return (
        delay,
        median(seconds[step] for step in after_saves),
        median(seconds[step - 1] for step in after_saves),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", help="another build of zrl to measure beside this one")
    options = parser.parse_args()
    keys: Keys = {
        "model.path": MODEL,
        "data.train": "data/preferences.csv",
        "train.batch_size": 16,
        "train.max_steps": STEPS,
        "train.save_every": SAVE_EVERY,
        "train.device": "cpu",
        "train.precision": "fp32",
        "train.micro_tokens": 512,
        "train.recompute": False,
    }
    # With this little memory the run fits, and its snapshot does not.
    sides = {"in the background": (ZRL, keys), "in place": (ZRL, keys | {"train.memory": "4GiB"})}
    if options.baseline:
        sides["the baseline"] = (options.baseline, keys)
    for name, (zrl, own_keys) in sides.items():
        with tempfile.TemporaryDirectory(dir="target") as scratch:
            delay, after, before = measure(zrl, own_keys, Path(scratch))
        steps = f"a step takes {after:.2f} s after it, and {before:.2f} s before"
        print(f"{name:20}a save delays training by {delay:.2f} s; {steps}")


if __name__ == "__main__":
    main()
