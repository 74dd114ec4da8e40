"""Which accelerators the default queue uses: one for each device, though several may reach it."""

from __future__ import annotations

import os
from collections.abc import Sequence

from hetmem._api.accelerator import Accelerator
from hetmem._api.discovery import accelerator, accelerators, find, select
from hetmem._execute import checking
from hetmem._fleet.fleet import hardware_of


def selected() -> list[Accelerator]:
    """What the default queue is made from."""
    selector = os.environ.get("HETMEM_ACCELERATOR", "").strip()
    if selector:
        return select(selector)
    return [accelerator()] if checking.ENABLED else accelerators() or [accelerator()]


def one_for_each_device(
    found: Sequence[Accelerator],
) -> tuple[list[Accelerator], list[Accelerator]]:
    """Those to choose among, and the others, which get only what those cannot run."""
    real = [acc for acc in found if acc.__hetmem__.info.dialect is not None]
    if not real:
        return [found[0]], list(found[1:])
    hardware, by_device = hardware_of([acc.__hetmem__ for acc in real]), dict[object, Accelerator]()
    for acc in real:
        # Which backend can use an array in place on an integrated GPU depends on the array.
        key = acc if acc.type == "integrated_gpu" else hardware[acc.__hetmem__]
        # On the CPU, a backend that is listed after the drivers needs none, and launches soonest.
        if key not in by_device or (key == "cpu" and find(acc.backend).priority < 0):
            by_device[key] = acc
    chosen = list(by_device.values())
    return chosen, [acc for acc in found if acc not in chosen]
