"""`zrl import`, against what TRL's own scripts make of the same files."""

import importlib
import json
from pathlib import Path

import pytest
import tomllib
from support import (
    MODEL,
    assert_same_metrics,
    column,
    command,
    lines,
    pairs,
    prompts,
    weights,
    write,
    write_lines,
)

import zrl

COMMON = f"""
    model_name_or_path: {MODEL}
    dataset_name: rows
    output_dir: run
    use_cpu: true
    bf16: false
    per_device_train_batch_size: 2
    gradient_accumulation_steps: 2
    adam_epsilon: 1.0e-4
    logging_steps: 1
    save_strategy: "no"
    disable_tqdm: true
"""
SEQUENTIAL = "train_sampling_strategy: sequential"


def imported(*files):
    ended = command("import", *files)
    Path("recipe.toml").write_text(ended.stdout)
    return tomllib.loads(ended.stdout)


def write_config(settings):
    """Writes config.yaml with these lines, which replace those of COMMON that have the same key."""
    by_key = {line.split(":")[0].strip(): line.strip() for line in [*COMMON.splitlines(), *settings]}
    Path("config.yaml").write_text("\n".join(by_key.values()))


def run_both(method, settings, rows, monkeypatch):
    """Runs config.yaml with TRL's script and, imported, with zrl. Returns the trainer, run and recipe."""
    import trl

    Path("rows").mkdir()
    write_lines("rows/train.jsonl", rows)
    write_config(settings)
    imported("config.yaml", f"--for={method}")
    run = zrl.train(method, "recipe.toml", ranks=2)

    trainers = []
    name = f"{method.upper()}Trainer"

    class Recorded(getattr(trl, name)):
        def save_model(self, *_, **__):
            trainers.append(self)

    monkeypatch.setattr(trl, name, Recorded)
    script = importlib.import_module(f"trl.scripts.{method}")
    parser = script.make_parser()
    script.main(
        *parser.parse_args_and_config(
            ["--config", "config.yaml", "--output_dir", "trl"], fail_with_unknown_args=False
        )
    )
    return trainers[0], run, json.loads((run.folder / "run.json").read_text())["recipe"]


def assert_same_optimizer(trainer, run, ours):
    theirs = trainer.args
    optimizer = ours["optimizer"]
    assert [optimizer[key] for key in ("lr", "weight_decay", "clip", "epsilon")] == [
        theirs.learning_rate,
        theirs.weight_decay,
        theirs.max_grad_norm,
        theirs.adam_epsilon,
    ]
    assert optimizer["betas"] == [theirs.adam_beta1, theirs.adam_beta2]
    assert (ours["train"]["seed"], ours["train"]["epochs"]) == (theirs.seed, theirs.num_train_epochs)


def conversations():
    return [{"messages": row["prompt"] + row["chosen"]} for row in pairs()[:10]]


def plain_pairs():
    return [{name: f" {turns[0]['content']}" for name, turns in row.items()} for row in pairs()[:10]]


def plain_completions():
    return [{"prompt": row["prompt"], "completion": row["chosen"]} for row in plain_pairs()]


SCHEDULED = [
    "learning_rate: 3e-3",
    "lr_scheduler_type: cosine",
    "warmup_steps: 0.2",
    "weight_decay: 0.1",
    "adam_beta2: 0.95",
]
MIXED = ["beta: 0.3", "loss_weights: [1, 0.5]", "label_smoothing: 0.1"]
ONE_PASS = ["per_device_train_batch_size: 4", "gradient_accumulation_steps: 1"]


