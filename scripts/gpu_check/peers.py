"""Runs a workload's peers, and records which of them really ran."""

import json
import os
import sys
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from .machine import Facts
from .page import PEER_FAILED
from .part import Part, PeerFailed
from .workloads import LORA_RANK, REWARD_PATTERN, SAMPLES, Decoding, PeerSetting, Training

ROOT = Path(__file__).parents[2]
# The bundle has the peers for each Python here. In a clone, this Python's own packages are used.
BUNDLED_PEERS = ROOT / "site" / f"{sys.version_info.major}.{sys.version_info.minor}" / "site-packages"


def time_peers(part: Part, work: Training | Decoding) -> None:
    if isinstance(work, Decoding):
        job = {"command": "generate", "samples": work.samples, "new_tokens": work.new_tokens}
        part.case(f"{work.name}, in transformers", partial(time_peer, part, work, job))
        return

    untried, tried = list(work.peers), []
    has_figure = False
    while untried:
        setting = untried.pop(0)
        tried.append(setting)
        name = f"{work.name}, in TRL ({setting.describe()})"
        record = part.case(name, partial(time_peer, part, work, training_job(work, setting)))
        has_figure |= record["status"] != PEER_FAILED
        if not untried and not has_figure:
            untried = [other for other in fallbacks(setting, record) if other not in tried][:1]


def fallbacks(setting: PeerSetting, record: Facts) -> list[PeerSetting]:
    """Returns the settings that may avoid this failure, so that zrl still has a figure to stand beside."""
    if record.get("timed_out"):
        return []
    if "OutOfMemoryError" in record["summary"]:
        checkpointed = replace(setting, gradient_checkpointing=True)
        return [checkpointed, replace(checkpointed, micro_batch_size=1)]
    # On Hopper, flash-linear-attention refuses to train with torch 2.11's Triton, unless it has TileLang.
    return [replace(setting, fla=False) if setting.fla else replace(setting, liger=False)]


def training_job(work: Training, setting: PeerSetting) -> Facts:
    # TRL counts a GRPO batch in completions.
    batch_size = work.batch_size * (SAMPLES if work.command == "grpo" else 1)
    return asdict(setting) | {
        "command": work.command,
        "batch_size": batch_size,
        "micro_batch_size": min(setting.micro_batch_size, batch_size),
        "steps": 1 + work.timed_steps,
        "max_length": work.max_length,
        "lora_rank": LORA_RANK,
        "lora_targets": work.lora_targets,
        # A recipe caches the reference's log-probs, so TRL may compute them in advance too.
        "precomputes_reference": bool(work.recipe),
        "samples": SAMPLES,
        "new_tokens": work.new_tokens,
        "reward_pattern": REWARD_PATTERN,
    }


def time_peer(part: Part, work: Training | Decoding, job: Facts) -> Facts:
    """Each setting gets a process, since Liger patches transformers for good and a CUDA error is sticky."""
    part.note(beside=work.name, job=job)
    model, rows = work.write_inputs(part.scratch)
    result = part.scratch / "result.json"
    paths = {"model": str(model), "rows": str(rows), "scratch": str(part.scratch), "result": str(result)}
    search_path = [str(BUNDLED_PEERS), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {"PYTHONPATH": os.pathsep.join(search_path)}
    if part.machine.gpus:
        # With several GPUs in sight, the Trainer would wrap the model in DataParallel.
        environment["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
        # zrl turns expandable segments on for itself, and rows of uneven lengths need them here as much.
        environment["PYTORCH_ALLOC_CONF"] = os.environ.get("PYTORCH_ALLOC_CONF", "expandable_segments:True")

    command = [sys.executable, "-m", "scripts.gpu_check.peer_process", json.dumps(job | paths)]
    # The result appears in one step, and the interpreter's exit after it is not worth waiting for.
    ended = part.run(command, work.seconds, environment, until=result.exists)
    if not result.exists():
        part.note(timed_out=ended.timed_out)
        raise PeerFailed(ended.explain())
    facts: Facts = json.loads(result.read_text())

    figures = [f"{facts['tokens_per_second']:,.0f} tokens/s", f"{facts['seconds_per_step']:.3g} s a step"]
    if facts["peak_bytes"]:
        figures.append(f"peak {facts['peak_bytes'] / 2**30:.2f} GiB")
    return facts | {"summary": f"{facts['peer']}: {', '.join(figures)}"}
