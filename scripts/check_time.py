"""Holds the time of `zrl plan` against ten varied runs on the CPU, and its choices against hand-set ones.

None of these runs was used to set the model's constants. Each figure is the median of a few tries in turn.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import mean, median

from .running import MODEL, ZRL, Keys, output_of, random_model, steps_of, zrl_command

ESTIMATE_TOLERANCE = 0.25
CHOICE_TOLERANCE = 0.1
STEPS_IN_AN_EPOCH = 2
Case = tuple[str, int, Keys]


def estimated_cases(scratch: Path, long_rows: str) -> list[Case]:
    wide = random_model(scratch / "wide", 1536, 4096, 3, 12)
    narrow = random_model(scratch / "narrow", 384, 1024, 12, 12)
    experts = dict(model_type="mixtral", num_local_experts=16, num_experts_per_tok=4)
    sparse = random_model(scratch / "sparse", 768, 512, 5, 12, **experts)
    medium = random_model(scratch / "medium", 768, 2048, 6, 12)
    bf16 = {"train.precision": "bf16"}
    rollouts = {"grpo.rewards": "[{kind = 'regex', pattern = 'e'}]", "grpo.beta": 0.1, "grpo.samples": 4}
    return [
        ("sft", 1, wide),
        ("dpo", 2, wide | bf16 | {"model.persist_budget": 0}),
        ("dpo", 1, medium | {"data.train": long_rows, "train.batch_size": 1, "train.recompute": True}),
        ("sft", 1, medium | {"lora.rank": 32}),
        ("dpo", 1, wide | bf16 | {"lora.rank": 32, "model.quantize": "nf4"}),
        ("reward", 2, {"model.sharding": "replicated"}),
        ("kto", 1, narrow),
        ("sft", 1, sparse | {"train.batch_size": 12}),
        ("dpo", 4, narrow | {"model.shard_ranks": 2, "train.batch_size": 16}),
        ("grpo", 1, medium | rollouts | {"generation.max_tokens": 24, "train.batch_size": 3}),
    ]


def chosen_cases(scratch: Path) -> list[tuple[Case, list[Keys]]]:
    """Returns runs on "auto", one with memory to spare and one without, and settings to try by hand."""
    narrow = random_model(scratch / "narrow", 384, 1024, 12, 12) | {"train.batch_size": 16}
    sharded: Keys = {"model.persist_budget": 0}
    roomy: list[Keys] = [
        sharded,
        {"train.micro_tokens": 256},
        {"train.micro_tokens": 4096, "model.persist_budget": "8GiB"},
        {"model.sharding": "replicated"},
    ]
    cramped: list[Keys] = [
        sharded | {"train.recompute": True, "train.micro_tokens": 1024},
        sharded | {"train.recompute": False, "train.micro_tokens": 256},
        sharded | {"train.recompute": False, "train.micro_tokens": 512, "optimizer.offload": "disk"},
    ]
    return [(("dpo", 2, narrow), roomy), (("dpo", 2, narrow | {"train.memory": "1500MiB"}), cramped)]


def all_keys(own: Keys, usual: Keys) -> Keys:
    keys = usual | own
    rows = STEPS_IN_AN_EPOCH * keys["train.batch_size"]
    return keys | {"data.train": f"{{path = '{keys['data.train']}', limit = {rows}}}"}


def estimate(case: Case, usual: Keys) -> float:
    command, ranks, keys = case
    options = (f"--ranks={ranks}", f"--for={command}", "--json", "--read-data")
    return json.loads(output_of(zrl_command(ZRL, "plan", all_keys(keys, usual), *options)))[
        "seconds_per_step"
    ]


def measure(case: Case, usual: Keys) -> float:
    command, ranks, keys = case
    output_of(zrl_command(ZRL, command, all_keys(keys, usual), f"--ranks={ranks}", "--overwrite"))
    # The first epoch also pays for new memory.
    return mean(step["seconds"] for step in steps_of(usual["output.dir"])[STEPS_IN_AN_EPOCH:])


def named(keys: Keys) -> str:
    shown = {key: value for key, value in keys.items() if key not in ("model.init", "model.tokenizer")}
    return " ".join(f"{key}={getattr(value, 'name', value)}" for key, value in shown.items())


def check_estimates(cases: list[Case], usual: Keys, tries: int) -> bool:
    errors = []
    for case in cases:
        times = [(estimate(case, usual), measure(case, usual)) for _ in range(tries)]
        estimated, measured = map(median, zip(*times, strict=True))
        errors.append(estimated / measured - 1)
        command, ranks, keys = case
        print(f"{estimated:5.2f} of {measured:5.2f} s {errors[-1]:+5.0%}  {command} x {ranks} {named(keys)}")
    return max(map(abs, errors)) <= ESTIMATE_TOLERANCE


def check_choice(case: Case, by_hand: list[Keys], usual: Keys, tries: int) -> bool:
    command, ranks, keys = case
    settings = [{}, *by_hand]
    times = [[measure((command, ranks, keys | own), usual) for own in settings] for _ in range(tries)]
    medians = list(map(median, zip(*times, strict=True)))
    print(f"{command} x {ranks} {named(keys)}")
    for own, seconds in zip(settings, medians, strict=True):
        print(f"  {seconds:5.2f} s  {named(own) or 'auto'}")
    return medians[0] <= (1 + CHOICE_TOLERANCE) * min(medians)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("short_rows", help="a file of pairs of some dozens of tokens")
    parser.add_argument("long_rows", help="a file of pairs of up to 1,024 tokens")
    parser.add_argument("--tries", type=int, default=3)
    parser.add_argument(
        "--parts", nargs="+", choices=["estimates", "choices"], default=["estimates", "choices"]
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        usual = {
            "model.path": MODEL,
            "reference.cache": False,
            "data.train": options.short_rows,
            "train.epochs": 2,
            "train.batch_size": 8,
            "data.shuffle": False,
            "train.precision": "fp32",
            "train.device": "cpu",
            "train.save_every": "never",
            "output.dir": scratch / "run",
        }
        passed = []
        if "estimates" in options.parts:
            passed.append(check_estimates(estimated_cases(scratch, options.long_rows), usual, options.tries))
        if "choices" in options.parts:
            passed += [check_choice(*case, usual, options.tries) for case in chosen_cases(scratch)]
    if not all(passed):
        raise SystemExit("an estimate or a choice is off by more than its tolerance")


if __name__ == "__main__":
    main()
