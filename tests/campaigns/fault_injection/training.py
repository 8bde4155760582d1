"""Faults in a training command, which a job script runs again with --overwrite until it has finished."""

import json
import operator
import random
import re
import shutil
import subprocess
import time
from pathlib import Path

from scripts.running import steps_of

from .faults import (
    FLIPPED_BIT,
    IN_ALL_TO_ALL,
    INJECTED,
    TIMEOUT,
    Violation,
    flip_bit,
    require_no_panic,
    send_signal,
    wait_for,
)
from .subject import Subject

TIMED_METRICS = ("seconds", "tokens_per_second", "mfu")
STOPPED = 75
# After these faults a run goes on by itself.
HARMLESS = ("short read", "short write", "whole job stopped")


def checkpoints(folder: Path) -> list[Path]:
    whole = [path for path in folder.glob("files/run/checkpoints/step-*") if not path.suffix]
    return sorted(whole, key=lambda path: int(path.name.removeprefix("step-")))


class Training(Subject):
    def measure(self, folder: Path) -> None:
        super().measure(folder)
        self.losses = [step["loss"] for step in steps_of(folder / "files/run")]

    def finish(self, folder: Path, variables: dict[str, str], *options: str) -> object:
        run = folder / "files/run"
        saved = checkpoints(folder)
        process = self.start(folder, variables, *options)
        wait_for(process, lambda: False)
        errors = (folder / "errors").read_text()
        if process.returncode:
            raise Violation(f"the run does not finish:\n{errors}")

        damaged = folder / "damaged"
        if ("is damaged" in errors) != damaged.exists():
            raise Violation(f"a checkpoint is {'not found to be ' * damaged.exists()}damaged:\n{errors}")
        usable = saved[: len(saved) - damaged.exists()]
        if usable and f"from {usable[-1]}" not in errors and "finished already" not in errors:
            raise Violation(f"the run does not resume from {usable[-1].name}:\n{errors}")
        lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        metrics = [line | dict.fromkeys(TIMED_METRICS) for line in lines]
        return next(run.glob("model/*.safetensors")).read_bytes(), metrics

    def suffer(self, kind: str, folder: Path, draw: random.Random) -> bool:
        if kind in INJECTED:
            return self.suffer_injection(kind, folder, draw)
        process = self.start(folder, {}, "--overwrite")
        if kind == FLIPPED_BIT:
            return self.suffer_flipped_bit(process, folder, draw)

        # Half of the signals come during a save, which is a small part of the time.
        deadline = time.monotonic() + draw.uniform(0, self.seconds)
        in_save = draw.random() < 0.5
        partial = "files/run/checkpoints/.zrl-partial-*"
        wait_for(process, lambda: any(folder.glob(partial)) if in_save else time.monotonic() > deadline)
        happened = process.poll() is None and send_signal(kind, process.pid, draw)
        errors = self.require_clean_end(kind, process, folder)
        if kind == "hang-up" and "training 1/" in errors and process.returncode not in (0, STOPPED):
            raise Violation(f"a hang-up did not save the run:\n{errors}")
        return happened

    def suffer_injection(self, kind: str, folder: Path, draw: random.Random) -> bool:
        rank, variables = self.draw_injection(kind, folder, draw)
        process = self.start(folder, variables, "--overwrite")
        errors = self.require_clean_end(kind, process, folder)
        mark = folder / "mark"
        if kind in IN_ALL_TO_ALL and mark.exists():
            is_named = re.search(rf"error: .*\brank {rank}\b", errors) is not None
            if not is_named or time.time() - mark.stat().st_mtime > TIMEOUT + 10:
                raise Violation(f"rank {rank}, with a {kind}, was not named in time:\n{errors}")
            self.require_end_in_another_arrangement(folder)
        elif kind.startswith("stuck") and mark.exists():
            is_named = f"rank {rank} has made no progress" in errors and f"blocked on {folder}" in errors
            if not is_named or time.time() - mark.stat().st_mtime > TIMEOUT + 10:
                raise Violation(f"rank {rank}, stuck on {mark.read_text()}, was not named in time:\n{errors}")
        return mark.exists() or "ran out of" in errors

    def require_end_in_another_arrangement(self, folder: Path) -> None:
        """Resumes a copy of the run as plain ZeRO-3, which may change its losses only by rounding."""
        copy = folder.with_name(f"{folder.name}, rearranged")
        shutil.copytree(folder / "files", copy / "files")
        self.finish(copy, {}, "--set=model.expert_ranks=1", "--set=train.context_ranks=1")
        losses = [step["loss"] for step in steps_of(copy / "files/run")]
        shutil.rmtree(copy)
        if len(losses) != len(self.losses) or max(map(abs, map(operator.sub, losses, self.losses))) > 1e-4:
            raise Violation(f"in another arrangement the losses are {losses}, and not {self.losses}")

    def suffer_flipped_bit(self, process: subprocess.Popen[bytes], folder: Path, draw: random.Random) -> bool:
        wait_for(process, lambda: len(checkpoints(folder)) > 1)
        process.kill()
        process.wait()
        # The ranks die with their launcher, but may be in the middle of a rename.
        time.sleep(0.3)
        files = folder / "files"
        if json.loads((files / "run/run.json").read_text())["status"] == "finished":
            return False
        # The model card has no checksum, and some flips in a manifest leave its JSON value as it was.
        in_checkpoint = [file for file in checkpoints(folder)[-1].iterdir() if file.name != "README.md"]
        in_cache = [file for file in files.glob("cache/*/*/*.arrow") if file.stat().st_size]
        file = draw.choice(draw.choice([in_checkpoint, in_checkpoint, in_cache, [files / "run/run.json"]]))
        before = file.read_bytes()
        flip_bit(file, draw)
        if file in in_checkpoint and not (
            file.name == "manifest.json" and has_json(file, json.loads(before))
        ):
            (folder / "damaged").touch()
        return True

    def require_clean_end(self, kind: str, process: subprocess.Popen[bytes], folder: Path) -> str:
        """Waits for the job, and returns what it printed."""
        wait_for(process, lambda: False)
        errors = (folder / "errors").read_text()
        require_no_panic(errors)
        is_unexplained = process.returncode in (1, 2) and "error: " not in errors
        if is_unexplained or (kind in HARMLESS and process.returncode):
            raise Violation(f"the job ended with status {process.returncode}:\n{errors}")
        return errors


def has_json(file: Path, value: object) -> bool:
    try:
        return bool(json.loads(file.read_bytes()) == value)
    except ValueError:
        return False
