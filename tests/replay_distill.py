"""Trains again on the samples of each distillation run that is named, with TRL's loss where TRL has one.

The metrics and the weights are left in the run's folder, as peer.json and peer.safetensors.
"""

import csv
import json
import sys
import tempfile
from pathlib import Path

import torch
from datasets import Dataset
from safetensors.torch import save_file
from transformers import AutoTokenizer
from trl import DistillationConfig, DistillationTrainer

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.oracle.numbers import load, trained  # noqa: E402
from tests.oracle.trl_settings import common_settings  # noqa: E402


def sampled_reverse_kl(student, teacher, inputs, temperature):
    """Returns the mean log-ratio of the sampled tokens, with the score-function estimate as its gradient."""
    tokens = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
    mask = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1)
    completions = inputs["completion_ids"]

    def logprobs(model):
        logits = model(tokens, attention_mask=mask).logits[:, -completions.size(1) - 1 : -1]
        return (logits / temperature).log_softmax(2).gather(2, completions[..., None])[..., 0]

    own = logprobs(student)
    log_ratios = (own - logprobs(teacher)).detach()
    return (log_ratios + log_ratios * (own - own.detach()))[inputs["completion_mask"].bool()].mean()


def replay(run, scratch):
    recipe = json.loads((run / "run.json").read_text())["recipe"]
    distill, generation, train = recipe["distill"], recipe["generation"], recipe["train"]
    samples = iter([json.loads(line) for line in (run / "samples.jsonl").read_text().splitlines()])
    teacher = load(recipe["teacher"]["path"])

    class Replaying(DistillationTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            return [next(samples)["completion_ids"] for _ in prompt_ids]

        def compute_loss(self, model, inputs, *rest, **options):
            if distill["loss"] == "reverse_kl":
                return sampled_reverse_kl(model, teacher, inputs, generation["temperature"])
            return super().compute_loss(model, inputs, *rest, **options)

    with open(recipe["data"]["train"][0], newline="") as file:
        prompts = [row["prompt"] for row in csv.DictReader(file) for _ in range(distill["samples"])]
    args = DistillationConfig(
        **common_settings(scratch),
        shuffle_dataset=False,
        per_device_train_batch_size=train["batch_size"] * distill["samples"],
        max_steps=train["max_steps"],
        learning_rate=recipe["optimizer"]["lr"],
        adam_epsilon=recipe["optimizer"]["epsilon"],
        lr_scheduler_type="constant",
        max_completion_length=generation["max_tokens"],
        temperature=generation["temperature"],
        beta=distill["beta"],
        logging_steps=1,
    )
    path = recipe["model"]["path"]
    trainer = Replaying(
        model=load(path),
        teacher_model=teacher,
        args=args,
        train_dataset=Dataset.from_list(
            [{"prompt": [{"role": "user", "content": text}]} for text in prompts]
        ),
        processing_class=AutoTokenizer.from_pretrained(path),
    )
    trainer.train()
    (run / "peer.json").write_text(json.dumps([line for line in trainer.state.log_history if "loss" in line]))
    weights = {name: value.detach() for name, value in trained(trainer.model).items()}
    save_file(weights, run / "peer.safetensors")


for name in sys.argv[1:]:
    with tempfile.TemporaryDirectory() as scratch:
        replay(Path(name), scratch)
