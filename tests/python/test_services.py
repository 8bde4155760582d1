"""`output.report_to` and `output.push_to_hub`, with W&B offline, a local MLflow store and a local Hub."""

import base64
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from support import column, command, lines, pairs, recipe, write, write_lines, write_recipe

TOKEN = "a-made-up-token-for-this-test"
LOCAL = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}


@pytest.fixture(autouse=True)
def recipe_file(folder):
    write_lines("pairs.jsonl", pairs())
    write_recipe("recipe.toml", recipe(data={"train": "pairs.jsonl", "eval": 0.2}))


@pytest.fixture
def server():
    """Serves the Hub's routes for an upload. With `is_broken`, it refuses all, and echoes the token."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            hub.tokens.add(self.headers["Authorization"])
            status, answer = (
                (403, {"error": f"{TOKEN} is refused"}) if hub.is_broken else (200, self.answer(body))
            )
            text = json.dumps(answer).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text)

        do_GET = do_POST

        def answer(self, body):
            if self.path == "/api/repos/create":
                hub.created = json.loads(body)
                return {"url": f"{hub.url}/owner/tuned"}
            if "/preupload/" in self.path:
                files = json.loads(body)["files"]
                return {
                    "files": [
                        {"path": file["path"], "uploadMode": "regular", "shouldIgnore": False}
                        for file in files
                    ]
                }
            if self.path == "/api/models/owner/tuned/commit/main":
                files = [
                    entry["value"] for entry in map(json.loads, body.splitlines()) if entry["key"] == "file"
                ]
                hub.files.update({file["path"]: base64.b64decode(file["content"]) for file in files})
                return {"commitUrl": f"{hub.url}/owner/tuned/commit/{'1' * 40}", "commitOid": "1" * 40}
            return {}

        def log_message(self, *_):
            pass

    hub = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    hub.url = f"http://127.0.0.1:{hub.server_port}"
    hub.is_broken = False
    hub.tokens = set()
    hub.files = {}
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    yield hub
    hub.shutdown()


def assert_no_token(*endings):
    assert all(TOKEN not in ended.stdout + ended.stderr for ended in endings)
    assert all(TOKEN.encode() not in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())


def wandb_history(file):
    from wandb.proto.wandb_internal_pb2 import Record

    data = file.read_bytes()
    rows = []
    # The file is a LevelDB log: blocks of 32 KiB, in which each record has a header of 7 bytes.
    position = 7
    parts = b""
    while position + 7 <= len(data):
        length = int.from_bytes(data[position + 4 : position + 6], "little")
        is_last_part = data[position + 6] in (1, 4)
        parts += data[position + 7 : position + 7 + length]
        position += 7 + length
        position += -position % 32768 if -position % 32768 < 7 else 0
        if is_last_part:
            items = Record.FromString(parts).history.item
            rows.append({item.key or item.nested_key[0]: json.loads(item.value_json) for item in items})
            parts = b""
    return [row for row in rows if row]


def test_both_trackers_get_every_step_in_one_run_across_a_resume(folder):
    from mlflow import MlflowClient

    store = f"sqlite:///{folder}/mlflow.db"
    environment = {
        **LOCAL,
        "MLFLOW_TRACKING_URI": store,
        "WANDB_API_KEY": TOKEN,
        "MLFLOW_TRACKING_TOKEN": TOKEN,
    }
    arguments = ["dpo", "recipe.toml", "--ranks=2", '--set=output.report_to=["wandb", "mlflow"]']
    stopped = command(*arguments, "--set=train.max_time=1ms", status=75, **environment)
    resumed = command(*arguments, **environment)
    assert "warning: " not in stopped.stderr + resumed.stderr
    assert_no_token(stopped, resumed)
    metrics = lines("run/metrics.jsonl")
    ids = json.loads(Path("run/trackers.json").read_text())
    assert ids["version"] == 1

    client = MlflowClient(store)
    (run,) = client.search_runs([client.get_experiment_by_name("zrl").experiment_id])
    assert (run.info.run_id, run.info.status, run.data.params["optimizer.lr"]) == (
        ids["runs"]["mlflow"],
        "FINISHED",
        "0.003",
    )
    for name in ("loss", "rewards/margins", "eval_loss"):
        logged = [(point.step, point.value) for point in client.get_metric_history(run.info.run_id, name)]
        assert logged == [(line["step"], line[name]) for line in metrics if name in line]

    # Offline, W&B writes a file for each process, which `wandb sync` joins by their id.
    files = sorted(Path("wandb").glob("offline-run-*/*.wandb"))
    assert [file.name for file in files] == [f"run-{ids['runs']['wandb']}.wandb"] * 2
    history = [row for file in files for row in wandb_history(file)]
    assert column(history, "train/global_step") == column(metrics, "step")
    assert column(history, "train/loss") == column(metrics, "loss")
    assert column(history, "eval/loss") == column(metrics, "eval_loss")

    command(*arguments, "--overwrite", **environment)
    assert not set(json.loads(Path("run/trackers.json").read_text())["runs"].values()) & set(
        ids["runs"].values()
    )


def test_a_tracker_that_fails_costs_only_a_warning(server):
    assert (
        "warning"
        not in command("dpo", "recipe.toml", "--set=output.report_to=none", ZRL_PYTHON="/no/python").stderr
    )
    server.is_broken = True
    Path("broken").mkdir()
    for source, python, words in [
        ("import not_installed", sys.executable, ["without wandb", "extra `wandb`", "without mlflow"]),
        ("import os; os._exit(9)", sys.executable, ["without output.report_to", "exit status: 9"]),
        ("", "/no/such/python", ["without output.report_to", "ZRL_PYTHON"]),
    ]:
        write("broken/wandb.py", source)
        environment = {
            "MLFLOW_TRACKING_URI": server.url,
            "MLFLOW_TRACKING_TOKEN": TOKEN,
            "PYTHONPATH": "broken",
            "ZRL_PYTHON": python,
        }
        arguments = [
            "dpo",
            "recipe.toml",
            "--ranks=2",
            "--overwrite",
            '--set=output.report_to=["wandb", "mlflow"]',
        ]
        ended = command(*arguments, **LOCAL, **environment)
        assert all(word in ended.stderr for word in words), ended.stderr
        assert Path("run/model/model.safetensors").exists()
        assert_no_token(ended)


def test_an_upload_that_fails_keeps_the_model_and_the_same_command_makes_it_up(server):
    environment = {
        "HF_ENDPOINT": server.url,
        "HF_TOKEN": TOKEN,
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_XET": "1",
    }
    arguments = ["dpo", "recipe.toml", "--ranks=2", "--set=output.push_to_hub=owner/tuned"]
    server.is_broken = True
    failed = command(*arguments, **environment)
    assert "warning: the model was not uploaded to owner/tuned" in failed.stderr and "403" in failed.stderr

    server.is_broken = False
    repeated = command(*arguments, **environment)
    assert "finished already" in repeated.stderr and "uploaded the model to owner/tuned" in repeated.stderr
    assert server.files == {path.name: path.read_bytes() for path in Path("run/model").iterdir()}
    assert f"Bearer {TOKEN}" in server.tokens
    assert_no_token(failed, repeated)

    def is_private():
        return server.created.get("private") or server.created.get("visibility") == "private"

    assert is_private()
    command(*arguments, "--set=output.hub_private=false", **environment)
    assert not is_private()
    assert "owner/name" in command(*arguments, "--set=output.push_to_hub=https://hub/x", status=2).stderr
