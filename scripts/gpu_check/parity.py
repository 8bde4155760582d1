"""Repeats the runs of TRL that the bundle has the results of."""

import json
from functools import partial
from pathlib import Path

from ..running import Keys, steps_of, zrl_command
from .machine import Facts
from .part import Failed, Part, require_success

AS_TRL: Keys = {
    "model.path": "fixtures/tied",
    "model.persist_below": 100,
    "data.train": "fixtures/pairs.csv",
    "data.shuffle": False,
    "train.batch_size": 7,
    "train.epochs": 2,
    "optimizer.lr": 3e-3,
    "optimizer.warmup": 2,
    "optimizer.weight_decay": 0.5,
}
RUNS: dict[str, tuple[str, Keys]] = {
    "dpo": ("dpo", {"reference.path": "fixtures/other", "dpo.beta": 0.05, "optimizer.schedule": "cosine"}),
    "sft": ("sft", {"model.path": "fixtures/untied"}),
    "untied-lora-dpo": ("dpo", {"model.path": "fixtures/untied", "model.adapter": "fixtures/untied-adapter"}),
    # Its heads are wide enough for the flash kernel, which the others' are not.
    "aligned-dpo": ("dpo", {"model.path": "fixtures/aligned", "reference.path": "fixtures/other"}),
}
OFFLOADED = ("model.offload", "optimizer.offload", "train.offload_activations")
# With the error that each may have, relative to TRL in fp32.
VARIANTS: dict[str, tuple[Keys, float]] = {
    "fp32": ({"train.precision": "fp32"}, 2e-4),
    "fp32 offloaded": (
        {"train.precision": "fp32", "train.micro_tokens": 100} | dict.fromkeys(OFFLOADED, "cpu"),
        2e-4,
    ),
    "fp32 on disk": (
        {"train.precision": "fp32", "train.micro_tokens": 100} | dict.fromkeys(OFFLOADED, "disk"),
        2e-4,
    ),
    "fp32 with shared packs": ({"train.precision": "fp32", "train.context_ranks": 3}, 2e-4),
    "bf16": ({"train.precision": "bf16"}, 0.1),
}


def check_start(part: Part) -> None:
    """Runs one tiny case, which tells a machine where zrl cannot start from a fault at large shapes."""
    part.case("a tiny run against TRL's numbers", partial(compare, part, "aligned-dpo", "bf16", 1))


def check(part: Part) -> None:
    gpus = len(part.machine.gpus)
    # One GPU is first checked alone, so that a fault in sharing it cannot hide its own numbers.
    settings = [("fp32", 1), ("bf16", 1)] if gpus == 1 else []
    settings += [(variant, 3 if gpus >= 3 else 2) for variant in VARIANTS]
    for variant, ranks in settings:
        for name in RUNS:
            title = f"{name}, {variant}, {part.machine.describe_ranks(ranks)}"
            part.case(title, partial(compare, part, name, variant, ranks))


def compare(part: Part, name: str, variant: str, ranks: int) -> Facts:
    command, run_keys = RUNS[name]
    variant_keys, tolerance = VARIANTS[variant]
    run = part.scratch / "run"
    keys = AS_TRL | run_keys | variant_keys | {"output.dir": run, "output.cache_dir": part.scratch / "cache"}
    require_success(part.run_ranks(zrl_command(part.zrl, command, keys), ranks, 60))
    if (ran_on := json.loads((run / "run.json").read_text())["ranks"]) != ranks:
        raise Failed(f"it ran on {ran_on} ranks, and not on {ranks}")

    theirs = json.loads(Path(f"fixtures/{name}.json").read_text())["steps"]
    error = max(
        abs(one[metric] - other[metric]) / max(1.0, abs(other[metric]))
        for one, other in zip(steps_of(run), theirs, strict=True)
        for metric in ("loss", "grad_norm")
    )
    summary = f"off by {error:.1e}"
    return {"passed": error <= tolerance, "summary": summary, "error": error, "tolerance": tolerance}
