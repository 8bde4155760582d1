"""Drives a server with OpenAI's own client. tests/cli/serve.rs starts both, in a folder with the fixtures."""

import csv
import io
import json
import math
import tarfile
import time

import openai

# Strict validation makes the client check every response against its types.
client = openai.OpenAI(_strict_response_validation=True)
jobs = client.fine_tuning.jobs


def finished(job):
    while job.status in ("queued", "running"):
        time.sleep(0.05)
        job = jobs.retrieve(job.id)
    return job


def raises(kind, call):
    try:
        call()
    except kind:
        return True
    return False


def preference(row):
    return {
        "input": {"messages": [{"role": "user", "content": row["prompt"]}]},
        "preferred_output": [{"role": "assistant", "content": row["chosen"]}],
        "non_preferred_output": [{"role": "assistant", "content": row["rejected"]}],
    }


assert raises(openai.AuthenticationError, client.with_options(api_key="another").files.list)

with open("fixtures/pairs.csv", newline="") as file:
    lines = "\n".join(json.dumps(preference(row)) for row in csv.DictReader(file)).encode()
data = client.files.create(file=("pairs.jsonl", lines), purpose="fine-tune")
assert client.files.wait_for_processing(data.id).bytes == len(lines)
assert client.files.content(data.id).content == lines

[base] = client.models.list()
sft = finished(
    jobs.create(model=base.id, training_file=data.id, suffix="first", hyperparameters={"n_epochs": 2})
)
assert sft.status == "succeeded" and sft.fine_tuned_model == f"ft:tied:first:{sft.id}", sft

settings = {"beta": 0.2, "batch_size": 4, "n_epochs": "auto", "learning_rate_multiplier": 0.5}
dpo = jobs.create(
    model=sft.fine_tuned_model,
    training_file=data.id,
    validation_file=data.id,
    method={"type": "dpo", "dpo": {"hyperparameters": settings}},
    seed=7,
    metadata={"round": "2"},
)
dpo = finished(dpo)
assert dpo.status == "succeeded" and dpo.seed == 7 and dpo.method.dpo.hyperparameters.beta == 0.2, dpo
assert dpo.evaluation["eval_loss"] < math.log(2)

# Pages of four make the client follow the cursor.
steps = [event.data for event in jobs.list_events(dpo.id, limit=4) if event.type == "metrics"]
assert [step["step"] for step in steps] == [6, 5, 4, 3, 2, 1]
assert abs(steps[-1]["train_loss"] - math.log(2)) < 1e-6 and steps[-1]["learning_rate"] == 1.5e-3

[checkpoint] = jobs.checkpoints.list(dpo.id)
assert (checkpoint.step_number, checkpoint.fine_tuned_model_checkpoint) == (6, dpo.fine_tuned_model)
assert checkpoint.metrics.train_loss == steps[0]["train_loss"]
assert checkpoint.metrics.full_valid_loss == dpo.evaluation["eval_loss"]
assert dpo.trained_tokens == round(sum(step["tokens_per_second"] * step["seconds"] for step in steps))

assert [client.models.retrieve(model.id) for model in client.models.list()] == list(client.models.list())
assert client.models.retrieve(dpo.id).id == dpo.fine_tuned_model
assert raises(openai.NotFoundError, lambda: client.models.retrieve("owner/unknown"))

assert client.files.retrieve(dpo.result_files[0]).bytes > 10_000
with tarfile.open(fileobj=io.BytesIO(client.files.content(dpo.result_files[0]).content)) as archive:
    assert json.load(archive.extractfile("adapter_config.json"))["r"] == 16
    assert archive.getmember("adapter_model.safetensors").size > 10_000

endless = jobs.create(
    model=base.id, training_file=data.id, extra_body={"settings": {"train.max_steps": 99_999}}
)
assert jobs.cancel(endless.id).status == "cancelled"
assert [job.id for job in jobs.list(limit=1)] == [endless.id, dpo.id, sft.id]
assert [job.id for job in jobs.list(metadata={"round": "2"})] == [dpo.id]
assert raises(openai.BadRequestError, lambda: jobs.cancel(sft.id))
assert raises(openai.NotFoundError, lambda: jobs.create(model="another", training_file=data.id))
assert client.files.delete(data.id).deleted and not list(client.files.list())
