"""Conjugate gradient written with buffers and default placement, beside CuPy's and SciPy's."""

from __future__ import annotations

from argparse import Namespace
from contextlib import ExitStack
from functools import partial

import hetmem as hm

from ..scenarios import cg
from .sheet import Sheet, print_row, ratio, shown

LIBRARIES = ("hetmem", "cupy", "scipy")


def run(acc: hm.Accelerator, options: Namespace, sheet: Sheet) -> None:
    with ExitStack() as stack:
        rival = cg.prepare(stack, acc)
        makers = {library: partial(rival, library) for library in LIBRARIES}
        times = sheet.contest(f"{cg.SIDE**2} unknowns", makers, 1.5 * options.effort)
    lead = ratio(times["cupy"], times["hetmem"])
    sheet.judge("CuPy / hetmem", lead, ">=", 2, applies=acc.backend == "cuda")
    sheet.state("SciPy on the host / hetmem", ratio(times["scipy"], times["hetmem"]))
    sheet.note(
        f"{cg.SIDE**2:,} unknowns in float64, to a relative residual of {cg.TOLERANCE:g}, "
        "with the uploads and the download."
    )
    print_row("", "solve", "steps", "one step")
    for library in LIBRARIES:
        if (seconds := times[library]) is not None:
            steps = cg.count_steps(acc, library)
            print_row(library, shown(seconds), str(steps), shown(seconds / steps))
