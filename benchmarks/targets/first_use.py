"""What the first launch that needs a profile waits for, in a process with an empty cache."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from argparse import Namespace

import hetmem as hm

from .sheet import Sheet

PROGRAM = """
import sys, time
import hetmem as hm
from hetmem._execute.calibration import ensure_profile

acc = hm.accelerator(sys.argv[1])
acc.allocate(1).free()  # Any launch has to start the driver's context.
start = time.perf_counter()
ensure_profile(acc.__hetmem__)
print(time.perf_counter() - start)
"""


def run(acc: hm.Accelerator, options: Namespace, sheet: Sheet) -> None:
    with tempfile.TemporaryDirectory() as folder:
        settings = os.environ | {"HETMEM_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
        output = subprocess.check_output([sys.executable, "-c", PROGRAM, acc.id], env=settings)
    sheet.judge("calibration at first use", float(output), "<=", 0.5, " s")
