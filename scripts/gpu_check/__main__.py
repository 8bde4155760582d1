"""Checks zrl on this machine's GPUs, with no network: the doctor, TRL's numbers, kernels and speed.

Run it from the unpacked bundle, with a Python that has torch 2.11. Without a real GPU it uses small shapes.
"""

import argparse
import os
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from . import doctor, fused, parity, speed
from .part import Part
from .report import Report

PARTS = {"doctor": doctor.check, "parity": parity.check, "kernels": fused.check, "speed": speed.check}


def use_this_pythons_libtorch() -> None:
    """The binary looks for libtorch where it was built, and then on this path."""
    torch = find_spec("torch")
    if torch is None or torch.origin is None:
        raise SystemExit("this Python has no torch: pip install torch==2.11.0")
    libraries = [str(Path(torch.origin).parent / "lib"), os.environ.get("LD_LIBRARY_PATH", "")]
    os.environ.update(LD_LIBRARY_PATH=":".join(filter(None, libraries)), HF_HUB_OFFLINE="1")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all if none is named")
    parser.add_argument("--output", type=Path, default=Path("report"), help="the report's folder")
    parser.add_argument("--zrl", type=Path, default=Path("zrl"))
    parser.add_argument(
        "--peak-tflops", type=float, help="the data sheet's dense bf16 rate of an unknown GPU"
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    use_this_pythons_libtorch()

    zrl = str(options.zrl.resolve())
    machine = doctor.describe_machine(zrl, options.peak_tflops)
    report = Report(options.output, machine)
    for name in options.parts or PARTS:
        print(f"\n== {name}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[name](Part(name, zrl, machine, report, Path(scratch)))
    print(f"\n{report.verdict()} The report is in {options.output}/report.txt and report.json.")
    sys.exit(bool(report.failures()))


if __name__ == "__main__":
    main()
