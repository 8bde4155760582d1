"""Sends a server many jobs in a row, and checks that its memory stays level and its results stay the same.

The jobs mix SFT and DPO and several adapter sizes. Some are cancelled while they run, and some have bad data.
The first is sent again last, and is also run from the command line.
"""

import argparse
import io
import json
import os
import re
import subprocess
import tarfile
import tempfile
import time
from pathlib import Path
from typing import Any

from openai import OpenAI
from scripts.running import MODEL, ZRL, Keys, output_of, zrl_command

WEIGHTS = "adapter_model.safetensors"
RANKS = [8, 4, 64, 16, 32, 2, 1]
SETTLED_AFTER = 5


def resident_bytes(process: int) -> int:
    """Returns the resident memory of a process and all its descendants."""
    children = Path(f"/proc/{process}/task/{process}/children").read_text().split()
    own = int(Path(f"/proc/{process}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return own + sum(resident_bytes(int(child)) for child in children)


def wait_for(client: OpenAI, job: Any, *statuses: str) -> Any:
    while job.status not in statuses:
        if job.finished_at:
            raise SystemExit(f"expected {statuses}, and got {job}")
        time.sleep(0.1)
        job = client.fine_tuning.jobs.retrieve(job.id)
    return job


def run_job(client: OpenAI, model: str, files: dict[str, str], index: int) -> bytes | None:
    """Runs one job, and returns its adapter's weights if the job is meant to succeed."""
    is_bad, is_cancelled = index % 8 == 6, index % 8 == 3
    job = client.fine_tuning.jobs.create(
        model=model,
        training_file=files["bad" if is_bad else "good"],
        method={"type": "supervised" if index % 2 else "dpo"},
        extra_body={
            "settings": {
                "lora.rank": RANKS[index % len(RANKS)],
                "train.max_steps": 999 if is_cancelled else 2,
            }
        },
    )
    if is_cancelled:
        while not any(event.type == "metrics" for event in client.fine_tuning.jobs.list_events(job.id)):
            time.sleep(0.1)
        client.fine_tuning.jobs.cancel(job.id)
    job = wait_for(client, job, "failed" if is_bad else "cancelled" if is_cancelled else "succeeded")
    if not job.result_files:
        return None
    with tarfile.open(fileobj=io.BytesIO(client.files.content(job.result_files[0]).content)) as archive:
        weights = archive.extractfile(WEIGHTS)
        return weights.read() if weights else None


def soak(
    args: argparse.Namespace, server: "subprocess.Popen[bytes]", log: Path
) -> tuple[list[Any], list[int]]:
    while not (address := re.search(r"listening on (\S+),", log.read_text())):
        if server.poll() is not None:
            raise SystemExit(log.read_text())
        time.sleep(0.1)
    client = OpenAI(base_url=f"{address[1]}/v1", api_key="unused")
    contents = {"good": Path(args.data).read_bytes(), "bad": b"prompt,chosen,rejected\nonly,two\n"}
    files = {
        name: client.files.create(file=(f"{name}.csv", data), purpose="fine-tune").id
        for name, data in contents.items()
    }
    adapters, memory = [], []
    for index in [*range(args.jobs - 1), 0]:
        adapters.append(run_job(client, args.model, files, index))
        if len(adapters) in (SETTLED_AFTER, args.jobs):
            time.sleep(1)
            memory.append(resident_bytes(server.pid))
    return adapters, memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--data", default="data/preferences.csv")
    parser.add_argument("--jobs", type=int, default=50)
    parser.add_argument("--zrl", default=ZRL)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "log")

        def command(name: str, keys: Keys, *options: str) -> list[str]:
            shared = {"model.path": args.model, "train.batch_size": 2, "output.dir": f"{scratch}/{name}"}
            return zrl_command(args.zrl, name, shared | keys, "--ranks=2", *options)

        with (
            open(log, "w") as errors,
            subprocess.Popen(command("serve", {}, "--listen=127.0.0.1:0"), stderr=errors) as server,
        ):
            try:
                adapters, (settled, last) = soak(args, server, log)
            finally:
                server.terminate()
        keys = {"data.train": args.data, "lora.rank": RANKS[0], "train.max_steps": 2}
        output_of(command("dpo", keys | {"output.cache_dir": f"{scratch}/cache"}))
        result = {
            "adapters": sum(adapter is not None for adapter in adapters),
            "restarts": log.read_text().count("starting the ranks again"),
            "mib_after_fifth": settled >> 20,
            "mib_after_last": last >> 20,
            "last_equals_first": adapters[-1] == adapters[0],
            "first_equals_command_line": adapters[0] == Path(scratch, "dpo/model", WEIGHTS).read_bytes(),
        }
    print(json.dumps(result))
    if (
        result["restarts"]
        or abs(last / settled - 1) > 0.05
        or not (result["last_equals_first"] and result["first_equals_command_line"])
    ):
        raise SystemExit("the server did not stay level")


if __name__ == "__main__":
    main()
