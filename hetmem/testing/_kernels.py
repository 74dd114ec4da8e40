"""The kernels that the conformance rules run. They are few, since each costs a compile."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import hetmem as hm
from hetmem._kernel.frontend.limits import PRIVATE_BYTES

GROUP = 64
TILE = 8
CELL_STRIDE = 16
"""Between elements that are updated atomically, so that each has a cache line of its own."""
CELLS = 6
"""One each for add, min, max, exchange and xor, and one that or and and share."""
_PRIVATE_WORDS = PRIVATE_BYTES // 4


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
    # With a fixed subscript, or over 4,096 items, an atomic with no result may become a reduction.
    tickets[i] = hm.atomic_add(counts, x[i] % 4, 1)
    value = np.float32(x[i])
    hm.atomic_add(real, (0, x[i] % 2), value)
    hm.atomic_min(real, (1, x[i] % 2), -value)
    hm.atomic_max(real, (2, x[i] % 2), np.float32(math.nan) if i == 77 else value)


@hm.kernel
def wide_tally(i: Any, x: Any, wide: Any) -> None:
    hm.atomic_add(wide, (0, x[i] % 2), np.int64(x[i]) << 32)
    hm.atomic_min(wide, (1, x[i] % 2), x[i])
    hm.atomic_max(wide, (2, x[i] % 2), x[i])


@hm.kernel
def histogram(i: Any, x: Any, counts: Any) -> None:
    bins = hm.local(GROUP, np.int32)
    me = hm.local_id()
    bins[me] = 0
    hm.barrier()
    hm.atomic_add(bins, x[i] % 8, 1)
    hm.barrier()
    hm.atomic_add(counts, me, bins[me])


@hm.kernel
def totals(i: Any, x: Any, whole: Any, real: Any) -> None:
    whole[0] += np.int64(x[i]) << 32
    whole[1] ^= i
    real[0] += x[i] / 7
    real[1] = max(real[1], x[i])


@hm.kernel
def margins(i: Any, m: Any, rows: Any, columns: Any) -> None:
    r, c = i
    rows[r] += m[r, c]
    columns[c] = min(columns[c], m[r, c])


@hm.kernel
def resample(i: Any, image: Any, points: Any, out: Any) -> None:
    out[i] = image.sample(points[i, 0], points[i, 1])


@hm.kernel
def draw(i: Any, seed: Any, uniform: Any, normal: Any) -> None:
    rng = hm.rng(seed, i)
    uniform[i], normal[i] = rng.random(), rng.standard_normal()


@hm.kernel
def over_group(i: Any, wide: Any, real: Any) -> None:
    wide[i], real[i] = hm.group_cumsum(wide[i]), hm.group_sum(real[i])


@hm.kernel
def convert(i: Any, halves: Any, singles: Any, widened: Any, rounded: Any) -> None:
    widened[i], rounded[i] = halves[i], singles[i]


FAST_FUNCTIONS = ("exp", "exp2", "log", "log2", "log10", "sin", "cos", "tan", "sqrt")


@hm.kernel(fast_math=True)
def approximate(i: Any, x: Any, out: Any) -> None:
    a = x[i]
    out[0:5, i] = np.exp(a), np.exp2(a), np.log(a), np.log2(a), np.log10(a)
    out[5:11, i] = np.sin(a), np.cos(a), np.tan(a), np.sqrt(a), 3 / a, a * (a + 1) + 5


@hm.kernel
def fill_private(i: Any, order: Any, intact: Any, barrier: Any) -> None:
    # The order comes from the host, so no compiler can do without the array.
    words = hm.private(_PRIVATE_WORDS, np.int32)
    for k in range(_PRIVATE_WORDS):
        words[order[k] & (_PRIVATE_WORDS - 1)] = i * _PRIVATE_WORDS + order[k]
    if barrier is not None:
        hm.barrier()
    count = 0
    for k in range(_PRIVATE_WORDS):
        count += words[k] == i * _PRIVATE_WORDS + k
    intact[i] = count


@hm.kernel
def negate_each(i: Any, arrays: Any) -> None:
    for x in arrays:
        x[i] = -x[i]


@hm.function
def _update(i: Any, ticket: Any, cells: Any, scale: Any, sums: Any) -> None:
    low, high, step = scale[0], scale[1], scale[3]
    # Tickets rise with time, so most updates of a minimum or a maximum change it.
    steps = scale.dtype.type(ticket + 1) * step
    sums[0, i] += hm.atomic_add(cells, 0, step) - low
    old = hm.atomic_min(cells, CELL_STRIDE, high - steps)
    sums[1, i] += old - min(old, high - steps)
    old = hm.atomic_max(cells, 2 * CELL_STRIDE, low + steps)
    sums[2, i] += max(old, low + steps) - old
    sums[3, i] += low + steps - hm.atomic_exchange(cells, 3 * CELL_STRIDE, low + steps)
    if scale.dtype != np.float32 and scale.dtype != np.float64:
        mask = steps * 0x3779B97F
        old = hm.atomic_xor(cells, 4 * CELL_STRIDE, mask)
        sums[4, i] += (old ^ mask) - old
        # Either alone would soon leave no bit to change.
        old = hm.atomic_or(cells, 5 * CELL_STRIDE, mask)
        sums[5, i] += (old | mask) - old
        old = hm.atomic_and(cells, 5 * CELL_STRIDE, mask * 3)
        sums[5, i] += (old & mask * 3) - old


@hm.function
def _contend_in(space: Any, i: Any, ticket: Any, arrays: Any) -> None:
    if arrays is not None:
        scale, cells, sums = arrays
        if space == "global":
            _update(i, ticket, cells[0], scale, sums)
        else:
            own, mine = hm.local(CELLS * CELL_STRIDE, cells.dtype), hm.local_id() * CELL_STRIDE
            if hm.local_id() < CELLS:
                own[mine] = cells[hm.group_id(), mine]
            hm.barrier()
            _update(i, ticket, own, scale, sums)
            hm.barrier()
            if hm.local_id() < CELLS:
                cells[hm.group_id(), mine] = own[mine]


@hm.function
def _contend(space: Any, i: Any, ticket: Any, by_dtype: Any) -> None:
    _contend_in(space, i, ticket, by_dtype[0])
    _contend_in(space, i, ticket, by_dtype[1])
    _contend_in(space, i, ticket, by_dtype[2])
    _contend_in(space, i, ticket, by_dtype[3])
    _contend_in(space, i, ticket, by_dtype[4])
    _contend_in(space, i, ticket, by_dtype[5])


@hm.kernel
def contend_locally(i: Any, by_dtype: Any) -> None:
    _contend("local", i, hm.local_id(), by_dtype)


@hm.kernel
def contend(i: Any, by_dtype: Any, rounds: Any, counter: Any, collisions: Any) -> None:
    previous = np.int32(0)
    for k in range(rounds):
        ticket = hm.atomic_add(counter, 0, 1)
        collisions[i] += k > 0 and ticket != previous + 1
        previous = ticket
        _contend("global", i, ticket, by_dtype)
