"""The int64 operations whose result follows from `Affine` operands, with no array made."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np

from hetmem._kernel.arithmetic import COMPARISONS
from hetmem._kernel.interpreter.lanes import Affine, Box, Value

Shortcut = Callable[[Box, Affine, Affine], Value | None]


def _add(box: Box, a: Affine, b: Affine) -> Value | None:
    return box.affine(a.base + b.base, list(map(operator.add, a.steps, b.steps)))


def _subtract(box: Box, a: Affine, b: Affine) -> Value | None:
    return box.affine(a.base - b.base, list(map(operator.sub, a.steps, b.steps)))


def _multiply(box: Box, a: Affine, b: Affine) -> Value | None:
    a, b = (b, a) if a.low == a.high else (a, b)
    if b.low != b.high:
        return None
    return box.affine(a.base * b.base, [step * b.base for step in a.steps])


def _minimum(box: Box, a: Affine, b: Affine) -> Value | None:
    least = a if a.high <= b.low else b if b.high <= a.low else None
    return least and box.affine(least.base, least.steps)


def _maximum(box: Box, a: Affine, b: Affine) -> Value | None:
    most = a if a.low >= b.high else b if b.low >= a.high else None
    return most and box.affine(most.base, most.steps)


def _remainder(box: Box, a: Affine, b: Affine) -> Value | None:
    if b.low != b.high or b.base <= 0 or a.low // b.base != a.high // b.base:
        return None
    return box.affine(a.base - a.low // b.base * b.base, a.steps)


def _ordering(compare: Callable[[int, int], bool]) -> Shortcut:
    def decide(box: Box, a: Affine, b: Affine) -> Value | None:
        answer = compare(a.low, b.high)
        return np.bool_(answer) if answer == compare(a.high, b.low) else None

    return decide


SHORTCUTS: dict[str, Shortcut] = {
    "add": _add,
    "subtract": _subtract,
    "multiply": _multiply,
    "minimum": _minimum,
    "maximum": _maximum,
    "remainder": _remainder,
    **{k: _ordering(COMPARISONS[k]) for k in ("less", "less_equal", "greater", "greater_equal")},
}
"""Each gives the result from the operands' forms and ranges alone, or None if it cannot."""
