"""The workloads' kernels. All keep to float32, so that they run on GPUs without doubles."""

from typing import Any

import numpy as np

import hetmem as hm


@hm.kernel
def affine(i: Any, x: Any, y: Any) -> None:
    y[i] = 2 * x[i] + 1


@hm.kernel
def ramp(i: Any, y: Any) -> None:
    y[i] = 0.5 * np.float32(i)


@hm.kernel
def column_sums(i: Any, x: Any, totals: Any) -> None:
    r, c = i
    total = np.float32(0)
    for k in range(x.shape[1]):
        total += x[r, k, c]
    hm.atomic_add(totals, c, total)


@hm.kernel
def blur(i: Any, x: Any, y: Any) -> None:
    r, c = i
    vertical = x[max(r - 1, 0), c] + x[min(r + 1, x.shape[0] - 1), c]
    horizontal = x[r, max(c - 1, 0)] + x[r, min(c + 1, x.shape[1] - 1)]
    y[r, c] = 0.2 * (vertical + horizontal + x[r, c])


@hm.kernel
def relax(i: Any, source: Any, old: Any, new: Any) -> None:
    r, c = i
    vertical = old[max(r - 1, 0), c] + old[min(r + 1, old.shape[0] - 1), c]
    horizontal = old[r, max(c - 1, 0)] + old[r, min(c + 1, old.shape[1] - 1)]
    new[r, c] = 0.25 * (vertical + horizontal + source[r, c])


@hm.kernel
def multiply(i: Any, a: Any, b: Any, product: Any) -> None:
    r, c = i
    total = np.float32(0)
    for k in range(a.shape[1]):
        total += a[r, k] * b[k, c]
    product[r, c] = total


# An item's reads lie a whole `step` apart, so neither a register nor a cache line serves two.
@hm.kernel
def revisit(i: Any, x: Any, y: Any, passes: Any, step: Any) -> None:
    total = np.float32(0)
    for k in range(passes):
        total += x[i - k * step]
    y[i] = total


@hm.kernel
def gather(i: Any, x: Any, where: Any, y: Any) -> None:
    y[i] = x[where[i]]


@hm.kernel
def tally(i: Any, x: Any, counts: Any, low: Any, scale: Any) -> None:
    position = (x[i] - low) * scale
    if position >= 0 and position < len(counts):
        hm.atomic_add(counts, int(position), 1)


@hm.kernel
def assign(i: Any, y: Any, value: Any) -> None:
    y[i] = value


@hm.kernel
def rewrite(i: Any, x: Any) -> None:
    x[i] = x[i]


@hm.kernel
def flip(i: Any, x: Any, y: Any) -> None:
    r, c = i
    y[r, c] = x[c, r]


@hm.kernel
def smooth(i: Any, x: Any, taps: Any, y: Any) -> None:
    total = np.float32(0)
    for k in range(len(taps)):
        total += taps[k] * x[i - k]
    y[i] = total


@hm.kernel
def run_length(i: Any, x: Any, y: Any, level: Any, most: Any) -> None:
    length = 0
    while length < most and x[i - length] > level:
        length += 1
    y[i] = length


@hm.kernel
def weigh_rows(i: Any, matrix: Any, weights: Any, y: Any) -> None:
    total = np.float32(0)
    for k in range(len(weights)):
        total += matrix[i, k] * weights[k]
    y[i] = total


@hm.kernel
def deal(i: Any, x: Any, y: Any, step: Any) -> None:
    y[i * step % len(y)] = x[i]


@hm.kernel
def release(i: Any, x: Any, position: Any, velocity: Any) -> None:
    position[i] = x[i]
    velocity[i] = 0


@hm.kernel
def swing(i: Any, position: Any, velocity: Any) -> None:
    velocity[i] -= 0.125 * position[i]
    position[i] += 0.125 * velocity[i]
