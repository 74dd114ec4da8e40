"""The kernels that the conformance rules run. They are few, since each costs a compile."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import hetmem as hm

GROUP = 64
TILE = 8


@hm.kernel
def affine(i: Any, x: Any, y: Any) -> None:
    y[i] = 2 * x[i] + 1


@hm.kernel
def slow_affine(i: Any, x: Any, y: Any, rounds: Any) -> None:
    # A xorshift never reaches 0, which no compiler knows: the loop stays, and x is read after it.
    state = np.uint32(i + 1)
    for _ in range(rounds):
        state ^= state << 13
        state ^= state >> 17
        state ^= state << 5
    y[i] = 2 * x[i if state != 0 else 0] + 1


@hm.kernel
def smooth(i: Any, x: Any, weights: Any, y: Any) -> None:
    r, c = i
    above, below = x[max(r - 1, 0), c], x[(r + 1) % x.shape[0], c]
    y[i] = weights[0] * above + weights[1] * x[i] + weights[2] * below


@hm.kernel
def scatter(i: Any, where: Any, x: Any) -> None:
    x[where[0] + i] = 1


@hm.kernel
def coordinates(i: Any, out: Any) -> None:
    plane, row, column = i
    out[i] = 10000 * plane + 100 * row + column


@hm.kernel
def integers(i: Any, a: Any, b: Any, small: Any, wide: Any, out: Any) -> None:
    out[i, 0] = a[i] // b[i]
    out[i, 1] = a[i] % b[i]
    out[i, 2] = a[i] * b[i] + a[i]
    out[i, 3] = a[i] >> (b[i] & 63)
    out[i, 4] = abs(a[i])
    out[i, 5] = small[i] * small[-1 - i]
    out[i, 6] = a[i] * wide


@hm.kernel
def floats(i: Any, a: Any, b: Any, c: Any, out: Any, whole: Any) -> None:
    out[i, 0] = a[i] * b[i] + c[i]
    out[i, 1] = a[i] / b[i]
    out[i, 2] = math.sqrt(abs(a[i]))
    out[i, 3] = math.sin(a[i]) + math.exp(b[i])
    whole[i] = a[i] * np.float32(1e9) if i > 0 else math.nan


@hm.function
def _collatz_steps(n: Any) -> Any:
    steps = 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


@hm.kernel
def particles(i: Any, p: Any) -> None:
    if p[i]["tag"] == 0:
        return
    digits = hm.private(4, np.int32)
    for k in range(4):
        digits[k] = (i >> (2 * k)) & 3
    p[i]["steps"] = _collatz_steps(i + 1) + digits[i % 4]
    p[i]["mass"] *= 2


@hm.kernel
def transpose(i: Any, x: Any, y: Any, ids: Any) -> None:
    tile = hm.local((TILE, TILE + 1), np.float32)
    r, c = hm.local_id(0), hm.local_id(1)
    tile[r, c] = x[i]
    hm.barrier()
    side = hm.group_size(0)
    y[hm.group_id(1) * side + r, hm.group_id(0) * side + c] = tile[c, r]
    ids[i] = 1000 * hm.num_groups(0) + 100 * hm.num_groups(1) + hm.group_size(1)


@hm.kernel
def group_sums(i: Any, x: Any, partial: Any, sums: Any) -> None:
    me, size = hm.local_id(), hm.group_size()
    # The far end of the block is used, to show that all of it is there.
    base = len(partial) - size
    partial[base + me] = x[i] if i < len(x) else 0
    hm.barrier()
    step = size // 2
    while step > 0:
        if me < step:
            partial[base + me] += partial[base + me + step]
        hm.barrier()
        step //= 2
    if me == 0:
        sums[hm.group_id()] = partial[base]


@hm.kernel
def look_up(i: Any, table: Any, y: Any) -> None:
    y[i] = table[len(table) - 1 - i]


@hm.kernel
def tally(i: Any, x: Any, counts: Any, tickets: Any, real: Any) -> None:
    tickets[i] = hm.atomic_add(counts, x[i] % 4, 1)
    hm.atomic_add(real, 0, np.float32(x[i]))
    hm.atomic_min(real, 1, np.float32(-x[i]))
    hm.atomic_max(real, 2, np.float32(math.nan) if i == 77 else np.float32(x[i]))


@hm.kernel
def wide_tally(i: Any, x: Any, wide: Any) -> None:
    hm.atomic_add(wide, 0, np.int64(x[i]) << 32)
    hm.atomic_min(wide, 1, x[i])
    hm.atomic_max(wide, 2, x[i])


@hm.kernel
def histogram(i: Any, x: Any, counts: Any) -> None:
    bins = hm.local(GROUP, np.int32)
    me = hm.local_id()
    bins[me] = 0
    hm.barrier()
    hm.atomic_add(bins, x[i] % 8, 1)
    hm.barrier()
    hm.atomic_add(counts, me, bins[me])
