"""`output.report_to` and `output.push_to_hub`, with W&B offline, a local MLflow store and a local Hub."""

import base64
import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from support import (
    PATIENCE,
    REPOSITORY,
    column,
    command,
    lines,
    pairs,
    recipe,
    write,
    write_lines,
    write_recipe,
)

from zrl._channel import VERSION
from zrl._host.published import published_files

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
            status, answer = 200, {}
            if hub.is_broken or (hub.refuses_commits and "/commit/" in self.path):
                status, answer = 403, {"error": f"{TOKEN} is refused"}
            elif self.path == "/api/models/owner/tuned" and hub.is_private is None:
                status = 404
            else:
                answer = self.answer(body)
            text = json.dumps(answer).encode()
            self.send_response(status)
            if status == 404:
                self.send_header("X-Error-Code", "RepoNotFound")
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text)

        do_GET = do_POST

        def answer(self, body):
            if self.path == "/api/whoami-v2":
                return {"name": "owner", "auth": {"accessToken": hub.access}}
            if self.path == "/api/models/owner/tuned":
                return {"id": "owner/tuned", "private": hub.is_private}
            if "/tree/" in self.path:
                return [{"type": "file", "path": name, "size": 1, "oid": "0" * 40} for name in hub.files]
            if self.path == "/api/repos/create":
                asked = json.loads(body)
                if hub.is_private is None:
                    hub.is_private = bool(asked.get("private") or asked.get("visibility") == "private")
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
                hub.commits += 1
                for entry in map(json.loads, body.splitlines()):
                    if entry["key"] == "file":
                        hub.files[entry["value"]["path"]] = base64.b64decode(entry["value"]["content"])
                    elif entry["key"] == "deletedFile":
                        del hub.files[entry["value"]["path"]]
                return {"commitUrl": f"{hub.url}/owner/tuned/commit/{'1' * 40}", "commitOid": "1" * 40}
            return {}

        def log_message(self, *_):
            pass

    hub = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    hub.url = f"http://127.0.0.1:{hub.server_port}"
    hub.is_broken = False
    hub.refuses_commits = False
    # The repository does not exist while this is None.
    hub.is_private = None
    hub.access = {"role": "write"}
    hub.commits = 0
    hub.environment = {
        "HF_ENDPOINT": hub.url,
        "HF_TOKEN": TOKEN,
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_XET": "1",
    }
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
    environment = server.environment
    arguments = ["dpo", "recipe.toml", "--ranks=2", "--set=output.push_to_hub=owner/tuned"]
    server.refuses_commits = True
    failed = command(*arguments, status=1, **environment)
    assert "error: the model was not uploaded to owner/tuned" in failed.stderr and "403" in failed.stderr

    server.refuses_commits = False
    repeated = command(*arguments, **environment)
    assert "finished already" in repeated.stderr and "uploaded the model to owner/tuned" in repeated.stderr
    assert server.files == {path.name: path.read_bytes() for path in Path("run/model").iterdir()}
    assert f"Bearer {TOKEN}" in server.tokens
    assert_no_token(failed, repeated)

    assert server.is_private
    server.is_private = None
    command(*arguments, "--set=output.hub_private=false", **environment)
    assert server.is_private is False
    assert "owner/name" in command(*arguments, "--set=output.push_to_hub=https://hub/x", status=2).stderr


def test_a_public_repository_or_a_missing_token_is_refused_before_the_first_step(server):
    arguments = ["dpo", "recipe.toml", "--ranks=2", "--set=output.push_to_hub=owner/tuned"]
    server.is_private = False
    assert "is a public repository" in command(*arguments, status=2, **server.environment).stderr
    assert "needs a token" in command(*arguments, status=2, **{**server.environment, "HF_TOKEN": ""}).stderr
    assert not list(Path().glob("run/checkpoints/*")) and server.commits == 0