@pytest.mark.parametrize(
    ("method", "settings", "rows"),
    [
        ("dpo", [*SCHEDULED, *MIXED, "loss_type: [robust, ipo]"], lambda: pairs()[:12]),
        ("dpo", [*SCHEDULED, *MIXED, "loss_type: [robust, sft]", *ONE_PASS], lambda: pairs()[:12]),
        (
            "dpo",
            ["learning_rate: 1.0e-3", "max_length: 40", "max_steps: 4", "max_grad_norm: 0.3"],
            plain_pairs,
        ),
        ("sft", [], conversations),
        (
            "sft",
            [*SCHEDULED, "lr_scheduler_type: cosine_with_min_lr", "lr_scheduler_kwargs: {min_lr_rate: 0.3}"],
            conversations,
        ),
        ("sft", [*SCHEDULED, "max_length: 40", "num_train_epochs: 1.5"], conversations),
        (
            "sft",
            ["learning_rate: 1.0e-3", "lr_scheduler_type: constant", "warmup_steps: 3"],
            plain_completions,
        ),
    ],
)
def test_an_imported_file_gives_trls_losses(method, settings, rows, monkeypatch):
    trainer, run, ours = run_both(method, [SEQUENTIAL, *settings], rows(), monkeypatch)
    assert_same_optimizer(trainer, run, ours)
    assert (ours["train"]["batch_size"], ours["data"]["max_length"]) == (4, trainer.args.max_length)
    assert_same_metrics(run, trainer, ["loss", "learning_rate", "grad_norm"], rel=1e-3)


@pytest.mark.parametrize(
    ("settings", "flags", "differs"),
    [
        (["loss_type: [robust, sft]"], [], True),
        (["loss_type: aot", *ONE_PASS], ["--ranks=2"], True),
        (["desirable_weight: 2"], [], True),
        (["loss_type: [robust, sft]", *ONE_PASS], [], False),
        (["loss_type: [robust, ipo]"], [], False),
        (["loss_type: apo_zero_unpaired"], [], False),
    ],
)
def test_a_loss_that_trl_computes_in_each_pass_is_pointed_out(settings, flags, differs):
    write_config(settings)
    assert ("in each pass" in command("import", "config.yaml", *flags).stdout) == differs


def test_an_imported_grpo_file_has_trls_settings(monkeypatch):
    settings = [
        *("num_generations: 2", "num_iterations: 2", "max_steps: 6"),
        *("max_completion_length: 8", "beta: 0.02"),
        *("temperature: 0.8", "top_k: 50", "epsilon_high: 0.28", "scale_rewards: none", "loss_type: dr_grpo"),
        *("reward_funcs: [think_format_reward, mine.length]", "reward_weights: [2.0, 0.5]"),
        *("use_peft: true", "lora_r: 4", "shuffle_dataset: false"),
    ]
    write("mine.py", "def length(completion_ids, **_):\n    return [sum(ids) for ids in completion_ids]")
    monkeypatch.syspath_prepend(".")
    trainer, run, ours = run_both("grpo", settings, prompts(), monkeypatch)
    theirs = trainer.args
    assert_same_optimizer(trainer, run, ours)

    grpo = ours["grpo"]
    assert ours["train"]["batch_size"] * grpo["samples"] == theirs.generation_batch_size
    assert len(run.metrics) * grpo["iterations"] == trainer.state.global_step
    renamed = {"samples": "num_generations", "iterations": "num_iterations", "loss": "loss_type"}
    for key in (
        *renamed,
        "beta",
        "epsilon",
        "epsilon_high",
        "scale_rewards",
        "importance_sampling_level",
        "mask_truncated_completions",
    ):
        assert grpo[key] == getattr(theirs, renamed.get(key, key)), key
    for key in ("temperature", "top_p", "top_k", "repetition_penalty"):
        assert ours["generation"][key] == getattr(theirs, key), key
    assert (ours["generation"]["max_tokens"], ours["data"]["shuffle"]) == (
        theirs.max_completion_length,
        theirs.shuffle_dataset,
    )
    assert list(lines("run/samples.jsonl")[0]["rewards"]) == trainer.reward_func_names
    assert column(grpo["rewards"], "weight") == trainer.reward_weights.tolist()

    adapter = json.loads((run.model / "adapter_config.json").read_text())
    lora = trainer.model.peft_config["default"]
    assert [adapter[key] for key in ("r", "lora_alpha", "lora_dropout")] == [
        lora.r,
        lora.lora_alpha,
        lora.lora_dropout,
    ]
    assert set(weights(run.model)) == {
        name.replace(".default", "")
        for name, value in trainer.model.named_parameters()
        if value.requires_grad
    }


