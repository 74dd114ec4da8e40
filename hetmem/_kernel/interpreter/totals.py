"""A reduction's running totals. They are kept apart from its array until the launch ends."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from hetmem._kernel import ir
from hetmem._kernel.analysis.reductions import Reduction
from hetmem._kernel.analysis.updates import identity
from hetmem._kernel.arithmetic import ON_TICKS, TICKS
from hetmem._kernel.interpreter.lanes import Box, Lanes, Value
from hetmem._kernel.interpreter.memory import Field

_WIDEST = {"f": ir.FLOAT64, "c": ir.COMPLEX128}
"""NumPy adds to scattered elements one value at a time, so accuracy must come from the width."""


class Totals:
    def __init__(self, reduction: Reduction, field: Field) -> None:
        self._reduction, self._field = reduction, field
        name, dtype = reduction.operation, reduction.dtype
        self._function: np.ufunc = ON_TICKS.get(name) or getattr(np, name)
        self._dtype = TICKS if name in ON_TICKS else _WIDEST.get(dtype.kind, dtype)
        self._identity = np.array(identity(name, dtype), self._dtype)[()]
        self._single: dict[tuple[int, ...], Any] = {}
        """By element, for updates in which all the lanes name the same one."""
        self._scattered: tuple[np.ndarray[Any, Any], np.ndarray[Any, Any]] | None = None
        """For the others: a total for each element, and whether it has had an update."""

    def update(self, box: Box, lanes: Lanes, indices: Sequence[Value], value: Value) -> None:
        """Raises `IndexError` for a subscript that is out of bounds."""
        function, view = self._function, self._field.view
        where, values = self._field.where(box, lanes, indices), box.spread(value, lanes)
        if np.ndarray not in map(type, where):
            view[where]
            key = tuple(int(at) % length for at, length in zip(where, view.shape, strict=True))
            values = values.view(TICKS) if self._dtype == TICKS else values
            total = function.reduce(values, dtype=self._dtype.type, initial=self._identity)
            self._single[key] = function(self._single.get(key, self._identity), total)
            return
        if self._scattered is None:
            self._scattered = np.full(view.shape, self._identity), np.zeros(view.shape, bool)
        totals, touched = self._scattered
        where = tuple(box.spread(index, lanes) for index in where)
        touched[where] = True
        flat = np.ravel_multi_index(where, view.shape, mode="wrap")
        function.at(totals.reshape(-1), flat, values.astype(self._dtype, copy=False))

    def finish(self) -> None:
        """Combine the totals into the array."""
        if self._scattered is None:
            for key, total in self._single.items():
                self._combine(key, total)
            return
        totals, touched = self._scattered
        for key, total in self._single.items():
            totals[key], touched[key] = self._function(totals[key], total), True
        self._combine(touched, totals[touched])

    def _combine(self, where: Any, totals: Any) -> None:
        view, dtype = self._field.view, TICKS if self._dtype == TICKS else self._reduction.dtype
        stored = self._reduction.element.stored.newbyteorder("=")
        old = view[where].astype(stored).astype(dtype)
        view[where] = self._function(old, totals.astype(dtype)).astype(stored)
