"""Lets TRL score and train on the samples of each GRPO run that is named.

TRL's metrics and weights are left in the run's folder, as trl.json and trl.safetensors.
"""

import csv
import json
import re
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from datasets import Dataset
from safetensors.torch import save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer
from trl.rewards import get_soft_overlong_punishment

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.oracle.numbers import load, trained  # noqa: E402
from tests.oracle.trl_settings import common_settings  # noqa: E402

SAME_NAMES = ("beta", "epsilon", "epsilon_high", "importance_sampling_level", "mask_truncated_completions")


def reward_of(rule, recipe):
    def regex(completions, **_):
        return [float(bool(re.search(rule["pattern"], turns[0]["content"]))) for turns in completions]

    def length(completion_ids, **_):
        return [
            -abs(len(ids) - rule["target"]) / recipe["generation"]["max_tokens"] for ids in completion_ids
        ]

    if rule["kind"] == "overlong":
        return get_soft_overlong_punishment(recipe["generation"]["max_tokens"], rule["soft_punish_cache"])
    if rule["kind"] == "model":
        return AutoModelForSequenceClassification.from_pretrained(recipe["reward_model"]["path"])
    return {"regex": regex, "length": length}[rule["kind"]]


def sampled_distribution(model, prompt, completion, generation):
    """Returns each token's log-prob and sampling mask, by transformers' logits processors."""
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(generation["repetition_penalty"]),
        transformers.TemperatureLogitsWarper(generation["temperature"]),
        transformers.TopKLogitsWarper(generation["top_k"] or 512 if is_filtered(generation) else 10**9),
        transformers.TopPLogitsWarper(generation["top_p"]),
        transformers.MinPLogitsWarper(generation["min_p"]),
    ]
    tokens = torch.tensor([prompt + completion])
    with torch.no_grad():
        logits = model(tokens).logits
    logprobs, masks = [], []
    for position, token in enumerate(completion, len(prompt)):
        scores = transformers.LogitsProcessorList(processors)(tokens[:, :position], logits[:, position - 1])[
            0
        ]
        logprobs.append(scores.log_softmax(0)[token].item())
        masks.append(scores.isfinite().nonzero()[:, 0].tolist())
    return logprobs, masks


def is_filtered(generation):
    return generation["top_k"] > 0 or generation["top_p"] < 1 or generation["min_p"] > 0


def replay(run, scratch):
    recipe = json.loads((run / "run.json").read_text())["recipe"]
    grpo, generation, train = recipe["grpo"], recipe["generation"], recipe["train"]
    samples = iter([json.loads(line) for line in (run / "samples.jsonl").read_text().splitlines()])

    class Replaying(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            completions = [next(samples)["completion_ids"] for _ in prompt_ids]
            if grpo["sampler_correction"] == "none":
                return completions, None, None
            pairs = zip(prompt_ids, completions, strict=True)
            logprobs, masks = zip(
                *(sampled_distribution(self.model, *pair, generation) for pair in pairs), strict=True
            )
            return completions, list(logprobs), list(masks) if is_filtered(generation) else None

        def _compute_loss(self, *arguments, **keywords):
            # TRL corrects its loss only for vLLM's samples.
            self.use_vllm = grpo["sampler_correction"] != "none"
            loss = super()._compute_loss(*arguments, **keywords)
            self.use_vllm = False
            return loss

    with open(recipe["data"]["train"][0], newline="") as file:
        rows = [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in csv.DictReader(file)]
    args = GRPOConfig(
        **common_settings(scratch),
        shuffle_dataset=False,
        per_device_train_batch_size=train["batch_size"] * grpo["samples"],
        max_steps=train["max_steps"] * grpo["iterations"],
        learning_rate=recipe["optimizer"]["lr"],
        adam_epsilon=recipe["optimizer"]["epsilon"],
        lr_scheduler_type="constant",
        num_generations=grpo["samples"],
        num_iterations=grpo["iterations"],
        max_completion_length=generation["max_tokens"],
        temperature=generation["temperature"],
        loss_type=grpo["loss"],
        scale_rewards=grpo["scale_rewards"] or "group",
        reward_weights=[rule.get("weight", 1.0) for rule in grpo["rewards"]],
        vllm_importance_sampling_mode="token_mask"
        if grpo["sampler_correction"] == "mask"
        else "token_truncate",
        logging_steps=grpo["iterations"],
        **{key: grpo[key] for key in SAME_NAMES},
    )
    path = recipe["model"]["path"]
    trainer = Replaying(
        load(path),
        [reward_of(rule, recipe) for rule in grpo["rewards"]],
        args=args,
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(path),
    )
    # TRL takes a completion as cut unless it ends with one of these tokens.
    trainer.eos_token_ids += trainer.processing_class.convert_tokens_to_ids(generation["stop"])
    if grpo["beta"]:
        trainer.ref_model.load_state_dict(load(recipe["reference"]["path"]).state_dict())
    trainer.train()
    (run / "trl.json").write_text(json.dumps([line for line in trainer.state.log_history if "loss" in line]))
    save_file(
        {name: value.detach() for name, value in trained(trainer.model).items()}, run / "trl.safetensors"
    )


for name in sys.argv[1:]:
    with tempfile.TemporaryDirectory() as scratch:
        replay(Path(name), scratch)
