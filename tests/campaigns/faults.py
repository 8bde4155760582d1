"""A seeded campaign of faults, at random points of every objective and the server, on CPUs and GPUs.

No fault may cause a hang or a panic, or lose a checkpoint. A damaged checkpoint must be found, and every
run must end with the weights and metrics of an unbroken one, bit for bit.
The GPUs are simulated. Run `make test` first.
"""

import argparse
import random
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from scripts.running import Keys

from .fault_injection.faults import FLIPPED_BIT, IN_ALL_TO_ALL, KINDS, RANKS, Violation, compile_library
from .fault_injection.server import Server
from .fault_injection.subject import FIXTURES, Subject
from .fault_injection.training import Training

EVALUATED: Keys = {"data.eval": 0.2, "train.eval_every": 4}
SAMPLED: Keys = {"grpo.rewards": "[{kind = 'regex', pattern = 'e'}]", "grpo.beta": 0.1, "grpo.samples": 4}
# In fp32, another arrangement of the ranks gives the same losses to four digits.
IN_FP32: Keys = EVALUATED | {"train.precision": "fp32"}
COMMANDS: dict[str, Keys] = {
    "dpo": EVALUATED | {"optimizer.offload": "disk"},
    "sft": EVALUATED | {"lora.rank": 4, "lora.dropout": 0.1},
    "kto": {"model.path": FIXTURES / "mixtral", "reference.sync_every": 3, "reference.cache": False},
    "reward": EVALUATED | {"model.offload": "disk"},
    "grpo": SAMPLED | {"generation.max_tokens": 4},
    "dpo-experts": IN_FP32 | {"model.path": FIXTURES / "qwen3-moe", "model.expert_ranks": RANKS},
    "dpo-context": IN_FP32 | {"train.context_ranks": RANKS},
    "serve": {"lora.rank": 4},
}
# A fault can be drawn for a point that its run never reaches, and is then drawn again.
TRIES = 20


def can_suffer(subject: Subject, kind: str) -> bool:
    if kind in IN_ALL_TO_ALL:
        return bool({"model.expert_ranks", "train.context_ranks"} & subject.keys.keys())
    # A server removes a job's checkpoints as it ends, so its bits are flipped in tests/cli instead.
    return kind != FLIPPED_BIT or isinstance(subject, Training)


def try_fault(subject: Subject, kind: str, seed: str, scratch: Path) -> None:
    draw = random.Random(seed)
    for _ in range(TRIES):
        with tempfile.TemporaryDirectory(dir=scratch) as name:
            folder = Path(name)
            subject.prepare(folder)
            if not subject.suffer(kind, folder, draw):
                continue
            if isinstance(subject, Training) and subject.finish(folder, {}) != subject.unbroken:
                raise Violation("the run ended with other weights or metrics than an unbroken one")
            return
    raise Violation(f"the fault never struck in {TRIES} runs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--commands", nargs="+", choices=list(COMMANDS), default=list(COMMANDS))
    parser.add_argument("--workers", type=int, default=2, help="the number of faults that are tried at once")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(options.workers) as workers:
        scratch = Path(name).resolve()
        library = compile_library(scratch)
        subjects = [
            (Server if command == "serve" else Training)(command, COMMANDS[command], on_gpu, library, scratch)
            for command in options.commands
            for on_gpu in (False, True)
        ]
        draw = random.Random(options.seed)
        plan = []
        for index in range(options.faults):
            kind = options.kinds[index % len(options.kinds)]
            able = [subject for subject in subjects if can_suffer(subject, kind)]
            if not able:
                raise SystemExit(f"none of these commands can suffer a {kind}")
            plan.append((draw.choice(able), kind))
        used = [subject for subject in subjects if any(subject is planned for planned, _ in plan)]
        list(workers.map(lambda subject: subject.measure(scratch / subject.name), used))

        def outcome(index: int) -> str | None:
            subject, kind = plan[index]
            try:
                try_fault(subject, kind, f"{options.seed}/{index}", scratch)
            except Violation as violation:
                print(f"fault {index}, {kind} in {subject.name}: {violation}", flush=True)
                return None
            return kind

        outcomes: Counter[str | None] = Counter()
        for done, result in enumerate(workers.map(outcome, range(len(plan))), start=1):
            outcomes[result] += 1
            if done % 25 == 0:
                print(f"{done} faults tried, of which {outcomes[None]} broke a promise", flush=True)
    if None in outcomes:
        raise SystemExit(f"{outcomes[None]} of {len(plan)} faults broke a promise")
    print(f"{len(plan)} faults in {len(used)} kinds of run did no harm: {dict(outcomes)}")


if __name__ == "__main__":
    main()
