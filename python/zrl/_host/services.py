"""W&B and MLflow, each through its makers' client. Those are optional, and imported when needed."""

import os
import re
import secrets
import sys
import time
from collections.abc import Mapping
from typing import Any

SECRET_VARIABLE = re.compile(r"TOKEN|KEY|PASSWORD|SECRET")
# These are a URL's user and password, and the tokens of the Hub and of any Authorization header.
SECRET_TEXT = re.compile(r"(?<=://)[^/\s]+(?=@)|\bhf_\w{8,}|(?<=Bearer )\S+|(?<=Basic )\S+")
SHORTEST_SECRET = 6
LONGEST_MLFLOW_PARAMETER = 6000


class WeightsAndBiases:
    def __init__(self, run_id: str | None, name: str, config: Mapping[str, Any]) -> None:
        import wandb

        # As in TRL, a run that the user has started is used, and left open.
        self._is_users = wandb.run is not None
        self._run: Any = wandb.run or wandb.init(
            id=run_id or secrets.token_hex(8),
            resume="allow",
            project=os.environ.get("WANDB_PROJECT", "zrl"),
            name=os.environ.get("WANDB_NAME", name),
            settings=wandb.Settings(console="off"),
        )
        self._run.config.update(dict(config), allow_val_change=True)
        # W&B's own step cannot go back, as a run does that resumes from an earlier checkpoint.
        self._run.define_metric("*", step_metric="train/global_step")
        self.run_id: str = self._run.id

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Uses the names that TRL's charts have: `train/loss` and `eval/loss`."""
        named = {
            f"eval/{name.removeprefix('eval_')}" if name.startswith("eval_") else f"train/{name}": value
            for name, value in metrics.items()
        }
        self._run.log({**named, "train/global_step": step})

    def end(self, status: str | None) -> None:
        if not self._is_users:
            self._run.finish(exit_code=0 if status else 1)


class MLflow:
    def __init__(self, run_id: str | None, name: str, config: Mapping[str, Any]) -> None:
        import mlflow
        from mlflow.entities import Param

        self._client = mlflow.MlflowClient()
        if run_id:
            self._client.update_run(run_id, status="RUNNING")
        else:
            title = os.environ.get("MLFLOW_EXPERIMENT_NAME", "zrl")
            found = self._client.get_experiment_by_name(title)
            experiment = found.experiment_id if found else self._client.create_experiment(title)
            run_id = self._client.create_run(experiment, run_name=name).info.run_id
            values = {key: str(value) for key, value in config.items() if value is not None}
            parameters = [Param(key_of(key), text[:LONGEST_MLFLOW_PARAMETER]) for key, text in values.items()]
            self._client.log_batch(run_id, params=parameters)
        self.run_id = run_id

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        self._client.log_batch(
            self.run_id, [Metric(key_of(key), value, now, step) for key, value in metrics.items()]
        )

    def end(self, status: str | None) -> None:
        self._client.set_terminated(
            self.run_id, {"finished": "FINISHED", "stopped": "KILLED"}.get(status or "", "FAILED")
        )


def key_of(name: str) -> str:
    """Replaces the characters that MLflow refuses in a name, as those of `rewards/<lambda>/mean`."""
    return re.sub(r"[^\w\-. /]", "_", name)


def describe(error: BaseException, extra: str) -> str:
    """Returns a client's error as one line without credentials. zrl's `extra` installs the client."""
    if isinstance(error, ModuleNotFoundError):
        return f"{sys.executable} has no module {error.name}. Install zrl's extra `{extra}`"
    text = " ".join(f"{type(error).__name__}: {error}".split())
    for name, value in os.environ.items():
        if SECRET_VARIABLE.search(name) and len(value.strip()) >= SHORTEST_SECRET:
            text = text.replace(value.strip(), "***")
    return SECRET_TEXT.sub("***", text)
