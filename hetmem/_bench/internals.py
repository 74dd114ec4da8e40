"""The private parts of hetmem that the harness needs, in each version that it may measure."""

from importlib import import_module
from pathlib import Path
from typing import Any

import hetmem as hm

_IS_0_1 = Path(hm.__file__).with_name("_transfer").joinpath("host.py").exists()

is_interrupt = getattr(import_module("hetmem._errors"), "is_interrupt", lambda _: False)


def usable_cpus() -> int:
    return int(import_module(f"hetmem.{'_transfer' if _IS_0_1 else '_execute'}.host").usable_cpus())


def calibrate(acc: Any) -> None:
    """Load or measure the accelerator's profile now, so that no timed run pays for it."""
    module = import_module(f"hetmem.{'_runtime' if _IS_0_1 else '_execute'}.calibration")
    module.ensure_profile(getattr(acc, "_engine" if _IS_0_1 else "__hetmem__"))
