"""Strided and Fortran-ordered arrays against contiguous ones of the same size."""

from __future__ import annotations

from argparse import Namespace

import numpy as np

import hetmem as hm
from hetmem._bench import arrays
from hetmem._bench.kernels import affine
from hetmem._bench.timing import SETTLING_RUNS, Rival, race
from hetmem._bench.workloads import WORKLOADS
from hetmem._units import size_text

from .sheet import MiB, Sheet, print_row, ratio, shown


def run(acc: hm.Accelerator, options: Namespace, sheet: Sheet) -> None:
    on_gpu = acc.type == "discrete_gpu"
    for size in options.sizes or [256 * MiB if on_gpu else 64 * MiB]:
        times = sheet.record(size_text(size), race(rivals(acc, size), options.effort))
        for name, seconds in times.items():
            print_row(name, shown(seconds), width=32)
            if name != "contiguous":
                slowdown = ratio(seconds, times["contiguous"])
                sheet.judge(f"{name}, {size_text(size)}", slowdown, "<=", 2, applies=on_gpu)


def rivals(acc: hm.Accelerator, size: int) -> dict[str, Rival]:
    values = arrays.seeded(size)
    columns = min(1 << values.size.bit_length() // 2, values.size & -values.size)
    x = values.reshape(-1, columns)
    expected = WORKLOADS["touch_once"].pose(values).expected.reshape(x.shape)
    y, transposed = np.empty_like(x), np.empty(x.shape[::-1], x.dtype)
    wide_x, wide_y = (np.zeros((len(x), 2 * columns), x.dtype) for _ in range(2))
    arrays.copy(x, wide_x[:, ::2])
    arrays.copy(expected.T, transposed)

    def entry(source, target, written, right, neighbours=None) -> Rival:
        def check() -> str | None:
            if neighbours is not None and any(
                arrays.in_blocks(neighbours, lambda part: neighbours[part].any())
            ):
                return "the columns between those of the view were written"
            return arrays.difference(written, right)

        return Rival(
            run=lambda: acc.queue.parallel_for(source.shape, affine, source, target),
            poison=lambda: arrays.fill(written, arrays.POISON),
            check=check,
            warm_ups=SETTLING_RUNS,
        )

    sparse_x, sparse_y, turned = wide_x[:, ::2], wide_y[:, ::2], y.reshape(transposed.shape)
    return {
        "contiguous": entry(x, y, y, expected),
        "every second column in": entry(sparse_x, y, y, expected),
        "every second column in and out": entry(
            sparse_x, sparse_y, sparse_y, expected, wide_y[:, 1::2]
        ),
        "Fortran order in": entry(x.T, turned, turned, transposed),
        "Fortran order in and out": entry(x.T, y.T, y, expected),
    }
