"""What bounds checks cost: each kernel beside itself with `check_bounds=False`."""

from __future__ import annotations

from argparse import Namespace
from contextlib import ExitStack

import numpy as np

import hetmem as hm
from hetmem._bench.timing import race

from . import kernels
from .sheet import Sheet, print_row, ratio, shown

PER_ROW = 16


@hm.kernel
def stencil(i, x, y):
    r, c = i
    inside = 0 < r < x.shape[0] - 1 and 0 < c < x.shape[1] - 1
    y[r, c] = x[r - 1, c] + x[r + 1, c] + x[r, c - 1] + x[r, c + 1] if inside else 0


@hm.kernel
def gather(i, x, where, y):
    y[i] = x[where[i]]


@hm.kernel
def csr_product(i, starts, columns, values, x, y):
    total = np.float32(0)
    for k in range(starts[i], starts[i + 1]):
        total += values[k] * x[columns[k]]
    y[i] = total


def cases(side, matrix):
    """Each kernel with its extent, group, inputs and result, and the most that checks may cost."""
    for kernel, extent, group, inputs, expected, *_ in kernels.cases(side, matrix):
        if kernel is not kernels.reduction:
            yield kernel, extent, group, inputs, expected, 3
    rng = np.random.default_rng(0)
    x = rng.integers(0, 8, (side, side), dtype=np.uint8).astype(np.float32)
    smooth, flat, rows = np.zeros_like(x), x.reshape(-1), x.size // PER_ROW
    smooth[1:-1, 1:-1] = x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]
    yield stencil, x.shape, None, [x], smooth, 3
    where = rng.integers(0, x.size, x.size, dtype=np.int32)
    yield gather, flat.shape, None, [flat, where], flat[where], 10
    # A banded matrix, as from a mesh.
    columns = (np.arange(x.size, dtype=np.int32) // PER_ROW + where % 64) % rows
    starts, vector = np.arange(rows + 1, dtype=np.int32) * PER_ROW, flat[:rows].copy()
    product = (flat * vector[columns]).reshape(rows, PER_ROW).sum(axis=1)
    yield csr_product, (rows,), None, [starts, columns, flat, vector], product, 10


def run(acc: hm.Accelerator, options: Namespace, sheet: Sheet) -> None:
    on_gpu = acc.type != "cpu"
    print_row("", "checked", "unchecked", width=12)
    for kernel, *launch, most in cases(*(kernels.SIDES[True] if on_gpu else (1024, 128))):
        name, trusting = kernel.__name__, hm.kernel(kernel.__wrapped__, check_bounds=False)
        with ExitStack() as stack:
            rivals = {
                label: kernels.with_hetmem(acc, each, *launch, stack)
                for label, each in (("checked", kernel), ("unchecked", trusting))
            }
            times = sheet.record(
                f"{kernels.LAUNCHES} launches, {name}", race(rivals, options.effort)
            )
        print_row(name, *(shown(ratio(times[k], kernels.LAUNCHES)) for k in rivals), width=12)
        slower = ratio(times["checked"], times["unchecked"])
        cost = slower and 100 * (slower - 1)
        sheet.judge(f"cost of checks, {name}", cost, "<=", most, "%", applies=on_gpu)
