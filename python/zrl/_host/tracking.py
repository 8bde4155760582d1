"""Sends a run's metrics to its trackers. Each has a thread, so one that hangs delays no step."""

import contextlib
import json
import queue
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .services import MLflow, WeightsAndBiases, describe

TRACKERS: dict[str, type[WeightsAndBiases | MLflow]] = {"wandb": WeightsAndBiases, "mlflow": MLflow}
IDS_VERSION = 1
# This is how long the end of a run waits for trackers that are behind.
PATIENCE_SECONDS = 60


class Tracking:
    def __init__(
        self, trackers: list[str], ids_file: Path, name: str, config: Mapping[str, Any], is_resumed: bool
    ) -> None:
        self._ids_file = ids_file
        self._ids: dict[str, str] = {}
        if is_resumed:
            # Without a readable file, the rest of the run gets new runs in the trackers.
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                self._ids = dict(json.loads(self._ids_file.read_bytes())["runs"])
        self._saving_ids = threading.Lock()
        self._warnings: list[str] = []
        self._queues: dict[str, queue.SimpleQueue[dict[str, Any]]] = {
            kind: queue.SimpleQueue() for kind in trackers
        }
        self._threads = {
            kind: threading.Thread(
                target=self._run, args=(kind, name, config), name=f"zrl {kind}", daemon=True
            )
            for kind in self._queues
        }
        for thread in self._threads.values():
            thread.start()

    def is_active(self) -> bool:
        return bool(self._threads)

    def add(self, line: Mapping[str, Any]) -> None:
        for kind, thread in self._threads.items():
            if thread.is_alive():
                self._queues[kind].put(dict(line))

    def end(self, status: str | None) -> None:
        """Closes the trackers' runs. `status` is "finished", "stopped", or None after a failure."""
        self.add({"status": status})
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self._threads:
            kind, thread = self._threads.popitem()
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                self._warnings.append(
                    f"{kind} does not answer, and lacks some metrics. All are in metrics.jsonl"
                )

    def take_warnings(self) -> list[str]:
        return [self._warnings.pop(0) for _ in range(len(self._warnings))]

    def _run(self, kind: str, name: str, config: Mapping[str, Any]) -> None:
        try:
            tracker = TRACKERS[kind](self._ids.get(kind), name, config)
            self._save_id(kind, tracker.run_id)
            has_warned = False
            while "step" in (line := self._queues[kind].get()):
                step = line.pop("step")
                try:
                    tracker.log(step, {key: float(value) for key, value in line.items() if value is not None})
                except Exception as error:
                    # A server that is down may come back, so later steps are still sent.
                    if not has_warned:
                        self._warnings.append(f"{kind} has not taken step {step}: {describe(error, kind)}")
                    has_warned = True
            tracker.end(line["status"])
        except BaseException as error:
            self._warnings.append(f"the run goes on without {kind}: {describe(error, kind)}")

    def _save_id(self, kind: str, run_id: str) -> None:
        with self._saving_ids:
            self._ids[kind] = run_id
            self._ids_file.write_text(json.dumps({"version": IDS_VERSION, "runs": self._ids}) + "\n")
