"""Faults in a server. A fault may fail the job that meets it, but the same job must then succeed."""

import json
import random
import re
import subprocess
import time
import urllib.request
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from typing import Any

from .faults import INJECTED, PATIENCE, TIMEOUT, Violation, require_no_panic, send_signal, wait_for
from .subject import Subject

FORM_HEAD = b'--cut\r\nContent-Disposition: form-data; name="file"; filename="pairs.csv"\r\n\r\n'
# The client talks only to its own server on loopback, whatever proxy the environment names.
CLIENT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server(Subject):
    def finish(self, folder: Path, variables: dict[str, str]) -> object:
        return self.serve_one_job(folder, variables, lambda _: None)

    def suffer(self, kind: str, folder: Path, draw: random.Random) -> bool:
        signals: list[bool] = []

        def disturb(process: subprocess.Popen[bytes]) -> None:
            if kind not in INJECTED and not signals:
                time.sleep(draw.uniform(0, 0.3))
                signals.append(send_signal(kind, process.pid, draw))

        variables = self.draw_injection(kind, folder, draw)[1] if kind in INJECTED else {}
        if self.serve_one_job(folder, variables, disturb) != self.unbroken:
            raise Violation("a job gave another adapter than on an undisturbed server")
        return any(signals) or (folder / "mark").exists() or (folder / "struck").exists()

    def serve_one_job(
        self, folder: Path, variables: dict[str, str], disturb: Callable[[subprocess.Popen[bytes]], None]
    ) -> bytes:
        """Asks again after any failure, and returns the adapter of the job that succeeds."""
        process = self.start(folder, variables, "--listen=127.0.0.1:0")
        deadline, job = time.monotonic() + PATIENCE, None
        try:
            while job is None or job["status"] != "succeeded":
                time.sleep(0.05)
                errors = (folder / "errors").read_text()
                require_no_panic(errors)
                if time.monotonic() > deadline:
                    raise Violation(f"no job succeeds; the last is {job}:\n{errors}")
                self.end_fault(folder, errors)
                # The simulator would fail the same allocation after each restart of the ranks.
                if process.poll() is not None or ("SIM_OOM_AT" in variables and "ran out of" in errors):
                    process.kill()
                    process.wait()
                    process, variables = self.start(folder, {}, "--listen=127.0.0.1:0"), {}
                elif address := re.search(r"listening on (\S+),(?s:.*)ready for jobs", errors):
                    job = self.advance(address[1], folder, job)
                    if job is not None:
                        disturb(process)
            process.terminate()
            wait_for(process, lambda: False)
        finally:
            process.kill()
            process.wait()
        return (folder / f"files/run/jobs/{job['id']}/run/model/adapter_model.safetensors").read_bytes()

    def end_fault(self, folder: Path, errors: str) -> None:
        """Notes that the fault has struck, and after a while frees a disk that is full."""
        mark = folder / "mark"
        if mark.exists() or "ran out of" in errors:
            (folder / "struck").touch()
        if mark.exists() and time.time() - mark.stat().st_mtime > 1:
            # A link to nowhere ends the fault, and still keeps restarted ranks from beginning it again.
            mark.unlink()
            mark.symlink_to("nowhere")

    def advance(self, address: str, folder: Path, job: dict[str, Any] | None) -> dict[str, Any] | None:
        """Returns the job's latest state, or that of a new job in place of one that has failed."""

        def call(
            path: str, body: bytes | None = None, content_type: str = "application/json"
        ) -> dict[str, Any]:
            request = urllib.request.Request(f"{address}/v1/{path}", body, {"content-type": content_type})
            with CLIENT.open(request, timeout=TIMEOUT) as response:
                return dict(json.load(response))

        try:
            if job is not None and job["status"] != "failed":
                return call(f"fine_tuning/jobs/{job['id']}")
            form = FORM_HEAD + (folder / "files/pairs.csv").read_bytes() + b"\r\n--cut--\r\n"
            upload = call("files", form, "multipart/form-data; boundary=cut")
            request = {"model": "aligned", "training_file": upload["id"], "method": {"type": "dpo"}}
            return call("fine_tuning/jobs", json.dumps(request).encode())
        except (OSError, HTTPException):
            return job
