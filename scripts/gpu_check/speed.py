"""Times a step of DPO with random weights, in zrl and in TRL, or without that in plain transformers."""

import json
import shutil
import sys
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

from ..running import Keys, peak_bytes, steps_of, write_llama_config, write_random_pairs, zrl_command
from .kernels import by_kernel
from .part import Part, Skipped
from .report import Facts

LORA_RANK = 16
# The first step warms up, and the last is traced, so neither is timed.
STEPS = 5
PAIRS_FOR_A_RANK = 8
# Width, MLP width, layers, heads and vocabulary.
LLAMA_8B = (4096, 14336, 32, 32, 128256)
LLAMA_1B = (2048, 8192, 16, 32, 128256)
SMALL = (256, 896, 4, 4, 4000)
# The characters in a prompt and in an answer.
LARGE_ROWS, SMALL_ROWS = (250, 370), (20, 30)


@dataclass
class Workload:
    name: str
    shape: tuple[int, ...]
    has_lora: bool
    ranks: int = 1

    @property
    def batch(self) -> int:
        return PAIRS_FOR_A_RANK * self.ranks


def useful_flops(shape: tuple[int, ...], rows: list[dict[str, Any]], has_lora: bool) -> float:
    """Of a step: the policy forward and backward and the reference forward, with each prompt once."""
    width, mlp_width, layers, _, vocabulary = shape
    total = 0.0
    for row in rows:
        prompt, answers = len(row["prompt_ids"]), [len(row[side]) for side in ("chosen_ids", "rejected_ids")]
        weights = (prompt + sum(answers)) * layers * width * (2.5 * width + 3 * mlp_width) + sum(
            answers
        ) * width * vocabulary
        keys = prompt**2 / 2 + sum(answer * (prompt + answer / 2) for answer in answers)
        total += (6 if has_lora else 8) * weights + 16 * layers * width * keys
    return total / STEPS


def check(part: Part) -> None:
    gpus = len(part.machine.gpus)
    large, medium = (LLAMA_8B, LLAMA_1B) if part.machine.has_real_gpus else (SMALL, SMALL)
    workloads = [Workload("LoRA", large, True), Workload("full", medium, False)]
    if gpus > 1:
        workloads.append(Workload("full", large, False, gpus))

    def name_of(work: Workload) -> str:
        return f"{work.name} DPO, {work.shape[2]} layers of width {work.shape[0]}, {work.ranks} ranks"

    for work in workloads:
        part.case(name_of(work), partial(time_zrl, part, work))
    for work in workloads[:2]:
        if find_spec("trl"):
            peer, module = "TRL with Liger" if find_spec("liger_kernel") else "TRL", "trl_steps"
        else:
            peer, module = "transformers", "plain"
        part.case(f"{peer}, {name_of(work)}", partial(time_peer, module, part, work))


def prepare(part: Part, work: Workload) -> tuple[Keys, list[dict[str, Any]]]:
    """Writes the model's config and the rows, and returns the recipe's keys and the rows' tokens."""
    sizes = LARGE_ROWS if part.machine.has_real_gpus else SMALL_ROWS
    keys: Keys = {
        "model.path": write_llama_config(part.scratch / "model", *work.shape),
        "model.init": "random",
        "model.tokenizer": "fixtures/tied",
        "reference.cache": False,
        "data.train": write_random_pairs(part.scratch / "rows.csv", STEPS * work.batch, *sizes),
        "data.template": "none",
        "data.shuffle": False,
        "train.batch_size": work.batch,
        "train.save_every": "never",
        "train.trace": part.scratch / "trace.json",
        "output.dir": part.scratch / "run",
        "output.cache_dir": part.scratch / "cache",
    } | ({"lora.rank": LORA_RANK} if work.has_lora else {})
    lines = part.output_of(zrl_command(part.zrl, "data", keys, "--json"), 30)
    (part.scratch / "rows.jsonl").write_text(lines)
    return keys, [json.loads(line) for line in lines.splitlines()]


def time_zrl(part: Part, work: Workload) -> Facts:
    keys, rows = prepare(part, work)
    run = keys["output.dir"]
    shutil.rmtree(run, ignore_errors=True)
    part.output_of(zrl_command(part.zrl, "dpo", keys, f"--ranks={work.ranks}"), 200)

    record = json.loads((run / "run.json").read_text())
    kinds = ("device_bytes", "device_tensor_bytes") if part.machine.gpus else ("host_bytes",)
    memory = {
        kind: {"planned": record["planned_memory"][kind], "peak": peak_bytes(run, kind)} for kind in kinds
    }
    facts = speed_of(part, work, rows, [step["seconds"] for step in steps_of(run)])
    for kind, sizes in memory.items():
        name = kind.removesuffix("_bytes").replace("_", " ")
        facts["summary"] += (
            f"\n{name} memory: {sizes['peak'] / 2**30:.2f} GiB, {sizes['planned'] / 2**30:.2f} planned"
        )
    chosen = {key: record[key] for key in ("precision", "micro_tokens", "recompute", "fast_paths")}
    return facts | {"memory": memory, "settings": chosen, "kernels": by_kernel(keys["train.trace"])}


def time_peer(module: str, part: Part, work: Workload) -> Facts:
    _, rows = prepare(part, work)
    arguments = [str(part.scratch), str(work.batch), str(LORA_RANK * work.has_lora)]
    ended = part.run([sys.executable, "-m", f"scripts.gpu_check.{module}", *arguments], 150)
    if ended.returncode:
        # The peer's failure, most often for lack of memory, is not zrl's.
        raise Skipped(ended.stderr.strip().rpartition("\n")[2][:200])
    seconds, peak = json.loads(ended.stdout.splitlines()[-1])
    facts = speed_of(part, work, rows, seconds)
    return facts | {"summary": f"{facts['summary']}, peak {peak / 2**30:.2f} GiB", "peak_bytes": peak}


def speed_of(part: Part, work: Workload, rows: list[dict[str, Any]], seconds: list[float]) -> Facts:
    step = sum(seconds[1:-1]) / len(seconds[1:-1])
    tokens = sum(len(ids) for row in rows for name, ids in row.items() if name != "row") / STEPS
    flops = useful_flops(work.shape, rows, work.has_lora) / step / work.ranks
    limits = {"data_sheet": part.machine.data_sheet_flops, "measured_matmul": part.machine.measured_flops}
    mfu = {name: flops / limit if limit else None for name, limit in limits.items()}
    shares = [f"MFU {share:.0%} of the {name.replace('_', ' ')}" for name, share in mfu.items() if share]
    summary = ", ".join([f"{tokens / step:.0f} tokens/s", *shares])
    return {"summary": summary, "seconds_per_step": step, "tokens_per_second": tokens / step, "mfu": mfu}
