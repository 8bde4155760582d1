"""Writes the table of Llama-3.1-8B and 70B in docs/scaling.md, from what `zrl plan` estimates."""

import argparse
import json
import re
import tempfile
from pathlib import Path
from typing import Any

from ..running import ZRL, output_of
from ..shapes import write_config

PAGE = Path("docs/scaling.md")
HEADER = (
    "| model | GPUs | s a step | tokens/s | MFU | GiB: GPU | host | pack | layers recomputed "
    "| policy gathered | optimizer offloaded | reference first | `--set` |"
)
# Each model has its recipe and its published shape.
MODELS = {"8B": ("llama8b", "llama-3.1-8b"), "70B": ("llama70b", "llama-3.1-70b")}
GPUS = (1, 4, 8, 32, 128, 512)
GROUPS = (8, 16, 32, 64, 128)
PAIRS_FOR_A_GPU = 4
FEWEST_PAIRS = 32
# A key is worth setting if it saves this share of the time.
WORTHWHILE_GAIN = 0.02
Plan = dict[str, Any]


def fastest_plan(recipe: str, folder: Path, gpus: int) -> tuple[Plan, str]:
    """Returns the plan on "auto", or with the setting that makes it fit or makes it faster."""

    def plan_with(setting: str) -> tuple[Plan, str]:
        batch_size = max(FEWEST_PAIRS, PAIRS_FOR_A_GPU * gpus)
        keys = [f"model.path={folder}", f"train.batch_size={batch_size}", *setting.split()]
        command = [ZRL, "plan", f"recipes/{recipe}.toml", "--json", "--gpu=h100-80gb", f"--ranks={gpus}"]
        return json.loads(output_of(command + [f"--set={key}" for key in keys])), setting

    best = plan_with("")
    if not best[0]["fits"]:
        return plan_with(best[0]["changes"][0].replace("--set ", ""))
    for plan, setting in (plan_with(f"model.shard_ranks={group}") for group in GROUPS if group < gpus):
        if plan["fits"] and plan["seconds_per_step"] < (1 - WORTHWHILE_GAIN) * best[0]["seconds_per_step"]:
            best = plan, setting
    return best


def row_of(name: str, gpus: int, plan: Plan, setting: str) -> str:
    policy = plan["models"]["policy"]
    cells = [
        name,
        gpus,
        f"{plan['seconds_per_step']:.3g}",
        f"{float(format(plan['tokens_per_second'], '.2g')):,.0f}",
        f"{plan['mfu']:.0%}",
        f"{plan['peak_device_bytes'] / 2**30:.0f}",
        f"{plan['peak_host_bytes'] / 2**30:.0f}",
        f"{plan['pack_tokens']:,}",
        plan["recomputed_layers"],
        f"{policy['persistent_parameters'] / policy['parameters']:.0%}" if policy["shard_ranks"] > 1 else "",
        f"{policy['optimizer']['host_bytes'] / sum(policy['optimizer'].values()):.0%}",
        "yes" if plan["scored_first"] else "no",
        f"`{setting}`" if setting else "",
    ]
    return f"| {' | '.join(map(str, cells))} |"


def table() -> str:
    lines = [HEADER, "| --- " * (HEADER.count("|") - 1) + "|"]
    with tempfile.TemporaryDirectory() as scratch:
        for name, (recipe, shape) in MODELS.items():
            folder = write_config(shape, Path(scratch, name))
            lines += [row_of(name, gpus, *fastest_plan(recipe, folder, gpus)) for gpus in GPUS]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the page is out of date")
    checks = parser.parse_args().check
    page = PAGE.read_text()
    updated, tables = re.subn(r"(?m)^\| model \| GPUs \|.*\n(\|.*\n)*", table(), page)
    if tables != 1 or (checks and updated != page):
        raise SystemExit(
            f"the table in {PAGE} is missing or out of date: run python -m scripts.manual.scaling_table"
        )
    if not checks:
        PAGE.write_text(updated)


if __name__ == "__main__":
    main()