@contextmanager
def worker_with(environment):
    """Yields a function that calls a worker as a rank does. The Hub's client needs a new process."""
    rank, other_end = socket.socketpair()
    rank.settimeout(PATIENCE)
    arguments = [sys.executable, "-m", "zrl._worker"]
    with other_end:
        worker = subprocess.Popen(arguments, stdin=other_end, env={**os.environ, **environment})

    def call(name, **arguments):
        message = {
            "version": VERSION,
            "id": 1,
            "call": name,
            "arguments": {"repo": "owner/tuned", **arguments},
        }
        print(json.dumps(message), file=channel, flush=True)
        return json.loads(channel.readline())

    with worker, rank, rank.makefile("rw") as channel:
        yield call


def test_the_check_refuses_what_would_fail_or_publish_and_changes_nothing(server):
    def assert_refused(words):
        reply = call("check_hub", is_private=True)
        assert words in reply["error"] and reply["is_input"] and TOKEN not in reply["error"]

    def scoped(permission):
        return {"role": "fineGrained", "fineGrained": {"scoped": [{"permissions": [permission]}]}}

    with worker_with(server.environment) as call:
        assert call("check_hub", is_private=True)["result"] is None and server.is_private is None
        for server.access in ({"role": "read"}, scoped("repo.content.read")):
            assert_refused("read-only token")
        server.access = scoped("repo.write")
        server.is_private = False
        assert_refused("owner/tuned is a public repository")
        assert call("check_hub", is_private=False)["result"] is None
        assert "public repository" in call("push_to_hub", folder=".", is_private=True)["error"]
        server.is_broken = True
        assert_refused("refuses the token")
    assert server.commits == 0

    write("huggingface_hub.py", "import not_installed")
    with worker_with(server.environment) as call:
        assert_refused("extra `hub`")
    Path("huggingface_hub.py").unlink()
    with worker_with({**server.environment, "HF_TOKEN": ""}) as call:
        assert_refused("needs a token")


def test_an_upload_deletes_just_the_older_weights_and_names_no_local_path(server):
    adapter = REPOSITORY / "tests/fixtures/runs-v1/qlora/unbroken/model"
    model = REPOSITORY / "tests/fixtures/runs-v1/sft/unbroken/model"
    others = {".gitattributes", "LICENSE", "training_args.bin", "onnx/model.safetensors", "model-q4.gguf"}
    older = {"model-00001-of-00002.safetensors", "model.safetensors.index.json", "pytorch_model.bin"}
    server.files = dict.fromkeys(others | older, b"old")
    server.is_private = True
    with worker_with(server.environment) as call:
        assert call("push_to_hub", folder=str(adapter), is_private=True) == {"id": 1, "result": None}
        assert set(server.files) == others | set(os.listdir(adapter)) and server.commits == 1
        assert json.loads(server.files["adapter_config.json"])["base_model_name_or_path"] is None
        assert b"It was a local folder" in server.files["README.md"]

        call("push_to_hub", folder=str(model), is_private=True)
        assert set(server.files) == others | set(os.listdir(model)) and server.commits == 2


def test_a_base_in_the_hubs_cache_is_published_by_its_id(folder):
    commit = "ab" * 20
    base = f"home/ada/hub/models--some-org--base/snapshots/{commit}"
    Path(base).mkdir(parents=True)
    write("home/ada/pairs.jsonl", "")
    Path("adapter").mkdir()
    write("adapter/adapter_config.json", json.dumps({"base_model_name_or_path": str(folder / base), "r": 2}))
    recipe_text = f'path = "{base}"\ntrain = ["home/ada/*.jsonl", "../ada/more.csv", "some-org/rows"]'
    write("adapter/README.md", f"---\ntags:\n- zrl\n---\n# `{base}`\n- Base model: `{base}`.\n{recipe_text}")

    files = published_files(folder / "adapter", folder)
    config = json.loads(files["adapter_config.json"])
    assert config == {"base_model_name_or_path": "some-org/base", "revision": commit, "r": 2}
    card = files["README.md"].decode()
    assert card.startswith("---\nbase_model: some-org/base\n") and "ada/" not in card
    assert '["*.jsonl", "more.csv", "some-org/rows"]' in card
