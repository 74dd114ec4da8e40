"""Making, filling and comparing large arrays, in blocks that fit a cache and on every core."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from hetmem._bench.internals import usable_cpus

Array = NDArray[Any]
_T = TypeVar("_T")

POISON = -1.2345e30
"""What an output holds before a checked run. It is not NaN, which may be a right answer."""

_BLOCK = 1 << 18


def in_blocks(array: Array, work: Callable[[slice], _T], block: int = _BLOCK) -> list[_T]:
    """Call `work` on slices of about `block` elements that cover the array's first axis."""
    rows = max(1, block * len(array) // array.size)
    parts = [slice(at, min(at + rows, len(array))) for at in range(0, len(array), rows)]
    threads = min(usable_cpus(), len(parts) // 4) if len(parts) >= 8 else 1

    def share(k: int) -> list[_T]:
        with np.errstate(all="ignore"):  # A user's data may hold infinities.
            return [work(part) for part in parts[k::threads]]

    if threads == 1:
        return share(0)
    with ThreadPoolExecutor(threads) as pool:
        return [result for results in pool.map(share, range(threads)) for result in results]


def seeded(nbytes: int) -> Array:
    """Random float32 in [0, 1). A shorter array is the start of a longer one."""
    values = np.empty(nbytes // 4, np.float32)
    in_blocks(
        values,
        lambda part: np.random.default_rng(part.start).random(out=values[part], dtype=np.float32),
    )
    return values


def fill(target: Array, value: float) -> None:
    in_blocks(target, lambda part: target[part].fill(value), 8 * _BLOCK)


def copy(source: Array, target: Array) -> None:
    in_blocks(target, lambda part: np.copyto(target[part], source[part]), 8 * _BLOCK)


def finite_range(values: Array) -> tuple[float, float]:
    """The least and the greatest finite value, or zeros if there is none."""

    def ends(part: slice) -> list[float]:
        block = values[part]
        found = [float(block.min()), float(block.max())]
        if np.isfinite(found).all():
            return found
        block = block[np.isfinite(block)]
        return [float(block.min()), float(block.max())] if block.size else []

    found = [end for pair in in_blocks(values, ends) for end in pair] or [0.0]
    return min(found), max(found)


def _first_wrong(got: Array, wanted: Array, tolerance: float, relative: float = 0) -> int | None:
    def search(part: slice) -> int | None:
        a, b = got[part], wanted[part]
        right = a == b
        if not right.all():
            right |= (a != a) & (b != b)  # NaN and NaT match themselves.
            if tolerance or relative:
                right |= np.isfinite(b) & (np.abs(a - b) <= tolerance + relative * np.abs(b))
        return None if right.all() else int(part.start + right.argmin())

    return min((at for at in in_blocks(got, search) if at is not None), default=None)


def difference(actual: Array, expected: Array, tolerance: float = 0.0) -> str | None:
    """Describe the first element that is further than `tolerance` from NumPy's, if any is."""
    got, wanted = actual.reshape(-1), expected.reshape(-1)
    if (at := _first_wrong(got, wanted, tolerance)) is None:
        return None
    unwritten = got.dtype.kind == "f" and got[at] == np.float32(POISON)
    found = "was never written" if unwritten else f"is {got[at]}"
    return f"element {at} {found}; NumPy gives {wanted[at]}"


def same_bits(a: Array, b: Array) -> bool:
    if a.dtype.names:  # A record's padding is no part of its value.
        return all(same_bits(a[name], b[name]) for name in a.dtype.names)
    word = f"u{a.itemsize}" if a.itemsize in (1, 2, 4, 8) else f"V{a.itemsize}"
    return np.array_equal(a.view(word), b.view(word))


def mismatch(name: str, actual: Array, expected: Array, source: str) -> str | None:
    """Describe the first element of a user's array that differs by more than rounding does.

    Devices round functions differently, and add in different orders. A sum that cancels keeps
    the error of its terms, for which the array's typical magnitude stands.
    """
    if fields := actual.dtype.names:
        found = (mismatch(f"{name}[{f!r}]", actual[f], expected[f], source) for f in fields)
        return next(filter(None, found), None)
    if same_bits(actual, expected):
        return None
    got, wanted, tolerances = actual.reshape(-1), expected.reshape(-1), (0.0, 0.0)
    if got.dtype.kind in "fc":
        step, some = float(np.finfo(got.dtype).eps), np.abs(wanted[:: wanted.size // 4093 or 1])
        typical = float(np.median(np.append(some[np.isfinite(some)], 0).astype(np.longdouble)))
        tolerances = min(64 * step, step**0.6) * typical, step**0.6
    if (at := _first_wrong(got, wanted, *tolerances)) is None:
        return None
    index = ", ".join(map(str, np.unravel_index(at, actual.shape))) or "()"
    return f"{name}[{index}] is {got[at]!s}; {source} gives {wanted[at]!s}"
