"""The default queue. It uses one accelerator for each device, though several may reach it."""

from __future__ import annotations

import os
from collections.abc import Sequence

from hetmem._api.accelerator import Accelerator
from hetmem._api.discovery import accelerator, accelerators, find, select
from hetmem._api.queue import Queue
from hetmem._execute import checking
from hetmem._fleet.fleet import hardware_of
from hetmem._fleet.router import Router

_defaults: dict[str | None, Queue] = {}
"""By the value of HETMEM_ACCELERATOR."""


def default_queue() -> Queue:
    """A queue over all the hardware here, or over what HETMEM_ACCELERATOR selects.

    Functions of whole arrays use it, unless they are given another.
    """
    selector = os.environ.get("HETMEM_ACCELERATOR")
    if selector not in _defaults:
        _defaults.setdefault(selector, queue_among(selected()))
    return _defaults[selector]


def queue_among(found: Sequence[Accelerator]) -> Queue:
    """The default queue of a machine that has just these."""
    if len(found) == 1:
        return found[0].queue
    chosen, reserves = (
        tuple(acc.__hetmem__ for acc in each) for each in one_for_each_device(found)
    )
    queue = object.__new__(Queue)
    queue.__hetmem__ = Router(chosen, reserves, False)
    return queue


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
