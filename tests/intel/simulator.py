"""Runs this folder's tests under Intel's GPU driver, which simulates each of three GPUs in turn.

    python -m tests.intel.simulator FOLDER [pytest's arguments]

FOLDER holds Level Zero's loader. Discovery, compiling, allocation and submission are the driver's
own. No kernel runs, so a test can check what hetmem asks for, and no result.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

HERE = Path(__file__).parent
GPUS = {
    "max": ("pvc", "8x8x8", "0bd5"),
    "xe": ("tgllp", "1x6x16", "9a49"),
    "arc": ("dg2", "8x4x16", "56a0"),
}
GPU = os.environ.get("SIMULATED_GPU")


def wrapper(kind, name):
    """A variable of driver.c."""
    return kind.in_dll(ctypes.CDLL(os.environ["ZE_ENABLE_ALT_DRIVERS"]), name)


def run(script, **variables):
    """What a script prints, in a new process on the same GPU. It must end cleanly."""
    start = "import numpy as np, hetmem as hm\nfrom tests.intel.work import *\n"
    ended = subprocess.run(
        [sys.executable, "-c", start + textwrap.dedent(script)],
        env=os.environ | variables,
        cwd=HERE.parent.parent,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def _environment(gpu, loader, folder):
    family, layout, number = GPUS[gpu]
    return os.environ | {
        "SIMULATED_GPU": gpu,
        "HETMEM_CACHE_DIR": str(folder / gpu),
        "HETMEM_DISABLE": "cuda,multicore",
        "HETMEM_EXPECT": "",
        "LD_LIBRARY_PATH": str(loader),
        "ZE_ENABLE_ALT_DRIVERS": str(folder / "driver.so"),
        "NEOReadDebugKeys": "1",
        "SetCommandStreamReceiver": "1",
        "UseAubStream": "0",
        "AUBDumpCaptureFileName": os.devnull,
        # Else a wait on Max looks for a timestamp, which only a running GPU would write.
        "EnableTimestampWaitForQueues": "0",
        "EnableTimestampWaitForEvents": "0",
        "ProductFamilyOverride": family,
        "HardwareInfoOverride": layout,
        "ForceDeviceId": number,
    }


def main(loader, *arguments):
    if not Path(loader, "libze_loader.so.1").exists():
        sys.exit(f"{loader} has no libze_loader.so.1. Run `make tox ARGS='-e intel'`.")
    with tempfile.TemporaryDirectory(prefix="hetmem-intel-") as name:
        folder = Path(name)
        build = ["cc", "-shared", "-fPIC", HERE / "driver.c", "-o", folder / "driver.so"]
        if subprocess.run([*build, "-Wl,--no-as-needed", "-l:libze_intel_gpu.so.1"]).returncode:
            sys.exit("This needs a C compiler and Intel's GPU driver (Debian's intel-opencl-icd).")
        command = [sys.executable, "-m", "pytest", "-q", "-pno:cacheprovider", "--timeout=300"]
        command += ["--timeout-method=thread"]  # No signal ends a wait in the driver.
        command += [HERE, *arguments]
        runs = {}
        for gpu in GPUS:
            with open(folder / f"{gpu}.log", "w") as log:
                runs[gpu] = subprocess.Popen(
                    [*command, f"--basetemp={folder / 'tmp-'}{gpu}"],
                    env=_environment(gpu, Path(loader).resolve(), folder),
                    stdout=log,
                    stderr=log,
                )
        for gpu, process in runs.items():
            process.wait()
            print(f"{gpu}:\n{(folder / f'{gpu}.log').read_text()}", flush=True)
        return int(any(process.returncode for process in runs.values()))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
