"""Checked mode: data races, and reads of memory that was never written."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hetmem._kernel import ir
from hetmem._kernel.interpreter.batch import Batch
from hetmem._kernel.interpreter.lanes import Lanes, Value
from hetmem._kernel.interpreter.memory import Field
from hetmem._kernel.interpreter.races import Access, History, Race, Visitors

Array = np.ndarray[Any, Any]
_FieldKey = tuple[ir.Array, int]


class Checker:
    """Watches one launch. `sites` numbers the kernel's accesses; `changed` is what it writes."""

    def __init__(
        self,
        sites: Sequence[ir.Element],
        changed: frozenset[ir.Array],
        written: Mapping[int, Array],
    ) -> None:
        self._sites = sites
        self._changed = changed
        self._written = written
        self._histories: dict[_FieldKey, History] = {}
        self._items_before = 0

    def start(self, batch: Batch) -> None:
        """Move on to the next batch, which has new local and private arrays."""
        self._batch = batch
        self._group_size = batch.launch.group_size
        self._items = np.arange(batch.box.size) + self._items_before + 1
        self._items_before += batch.box.size
        self._epochs = np.zeros(batch.box.size, np.int32)
        self._filled: dict[_FieldKey, Array] = {}
        self._histories = {k: v for k, v in self._histories.items() if k[0].space != "local"}

    def barrier(self, lanes: Lanes) -> None:
        self._epochs[slice(None) if lanes is None else lanes] += 1

    def access(
        self, access: Access, site: int, field: Field, lanes: Lanes, indices: Sequence[Value]
    ) -> None:
        """Check an access before it happens. Raises IndexError if it is out of bounds."""
        batch, element = self._batch, self._sites[site]
        array, box = element.array, batch.box
        key = (array, element.offset)
        where = [box.spread(index, lanes) for index in field.where(box, lanes, indices)]
        field.view[tuple(where)]

        if array in self._changed and array.space != "private" and access != "reduces into":
            if key not in self._histories:
                self._histories[key] = History(field.view.size, self._group_size)
            keys = np.ravel_multi_index(where, field.view.shape, mode="wrap") if where else 0
            active = slice(None) if lanes is None else lanes
            visitors = Visitors(box.spread(keys, lanes), self._items[active], self._epochs[active])
            if (race := self._histories[key].visit(access, visitors, site)) is not None:
                name = batch.name(element, indices, lanes, race.lane)
                message = f"{access} {name}, and {self._explain(race)}"
                raise batch.error(lanes, race.lane, message, element.line)

        if array.space in batch.owners:
            key = key if array.dtype.names else (array, 0)  # either part fills a complex number
            if key not in self._filled:
                self._filled[key] = np.zeros(field.shape, bool)
            filled = self._filled[key]
        elif array.position is not None and array.position in self._written:
            filled = self._written[array.position]
            where = [box.spread(index, lanes) for index in indices[: array.ndim]]
        else:
            return
        if access == "writes":
            filled[tuple(where)] = True
        elif not (known := filled[tuple(where)]).all():
            lane = int(known.argmin())
            message = (
                f"{access} {batch.name(element, indices, lanes, lane)}, which is uninitialised: "
                "it was never written. Store to it, or fill the array, first."
            )
            raise batch.error(lanes, lane, message, element.line)

    def _explain(self, race: Race) -> str:
        line = self._sites[race.site].line
        other = f"{race.other} it (latest at line {line.number}: `{line.text}`)"
        if race.same_group:
            return (
                f"another of its group {other} with no barrier between: a data race. "
                "Put hm.barrier() between them, or use an atomic."
            )
        return (
            f"another work-item {other}: a data race. Give each work-item elements of its own, "
            "use an atomic, or split the kernel in two."
        )
