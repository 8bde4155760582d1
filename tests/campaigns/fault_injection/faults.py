"""The kinds of fault, and how each is caused in a running job."""

import os
import random
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

TIMEOUT = 5
# Only a hang takes this long.
PATIENCE = 120
RANKS = 2
# Each of these is a kind of call, and what inject.c does to it.
INJECTED = {
    "stuck read": ("read", "stuck"),
    "stuck write": ("write", "stuck"),
    "short read": ("read", "short"),
    "short write": ("write", "short"),
    "full disk": ("write", "full"),
    "read error": ("read", "error"),
    "write error": ("write", "error"),
    "out of memory": ("allocate", "error"),
    "stuck all-to-all": ("exchange", "stuck"),
    "failed all-to-all": ("exchange", "error"),
}
IN_ALL_TO_ALL = [kind for kind, (calls, _) in INJECTED.items() if calls == "exchange"]
SIGNALLED = ["kill", "hang-up", "one rank stopped", "whole job stopped"]
FLIPPED_BIT = "flipped bit"
KINDS = [*INJECTED, *SIGNALLED, FLIPPED_BIT]


class Violation(Exception):
    """zrl did something that it promises not to do."""


@dataclass
class Injector:
    """Makes the environments in which inject.c, or the simulated GPU, counts calls or fails one."""

    library: Path
    pattern: str
    on_gpu: bool

    def environment(self, mark: Path, **variables: object) -> dict[str, str]:
        variables |= {"LD_PRELOAD": self.library, "FAULT_PATTERN": self.pattern, "FAULT_MARK": mark}
        return {name: str(value) for name, value in variables.items()}

    def counting(self, mark: Path) -> dict[str, str]:
        return self.environment(mark, FAULT_KIND="count", SIM_STATE=mark.parent)

    def counts(self, mark: Path) -> dict[tuple[str, int], int]:
        """Returns the number of calls of each kind and rank in the run that `counting` was given to."""
        files = {tuple(file.suffixes[-2:]): file for file in mark.parent.glob(f"{mark.name}.*")}
        counts = {(calls[1:], int(rank[1:])): file.stat().st_size for (calls, rank), file in files.items()}
        for rank in range(RANKS * self.on_gpu):
            counts["allocate", rank] = int((mark.parent / f"gpu{rank}.allocations").read_text())
        return counts

    def failing(self, kind: str, mark: Path, rank: int, call: int) -> dict[str, str]:
        calls, effect = INJECTED[kind]
        if calls == "allocate" and self.on_gpu:
            return {"SIM_OOM_GPU": str(rank), "SIM_OOM_AT": str(call)}
        # The simulator's collectives block at their launch, so a stuck thread would look like a waiting one.
        if (calls, effect) == ("exchange", "stuck") and self.on_gpu:
            effect = "frozen"
        return self.environment(mark, FAULT_KIND=effect, FAULT_CALLS=calls, FAULT_RANK=rank, FAULT_AT=call)


def compile_library(folder: Path) -> Path:
    library = folder / "inject.so"
    sources = [Path(__file__).with_name(name) for name in ("inject.c", "all_to_all.cpp")]
    subprocess.run(["cc", "-shared", "-fPIC", "-O1", *sources, "-lstdc++", "-o", library], check=True)
    return library


def ranks_of(launcher: int) -> list[int]:
    with suppress(OSError):
        return [
            int(child) for child in Path(f"/proc/{launcher}/task/{launcher}/children").read_text().split()
        ]
    return []


def wait_for(process: subprocess.Popen[bytes], condition: Callable[[], object]) -> None:
    """Waits until the condition holds or the process has ended."""
    deadline = time.monotonic() + PATIENCE
    while process.poll() is None and not condition():
        if time.monotonic() > deadline:
            process.kill()
            raise Violation("the job hangs")
        time.sleep(0.005)


def send_signal(kind: str, launcher: int, draw: random.Random) -> bool:
    """Causes one of `SIGNALLED`, and returns whether the job was still there for it."""
    ranks = ranks_of(launcher)

    def send(processes: list[int], number: signal.Signals) -> None:
        for process in processes:
            with suppress(ProcessLookupError):
                os.kill(process, number)

    if len(ranks) < RANKS:
        return False
    if kind == "kill":
        send([draw.choice([launcher, *ranks])], signal.SIGKILL)
    elif kind == "hang-up":
        send([launcher, *ranks], signal.SIGHUP)
    elif kind == "one rank stopped":
        send([draw.choice(ranks)], signal.SIGSTOP)
    else:
        send([launcher, *ranks], signal.SIGSTOP)
        # This outlasts twice the timeout, after which a collective would give up by itself.
        time.sleep(2 * TIMEOUT + 1)
        send([launcher, *ranks], signal.SIGCONT)
    return True


def flip_bit(file: Path, draw: random.Random) -> None:
    content = bytearray(file.read_bytes())
    content[draw.randrange(len(content))] ^= 1 << draw.randrange(8)
    file.write_bytes(content)


def require_no_panic(errors: str) -> None:
    if any(words in errors for words in ("panicked", "a bug in zrl", "SIGSEGV", "SIGABRT", "simulated GPU:")):
        raise Violation(f"zrl crashed:\n{errors}")
