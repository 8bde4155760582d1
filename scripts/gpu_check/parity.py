"""Repeats the runs of TRL that the bundle has the results of."""

import json
from functools import partial
from pathlib import Path

from ..running import Keys, steps_of, zrl_command
from .part import Part
from .report import Facts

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
    "bf16": ({"train.precision": "bf16"}, 0.1),
}


def check(part: Part) -> None:
    for variant in VARIANTS:
        for name in RUNS:
            part.case(f"{name}, {variant}", partial(compare, part, name, variant))


def compare(part: Part, name: str, variant: str) -> Facts:
    command, own = RUNS[name]
    keys, tolerance = VARIANTS[variant]
    run = part.scratch / f"{name} {variant}"
    ranks = min(len(part.machine.gpus), 3) or 2
    places = {"output.dir": run, "output.cache_dir": part.scratch / "cache"}
    part.output_of(zrl_command(part.zrl, command, AS_TRL | own | keys | places, f"--ranks={ranks}"), 60)

    theirs = json.loads(Path(f"fixtures/{name}.json").read_text())["steps"]
    error = max(
        abs(one[metric] - other[metric]) / max(1.0, abs(other[metric]))
        for one, other in zip(steps_of(run), theirs, strict=True)
        for metric in ("loss", "grad_norm")
    )
    summary = f"off by {error:.1e} on {ranks} ranks"
    return {"passed": error <= tolerance, "summary": summary, "error": error, "tolerance": tolerance}
