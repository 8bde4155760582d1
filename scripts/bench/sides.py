"""Runs one workload once, with zrl or with TRL, and measures it."""

import ctypes.util
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from ..running import Keys, steps_of, zrl_command

ALLOCATORS = {
    "usual": {},
    # These settings make glibc's malloc keep the pages that it has touched.
    "glibc": {"MALLOC_TRIM_THRESHOLD_": "17000000000", "MALLOC_MMAP_MAX_": "0"},
    "huge": {
        "MALLOC_TRIM_THRESHOLD_": "17000000000",
        "MALLOC_MMAP_MAX_": "0",
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    },
} | {
    name: {"LD_PRELOAD": library, "MALLOC_CONF": "dirty_decay_ms:-1,thp:always"}
    for name, library in [
        ("jemalloc", ctypes.util.find_library("jemalloc")),
        ("tcmalloc", ctypes.util.find_library("tcmalloc_minimal")),
    ]
    if library
}


@dataclass(frozen=True)
class Workload:
    command: str
    ranks: int
    lora: int
    model: str
    precision: str
    data: str
    batch: int
    steps: int

    def timed_rows(self) -> int:
        """Returns the number of rows that are timed, which leaves out the first step of training."""
        return self.batch * (self.steps - (self.command != "logprobs"))


@dataclass(frozen=True)
class PeerSettings:
    micro: int
    allocator: str = "glibc"
    grouped: bool = True
    compile: bool = False


@dataclass(frozen=True)
class Measure:
    rows_per_second: float
    # The peak is that of the process that took the most memory.
    peak_gib: float


class RunFailed(Exception):
    pass


def peak_of(
    command: list[str], environment: dict[str, str], log: Path, patience: float | None = None
) -> float:
    with open(log, "w") as file:
        process = subprocess.Popen(
            command, env=os.environ | environment, stdout=file, stderr=file, start_new_session=True
        )
    timer = threading.Timer(patience or threading.TIMEOUT_MAX, os.killpg, [process.pid, signal.SIGTERM])
    timer.start()
    try:
        _, status, usage = os.wait4(process.pid, 0)
    except KeyboardInterrupt:
        os.killpg(process.pid, signal.SIGTERM)
        raise
    finally:
        timer.cancel()
    if status:
        raise RunFailed(log.read_text()[-2000:])
    return usage.ru_maxrss / 2**20


def keys_of(work: Workload, scratch: Path) -> Keys:
    return {
        "model.path": work.model,
        "data.train": work.data,
        "data.shuffle": False,
        "train.batch_size": work.batch,
        "train.device": "cpu",
        "train.precision": work.precision,
        "train.save_every": "never",
        "output.dir": scratch / "run",
        "output.cache_dir": scratch / "cache",
    } | ({"lora.rank": work.lora} if work.lora else {})


def with_zrl(zrl: str, work: Workload, scratch: Path, cached: bool = False) -> Measure:
    """Measures one run of zrl. Scoring is timed as a whole command, with its start-up."""
    scores = work.command == "logprobs"
    options = [
        f"--ranks={work.ranks}",
        *([f"--output={scratch}/scores.csv"] if scores else ["--overwrite", "--profile"]),
    ]
    command, began = (
        zrl_command(zrl, work.command, keys_of(work, scratch) | {"reference.cache": cached}, *options),
        time.perf_counter(),
    )
    peak = peak_of(command, {}, scratch / "log")
    seconds = (
        time.perf_counter() - began
        if scores
        else sum(step["seconds"] for step in steps_of(scratch / "run")[1:])
    )
    return Measure(work.timed_rows() / seconds, peak)


def with_trl(work: Workload, settings: PeerSettings, scratch: Path, patience: float | None = None) -> Measure:
    folder = scratch / "trl"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    environment = ALLOCATORS[settings.allocator] | {
        "CUDA_VISIBLE_DEVICES": "",
        "HF_DATASETS_CACHE": str(folder),
    }
    launcher = []
    if work.ranks > 1:
        launcher = [
            "-m",
            "torch.distributed.run",
            "--nproc-per-node",
            str(work.ranks),
            "--master-addr=127.0.0.1",
        ]
        threads = max(1, len(os.sched_getaffinity(0)) // work.ranks)
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        environment |= {
            "DS_ACCELERATOR": "cpu",
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": str(threads),
            "PATH": path,
        }
    given = json.dumps(asdict(work) | asdict(settings) | {"folder": str(folder)})
    peak = peak_of(
        [sys.executable, *launcher, "-m", "scripts.bench.peer", given], environment, scratch / "log", patience
    )
    return Measure(work.timed_rows() / sum(json.loads((folder / "seconds.json").read_text())), peak)
