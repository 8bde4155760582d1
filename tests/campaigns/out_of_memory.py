"""Makes one allocation fail on one of two simulated GPUs, at points spread over several kinds of run.

Each failure must end the job quickly, with one message that names the rank, the phase, the bytes and what
would fit, and must leave the last checkpoint whole. Run `make sim` and `make test` first.
"""

import argparse
import os
import random
import re
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

from scripts.running import SIMULATED_ZRL, Keys, zrl_command

FIXTURES = "target/fixtures"
# Only a hang takes this long.
PATIENCE = 120
USUAL: Keys = {
    "model.path": f"{FIXTURES}/aligned",
    "model.persist_below": 100,
    "reference.cache": False,
    "data.train": f"{FIXTURES}/pairs.csv",
    "data.eval": 0.2,
    "train.batch_size": 4,
    "train.max_steps": 3,
    "train.save_every": 1,
}
OFFLOADED = dict.fromkeys(("model.offload", "optimizer.offload", "train.offload_activations"), "cpu")
RUNS: list[tuple[str, Keys]] = [
    ("dpo", {"dpo.loss": "['sigmoid', 'aot']", "reference.sync_every": 2}),
    ("dpo", OFFLOADED | {"train.precision": "fp32"}),
    ("sft", {"lora.rank": 4, "lora.dropout": 0.1, "model.quantize": "nf4"}),
    ("kto", {"model.path": f"{FIXTURES}/mixtral", "train.router_aux_loss": 0.1}),
    (
        "grpo",
        {"grpo.rewards": "[{kind = 'regex', pattern = 'e'}]", "grpo.beta": 0.1, "generation.max_tokens": 4},
    ),
]
MESSAGE = re.compile(
    r"error: (?:on rank \d: )?rank (\d) ran out of GPU memory in (.+?)(?: of step \d+)?: "
    r"it could not allocate [\d.]+ \w+, .*\. (It would fit with --set|No setting).*"
)


def run(command: list[str], **variables: object) -> subprocess.CompletedProcess[str]:
    environment = os.environ | {name: str(value) for name, value in variables.items()} | {"SIM_GPUS": "2"}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE)


def fail_once(command: list[str], output: Path, gpu: int, allocation: int) -> tuple[str, str, float]:
    """Returns the phase that the message names, its kind of advice, and the job's seconds."""
    shutil.rmtree(output, ignore_errors=True)
    began = time.monotonic()
    ended = run(command, SIM_OOM_GPU=gpu, SIM_OOM_AT=allocation)
    seconds = time.monotonic() - began

    errors = [line for line in ended.stderr.splitlines() if line.startswith("error: ")]
    found = MESSAGE.fullmatch(errors[0]) if len(errors) == 1 else None
    if ended.returncode != 1 or not found or int(found[1]) != gpu or "panicked" in ended.stderr:
        raise SystemExit(f"allocation {allocation} of GPU {gpu} in {' '.join(command)}:\n{ended.stderr}")
    if any(output.glob("checkpoints/step-*")):
        # An export verifies the latest checkpoint against its checksums, and warns if it must pass one over.
        exported = run([SIMULATED_ZRL, "export", str(output), "--output", str(output / "exported")])
        if exported.returncode or "warning" in exported.stderr:
            raise SystemExit(f"allocation {allocation} of GPU {gpu} damaged a checkpoint:\n{exported.stderr}")
    return found[2], found[3], seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--failures", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    draw, results = random.Random(options.seed), []
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        places = {"output.dir": scratch / "run", "output.cache_dir": scratch / "cache"}
        for index, (method, keys) in enumerate(RUNS):
            command = zrl_command(SIMULATED_ZRL, method, USUAL | keys | places, "--ranks=2")
            shutil.rmtree(scratch / "run", ignore_errors=True)
            run(command, SIM_STATE=scratch).check_returncode()
            counts = [int((scratch / f"gpu{gpu}.allocations").read_text()) for gpu in (0, 1)]
            points = [(gpu, allocation + 1) for gpu in (0, 1) for allocation in range(counts[gpu])]
            for point in draw.sample(points, len(range(index, options.failures, len(RUNS)))):
                results.append(fail_once(command, scratch / "run", *point))

    phases, advice, seconds = zip(*results, strict=True)
    for name, count in (Counter(phases) + Counter(advice)).most_common():
        print(f"{count:4}  {name}")
    print(f"{len(results)} failures were reported; the longest job took {max(seconds):.1f} s in all")


if __name__ == "__main__":
    main()
