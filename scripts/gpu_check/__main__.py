"""Checks zrl on this machine's GPUs, with no network: the doctor, TRL's numbers on tiny models, and speed.

Run it from the unpacked bundle with a Python that has torch 2.11. Without a GPU it uses a small shape.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from . import parity, speed

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", help="any of doctor, parity and speed; all of them if none is named")
parts = parser.parse_args().parts or ["doctor", "parity", "speed"]

# The binary looks for libtorch where it was built, and then here.
libraries = [str(Path(torch.__file__).parent / "lib"), *os.environ.get("LD_LIBRARY_PATH", "").split(":")]
os.environ.update(LD_LIBRARY_PATH=":".join(filter(None, libraries)), HF_HUB_OFFLINE="1")
zrl, gpus, failed = str(Path("zrl").resolve()), torch.cuda.device_count(), []

with tempfile.TemporaryDirectory() as scratch:
    checks = {
        "doctor": lambda: subprocess.run([zrl, "doctor"]).returncode == 0,
        "parity": lambda: parity.check(zrl, gpus, Path(scratch)),
        "speed": lambda: speed.compare(zrl, gpus > 0, Path(scratch)),
    }
    for part in parts:
        print(f"\n== {part}", flush=True)
        try:
            passed = checks[part]()
        except SystemExit as failure:
            passed = False
            print(failure)
        failed += [] if passed else [part]
print(
    f"\nFailed: {', '.join(failed)}"
    if failed
    else f"\nAll passed, on {f'{gpus} GPUs' if gpus else 'the CPU'}."
)
sys.exit(bool(failed))
