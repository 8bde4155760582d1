"""Times TRL or transformers on random weights. Its one argument is a job of `peers.py`, as JSON."""

import json
import re
import sys
import time
from importlib import metadata
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, TrainerCallback

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
# Most CPUs are far slower in bf16.
COMPUTE_DTYPE = torch.bfloat16 if ON_GPU else torch.float32
# The last three speed transformers up if the machine has them.
PACKAGES = (
    "trl",
    "transformers",
    "peft",
    "accelerate",
    "liger-kernel",
    "fla-core",
    "causal-conv1d",
    "kernels",
)
WARM_UP_TOKENS = 4


def now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.times.append(now())

    on_step_end = on_train_begin


def random_model(job: SimpleNamespace, dtype: torch.dtype) -> Any:
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(job.model), dtype=dtype)


def read_rows(job: SimpleNamespace) -> list[dict[str, str]]:
    return [json.loads(line) for line in Path(job.rows).read_text().splitlines()]


def make_trainer(job: SimpleNamespace, clock: Clock) -> Any:
    # Decoding needs none of these, and they take seconds to import.
    import trl
    from datasets import Dataset
    from peft import LoraConfig

    settings = dict(
        output_dir=job.scratch,
        per_device_train_batch_size=job.micro_batch_size,
        gradient_accumulation_steps=job.batch_size // job.micro_batch_size,
        max_steps=job.steps,
        bf16=ON_GPU,
        use_cpu=not ON_GPU,
        gradient_checkpointing=job.gradient_checkpointing,
        # Liger's kernels are written in Triton, which needs a GPU.
        use_liger_kernel=job.liger and ON_GPU,
        # zrl adds no balancing loss by default.
        router_aux_loss_coef=0.0,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    has_fp32_weights = not job.lora_targets and not job.pure_bf16
    arguments = dict(
        model=random_model(job, torch.float32 if has_fp32_weights else COMPUTE_DTYPE),
        train_dataset=Dataset.from_list(read_rows(job)),
        processing_class=PreTrainedTokenizerFast.from_pretrained(job.model),
        callbacks=[clock],
    )
    if job.lora_targets:
        arguments["peft_config"] = LoraConfig(
            r=job.lora_rank,
            lora_alpha=2 * job.lora_rank,
            target_modules=job.lora_targets,
            task_type="CAUSAL_LM",
        )

    if job.command == "grpo":

        def reward(completions: list[str], **_: Any) -> list[float]:
            return [float(bool(re.search(job.reward_pattern, text))) for text in completions]

        settings |= dict(
            num_generations=job.samples, max_completion_length=job.new_tokens, shuffle_dataset=False
        )
        return trl.GRPOTrainer(args=trl.GRPOConfig(**settings), reward_funcs=reward, **arguments)

    settings |= dict(train_sampling_strategy="sequential", max_length=job.max_length)
    if job.command == "sft":
        return trl.SFTTrainer(args=trl.SFTConfig(**settings), **arguments)
    if job.precomputes_reference:
        settings["precompute_ref_log_probs"] = True
    elif not job.lora_targets:
        arguments["ref_model"] = random_model(job, COMPUTE_DTYPE)
    return trl.DPOTrainer(args=trl.DPOConfig(**settings), **arguments)


def count_liger_modules(model: torch.nn.Module) -> int:
    """Liger patches nothing in a family that it does not know, so asking for it is no proof that it ran."""
    origins = (getattr(module.forward, "__module__", None) or "" for module in model.modules())
    return sum(origin.startswith("liger_kernel") for origin in origins)


def train(job: SimpleNamespace) -> dict[str, Any]:
    clock = Clock()
    trainer = make_trainer(job, clock)
    trainer.train()

    logs = [line for line in trainer.state.log_history if "loss" in line]
    steps = [
        {"seconds": end - start, "loss": line["loss"]}
        for (start, end), line in zip(pairwise(clock.times), logs, strict=True)
    ]
    # The first step warms up. TRL's count of tokens is cumulative, and leaves out padding.
    seconds, tokens = clock.times[-1] - clock.times[1], logs[-1]["num_tokens"] - logs[0]["num_tokens"]
    liger_modules = count_liger_modules(trainer.model)
    has_fla = ON_GPU and "fla.ops.gated_delta_rule" in sys.modules
    return {
        "peer": f"TRL {'with' if liger_modules else 'without'} Liger"
        + has_fla * ", with flash-linear-attention",
        "liger_modules": liger_modules,
        "attention": trainer.model.config._attn_implementation,
        "steps": steps,
        "seconds_per_step": seconds / (len(steps) - 1),
        "tokens_per_step": round(tokens / (len(steps) - 1)),
        "tokens_per_second": tokens / seconds,
    }


def generate(job: SimpleNamespace) -> dict[str, Any]:
    model = random_model(job, COMPUTE_DTYPE).eval()
    tokenizer = PreTrainedTokenizerFast.from_pretrained(job.model)
    ids = tokenizer([row["prompt"] for row in read_rows(job)], return_tensors="pt").input_ids.to(DEVICE)
    sampling = dict(
        attention_mask=torch.ones_like(ids), do_sample=True, top_k=0, num_return_sequences=job.samples
    )
    for tokens in (WARM_UP_TOKENS, job.new_tokens):
        began = now()
        sequences = model.generate(ids, min_new_tokens=tokens, max_new_tokens=tokens, **sampling)
        seconds = now() - began
    return {
        "peer": "transformers' generate",
        "attention": model.config._attn_implementation,
        "seconds_per_step": seconds / job.new_tokens,
        "tokens_per_second": len(sequences) * job.new_tokens / seconds,
    }


def version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def main() -> None:
    job = SimpleNamespace(**json.loads(sys.argv[1]))
    if not getattr(job, "fla", False):
        # transformers uses the package whenever it can import it.
        sys.modules["fla"] = None  # type: ignore[assignment]
    result = generate(job) if job.command == "generate" else train(job)
    result["peak_bytes"] = torch.cuda.max_memory_reserved() if ON_GPU else None
    result["versions"] = {package: version_of(package) for package in PACKAGES}
    staged = Path(job.result).with_suffix(".new")
    staged.write_text(json.dumps(result))
    staged.replace(job.result)


if __name__ == "__main__":
    main()
