"""One round trip, by hetmem and by each of its peers."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

import hetmem as hm
from hetmem._bench.case import Case, Data
from hetmem._bench.cells import rival
from hetmem._bench.peers import peer
from hetmem._bench.timing import Rival

from .placement import arena, problem

_OURS: dict[str, Data] = {"hetmem": "pageable", "hetmem_pinned": "pinned"}


def prepare(stack: ExitStack, acc: hm.Accelerator, size: int) -> Callable[[str], Rival]:
    trip = problem("touch_once", size)

    def library(name: str) -> Rival:
        if name in _OURS:
            entry = rival(stack.enter_context(Case(arena(acc), trip, _OURS[name])), "auto")
        else:
            output = arena(acc).like(trip.expected, "output", pinned=False)
            entry = peer(name, acc, trip.inputs[0], output, trip.expected)
        return replace(entry, starts_alone=True)

    return library
