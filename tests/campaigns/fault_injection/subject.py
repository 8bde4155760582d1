"""A command that faults are tried on, with what its unbroken run gave."""

import os
import random
import subprocess
import time
from abc import ABC, abstractmethod
from pathlib import Path

from scripts.running import SIMULATED_ZRL, ZRL, Keys, zrl_command

from .faults import INJECTED, RANKS, TIMEOUT, Injector

FIXTURES = Path("target/fixtures").resolve()
# The steps stay within one epoch, since a lost cache of log-probs changes a later epoch's rounding.
USUAL: Keys = {
    "model.path": FIXTURES / "aligned",
    "model.persist_below": 100,
    "train.batch_size": 2,
    "train.max_steps": 9,
    "train.save_every": 2,
    "train.precision": "bf16",
    "train.timeout": f"{TIMEOUT}s",
    "optimizer.lr": 1e-3,
}


class Subject(ABC):
    def __init__(self, name: str, keys: Keys, on_gpu: bool, library: Path, scratch: Path) -> None:
        """`name` is a command, to which a hyphen and a variant's name may be added."""
        self.name = f"{name} on {'simulated GPUs' if on_gpu else 'CPUs'}"
        self.command, self.keys, self.on_gpu = name.partition("-")[0], keys, on_gpu
        # The pattern matches each run's folder, which has its output, its cache and a copy of its inputs.
        self.injector = Injector(library, f"{scratch}/*/files/*", on_gpu)
        self.counts: dict[tuple[str, int], int] = {}
        self.seconds = 0.0
        self.unbroken: object = None

    def measure(self, folder: Path) -> None:
        """Makes the unbroken run, and counts its calls."""
        self.prepare(folder)
        self.finish(folder, self.injector.counting(folder / "count"))
        self.counts = self.injector.counts(folder / "count")
        timed = folder.with_name(f"{folder.name}, timed")
        self.prepare(timed)
        began = time.monotonic()
        self.unbroken = self.finish(timed, {})
        self.seconds = time.monotonic() - began

    def prepare(self, folder: Path) -> None:
        (folder / "files").mkdir(parents=True)
        inputs = [(USUAL | self.keys)["model.path"], FIXTURES / "pairs.csv"]
        subprocess.run(["cp", "-rL", *inputs, folder / "files"], check=True)

    def start(self, folder: Path, variables: dict[str, str], *options: str) -> subprocess.Popen[bytes]:
        """Starts the command. All that it prints goes to `folder/errors`."""
        files = folder / "files"
        keys = USUAL | self.keys | {"output.dir": files / "run", "output.cache_dir": files / "cache"}
        keys |= {
            "model.path": files / keys["model.path"].name,
            "train.device": "cuda" if self.on_gpu else "cpu",
        }
        if self.command != "serve":
            keys["data.train"] = files / "pairs.csv"
        zrl = SIMULATED_ZRL if self.on_gpu else ZRL
        command = zrl_command(zrl, self.command, keys, f"--ranks={RANKS}", *options)
        environment = os.environ | variables | {"SIM_GPUS": str(RANKS), "OMP_NUM_THREADS": "1"}
        with open(folder / "errors", "w") as errors:
            return subprocess.Popen(command, stdout=errors, stderr=errors, env=environment)

    def draw_injection(self, kind: str, folder: Path, draw: random.Random) -> tuple[int, dict[str, str]]:
        """Returns a rank, and the environment in which one of its calls fails."""
        (folder / "mark").unlink(missing_ok=True)
        calls = INJECTED[kind][0]
        rank = draw.choice([rank for rank in range(RANKS) if (calls, rank) in self.counts])
        return rank, self.injector.failing(
            kind, folder / "mark", rank, draw.randint(1, self.counts[calls, rank])
        )

    @abstractmethod
    def finish(self, folder: Path, variables: dict[str, str]) -> object:
        """Runs to the end, and returns the result that must equal the unbroken run's."""

    @abstractmethod
    def suffer(self, kind: str, folder: Path, draw: random.Random) -> bool:
        """Runs with one fault, and checks what follows. Returns whether the fault came before the end."""
