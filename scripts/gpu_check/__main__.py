"""Checks zrl on this machine's GPUs, with no network: its numbers, its kernels, and its speed beside TRL's.

Run it from the unpacked bundle, with a Python that has torch 2.11. Without a real GPU it uses small shapes.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from . import doctor, fused, parity, processes, speed
from .machine import describe_machine
from .part import Part
from .report import Report
from .workloads import TIMED_PARTS

# These leave time to kill a case, so that `quick` ends within five minutes and any other part within ten.
SECONDS_FOR_QUICK, SECONDS_FOR_A_PART = 290, 570


def check_quickly(part: Part) -> None:
    parity.check_start(part)
    speed.check(part)


PARTS: dict[str, Callable[[Part], None]] = {
    "quick": check_quickly,
    "doctor": doctor.check,
    "parity": parity.check,
    "kernels": fused.check,
    **{name: speed.check for name in TIMED_PARTS if name != "quick"},
}


def prepare_environment() -> None:
    torch = find_spec("torch")
    if torch is None or torch.origin is None:
        raise SystemExit("this Python has no torch: pip install torch==2.11.0")
    # The binary looks for libtorch where it was built, and then on this path.
    libraries = [str(Path(torch.origin).parent / "lib"), os.environ.get("LD_LIBRARY_PATH", "")]
    os.environ.update(LD_LIBRARY_PATH=":".join(filter(None, libraries)), HF_HUB_OFFLINE="1")
    # Each case decides whether its ranks share a GPU, or the report could take a socket's rate for a link's.
    os.environ.pop("ZRL_SHARE_GPU", None)


def main() -> None:
    began = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all if none is named")
    parser.add_argument("--output", type=Path, default=Path("report"), help="the report's folder")
    parser.add_argument("--zrl", type=Path, default=Path("zrl"), help="the program to check")
    parser.add_argument(
        "--peak-tflops", type=float, help="the data sheet's dense bf16 rate of an unknown GPU"
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    zrl = str(options.zrl.resolve())
    if not (os.path.isfile(zrl) and os.access(zrl, os.X_OK)):
        parser.error(f"{zrl} is not a program. Run this in the unpacked bundle, or give --zrl")
    prepare_environment()
    processes.exit_on_signals()

    report = Report(options.output)
    report.set_machine(describe_machine(zrl, options.peak_tflops))
    if report.machine.failure:
        print(f"The doctor did not describe this machine: {report.machine.failure}", flush=True)
    for name in options.parts or PARTS:
        print(f"\n== {name}", flush=True)
        # The first part's time includes describing the machine.
        part = Part(name, zrl, report, began + (SECONDS_FOR_QUICK if name == "quick" else SECONDS_FOR_A_PART))
        PARTS[name](part)
        part.end()
        began = time.monotonic()
    print(f"\n{report.verdict()} The report is in {options.output}/report.txt and report.json.")
    sys.exit(not report.has_passed())


if __name__ == "__main__":
    main()