ACCELERATE = """
    compute_environment: LOCAL_MACHINE
    distributed_type: DEEPSPEED
    deepspeed_config:
      zero_stage: 3
      offload_optimizer_device: cpu
      offload_param_device: none
      zero3_init_flag: true
    mixed_precision: bf16
    num_machines: 2
    num_processes: 16
"""
DEEPSPEED = {
    "train_batch_size": 64,
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_clipping": 0.5,
    "bf16": {"enabled": "auto"},
    "scheduler": {"type": "OneCycle"},
    "zero_optimization": {
        "stage": 3,
        "offload_param": {"device": "nvme", "nvme_path": "/scratch"},
        "stage3_param_persistence_threshold": 1e4,
        "reduce_bucket_size": 5e8,
    },
}


def test_the_launchers_files_give_the_batch_size_and_the_placement():
    write("dpo.yaml", COMMON)
    write("zero3.yaml", ACCELERATE)
    ours = imported("zero3.yaml", "dpo.yaml")
    assert (ours["train"]["batch_size"], ours["model"]["sharding"], ours["optimizer"]["offload"]) == (
        64,
        "full",
        "cpu",
    )
    assert (
        "dpo" in ours and "offload" not in ours["model"] and "--ranks 16" in Path("recipe.toml").read_text()
    )
    assert imported("dpo.yaml", "zero3.yaml", "--ranks=2")["train"]["batch_size"] == 8

    write("ds.json", json.dumps(DEEPSPEED))
    ours = imported("dpo.yaml", "ds.json")
    assert (ours["train"]["batch_size"], ours["optimizer"]["clip"], ours["output"]["offload_dir"]) == (
        64,
        0.5,
        "/scratch",
    )
    assert (ours["model"]["offload"], ours["model"]["persist_below"]) == ("disk", 10_000)
    assert "#   scheduler.type: " in Path("recipe.toml").read_text()
    write("dpo.yaml", COMMON + "    deepspeed: ds.json")
    assert imported("dpo.yaml") == ours
    write(
        "named.yaml", "distributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: elsewhere.json}"
    )
    write("plain.yaml", COMMON)
    assert "deepspeed_config_file" in command("import", "plain.yaml", "named.yaml").stderr
    assert "train_batch_size is 64" in command("import", "dpo.yaml", "--ranks=3", status=2).stderr


def test_each_key_that_is_not_carried_over_is_listed_and_no_token_is_shown():
    lost = [
        "optim: adafactor",
        "lr_scheduler_type: polynomial",
        "loss_type: bnpo",
        "neftune_noise_alpha: 5",
        "hub_token: hf_made_up",
    ]
    lost += ["steps_per_generation: 4", "eval_strategy: epoch", "report_to: [wandb, trackio]"]
    write_config([*lost, "num_generations: 2", '"odd\\nkey = 1": 2'])
    ended = command("import", "config.yaml")
    for key in (line.split(":")[0] for line in lost):
        assert f"#   {key}: " in ended.stdout and key in ended.stderr, key
    assert "#   disable_tqdm\n" in ended.stdout and "disable_tqdm" not in ended.stderr
    assert "hf_made_up" not in ended.stdout + ended.stderr
    ours = tomllib.loads(ended.stdout)
    assert ours["output"] == {"dir": "run", "report_to": ["wandb"]} and ours["data"]["eval_split"] == "test"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["missing.yaml"], "missing.yaml"),
        (["list.yaml"], "holds no settings"),
        (["broken.yaml"], "cannot read broken.yaml"),
        (["nan.yaml"], "learning_rate is not a finite number"),
        (["aliases.yaml"], "too many aliases"),
        (["zero3.yaml"], "none of these files is TRL's"),
        (["dpo.yaml", "dpo.yaml"], "both look like TRL's"),
        (["dpo.yaml", "--for=grpo"], "num_generations (8) does not divide"),
    ],
)
def test_bad_files_are_refused(files, message):
    for name, text in {"dpo": COMMON, "zero3": ACCELERATE, "list": "- 1", "broken": "a: [1"}.items():
        write(f"{name}.yaml", text)
    write("nan.yaml", "learning_rate: .nan")
    write("aliases.yaml", f"a: &a [{'1,' * 5000}]\nb: [{'*a,' * 5000}]")
    assert message in command("import", *files, status=2).stderr


