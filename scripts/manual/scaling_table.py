"""Writes the table of large models in docs/scaling.md, from what `zrl plan` estimates."""

import argparse
import json
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..running import ZRL, output_of
from ..shapes import write_config

PAGE = Path("docs/scaling.md")
HEADER = (
    "| model | GPUs | s a step | tokens/s | MFU | GiB: GPU | host | pack | shard, expert, context ranks "
    "| layers recomputed | policy gathered | optimizer offloaded | reference first | `--set` |"
)
Plan = dict[str, Any]


@dataclass
class Model:
    recipe: str
    shape: str
    gpu_counts: tuple[int, ...]
    gpu: str = "h100-80gb"
    pairs_for_a_gpu: int = 4
    fewest_pairs: int = 32


MODELS = {
    "8B": Model("llama8b", "llama-3.1-8b", (1, 4, 8, 32, 128, 512)),
    "70B": Model("llama70b", "llama-3.1-70b", (1, 4, 8, 32, 128, 512)),
    "8B, long": Model("llama8b-long", "llama-3.1-8b", (8, 32), pairs_for_a_gpu=0, fewest_pairs=8),
    "DeepSeek-V3": Model("deepseek-v3-lora", "deepseek-v3", (8, 32), "h200"),
}


def fitting_plan(model: Model, folder: Path, gpus: int) -> tuple[Plan, str]:
    """Returns the plan on "auto", or with the setting that makes it fit."""

    def plan_with(setting: str) -> tuple[Plan, str]:
        batch_size = max(model.fewest_pairs, model.pairs_for_a_gpu * gpus)
        keys = [f"model.path={folder}", f"train.batch_size={batch_size}", *setting.split()]
        machine = [f"--gpu={model.gpu}", f"--ranks={gpus}"]
        command = [ZRL, "plan", f"recipes/{model.recipe}.toml", "--json", *machine]
        return json.loads(output_of(command + [f"--set={key}" for key in keys])), setting

    plan, setting = plan_with("")
    return (plan, setting) if plan["fits"] else plan_with(plan["changes"][0].replace("--set ", ""))


def row_of(name: str, gpus: int, plan: Plan, setting: str) -> str:
    policy = plan["models"]["policy"]
    cells = [
        name,
        gpus,
        f"{float(format(plan['seconds_per_step'], '.3g')):,g}",
        f"{float(format(plan['tokens_per_second'], '.2g')):,.0f}",
        f"{plan['mfu']:.0%}",
        f"{plan['peak_device_bytes'] / 2**30:.0f}",
        f"{plan['peak_host_bytes'] / 2**30:.0f}",
        f"{plan['pack_tokens']:,}",
        f"{policy['shard_ranks']}, {policy['expert_ranks']}, {plan['context_ranks']}",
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
        for name, model in MODELS.items():
            folder = write_config(model.shape, Path(scratch, name))
            lines += [row_of(name, gpus, *fitting_plan(model, folder, gpus)) for gpus in model.gpu_counts]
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