def test_a_guessed_trainer_is_announced_and_an_orpo_file_gets_its_loss():
    write("llama-orpo.yaml", COMMON + "    beta: 0.05")
    ended = command("import", "llama-orpo.yaml")
    assert tomllib.loads(ended.stdout)["dpo"] == {"loss": "orpo", "beta": 0.05}
    assert "taken for dpo" in ended.stderr and "ORPO" in ended.stderr


def test_slices_mixers_and_hybrid_sharding_are_carried_over():
    write_config(["dataset_train_split: train[:2]", "bf16: yes"])
    write("fsdp.yaml", "distributed_type: FSDP\nfsdp_config: {fsdp_sharding_strategy: HYBRID_SHARD}")
    ours = imported("config.yaml", "fsdp.yaml")
    assert (ours["data"]["train"], ours["data"]["split"]) == ([{"path": "rows", "limit": 2}], "train")
    assert (ours["model"]["shard_ranks"], ours["train"]["precision"]) == ("node", "bf16")

    write_config(["datasets: [{path: json, data_files: a.jsonl, split: 'train[:2]'}]"])
    assert imported("config.yaml")["data"]["train"] == [{"path": "a.jsonl", "limit": 2}]
    write_config(["dataset_train_split: train[10%:]"])
    assert "dataset_train_split" in command("import", "config.yaml").stderr

    write_config(["dataset_mixer: {owner/chat-v0.1: 0.5}", "dataset_splits: [train_sft, test_sft]"])
    data = imported("config.yaml")["data"]
    assert data["train"] == [{"path": "owner/chat-v0.1", "split": "train_sft", "weight": 0.5}]
    assert data["eval"] == [{"path": "owner/chat-v0.1", "split": "test_sft"}]


def test_ranks_that_share_their_rows_count_once_in_the_batch_size():
    write_config([])
    launcher = (
        "distributed_type: FSDP\nnum_processes: 8\nparallelism_config:\n  parallelism_config_cp_size: {}"
    )
    write("apart.yaml", launcher.format(1))
    write("shared.yaml", launcher.format(4))
    apart, shared = (imported("config.yaml", f"{name}.yaml")["train"] for name in ("apart", "shared"))
    assert (shared["context_ranks"], 4 * shared["batch_size"]) == (4, apart["batch_size"])
    assert "context_ranks" not in apart


def test_a_system_prompt_a_prompt_column_and_an_inline_template_reach_the_tokens():
    from transformers import AutoTokenizer

    write_lines("rows.jsonl", [{"task": "Why?"}])
    template = "{% for m in messages %}{{ m.role }}={{ m.content }};\\n{% endfor %}"
    settings = ["dataset_name: rows.jsonl", "dataset_prompt_column: task", "system_prompt: Be brief."]
    write_config(
        [*settings, f'chat_template: "{template}"', "num_generations: 2", "reward_funcs: [accuracy]"]
    )
    assert "reward_funcs" in command("import", "config.yaml").stderr
    imported("config.yaml")
    row = json.loads(command("data", "recipe.toml", "--json").stdout)
    assert AutoTokenizer.from_pretrained(MODEL).decode(row["prompt_ids"]) == "system=Be brief.;\nuser=Why?;\n"
