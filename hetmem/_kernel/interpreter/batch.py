"""Cuts a launch into batches of bounded size, and holds the state of the one that is running."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from hetmem._errors import KernelError
from hetmem._kernel import ir
from hetmem._kernel.analysis.reductions import Reduction
from hetmem._kernel.interpreter.lanes import Box, Lanes, Slot, Value
from hetmem._kernel.interpreter.memory import Field, Storage
from hetmem._kernel.interpreter.races import Access
from hetmem._kernel.interpreter.totals import Totals

_MOST_LANES = 1 << 16
"""Enough to hide Python's cost for each operation, while temporaries still fit a cache."""
_MOST_BYTES = 32 << 20
"""For one batch's variables and its local and private arrays."""


@dataclass(frozen=True)
class Launch:
    program: ir.Program
    extent: tuple[int, ...]
    group: tuple[int, ...]
    """All ones for a kernel that does not use groups."""
    rows: range
    shapes: Mapping[ir.Array, tuple[int, ...]]
    storages: Mapping[ir.Array, Storage]
    """For the global and constant arrays."""
    scalars: Mapping[ir.Argument, np.generic]
    totals: dict[Reduction, Totals] = field(default_factory=dict)

    @property
    def groups(self) -> tuple[int, ...]:
        return tuple(n // size for n, size in zip(self.extent, self.group, strict=True))

    @property
    def group_size(self) -> int:
        return math.prod(self.group)


class Watcher(Protocol):
    """What checked mode is told of a running batch."""

    def access(
        self, access: Access, site: int, field: Field, lanes: Lanes, indices: Sequence[Value], /
    ) -> None: ...

    def barrier(self, lanes: Lanes, /) -> None: ...


def batches(launch: Launch) -> Iterator[Batch]:
    """Boxes of whole groups that cover the launch's rows, in order."""
    program, group = launch.program, launch.group
    items = math.prod(group)
    nbytes = items * (64 + sum(2 * variable.dtype.itemsize for variable in program.variables))
    for array in program.arrays:
        copies = {"local": 1, "private": items}.get(array.space, 0)
        nbytes += copies * math.prod(launch.shapes[array]) * array.dtype.itemsize
    room = max(1, min(_MOST_LANES // items, _MOST_BYTES // nbytes))

    spans = [range(count) for count in launch.groups]
    spans[0] = range(launch.rows.start // group[0], launch.rows.stop // group[0])
    if not all(spans):
        return
    sides: list[int] = []
    for span in reversed(spans):
        sides.insert(0, min(len(span), room))
        room //= sides[0]
    fields: dict[int, Field] = {}
    box = Box(())
    for corner in itertools.product(*(s[::side] for s, side in zip(spans, sides, strict=True))):
        counts = (min(n, s.stop - at) for n, s, at in zip(sides, spans, corner, strict=True))
        shape = (*counts, *group) if program.uses_groups else tuple(counts)
        box = box if box.shape == shape else Box(shape)
        yield Batch(launch, box, corner, fields)


class Batch:
    """The box's axes are those of the groups, then, if the kernel uses groups, those in one."""

    def __init__(
        self, launch: Launch, box: Box, corner: tuple[int, ...], fields: dict[int, Field]
    ) -> None:
        self.launch = launch
        self.box = box
        self.slots = {each: Slot(box, each.dtype) for each in launch.program.variables}
        self.checker: Watcher | None = None
        self.broken: list[Lanes] = []
        self.continued: list[Lanes] = []
        self.left: dict[str, list[Lanes]] = {}
        self._corner = corner
        self._shared_fields = fields
        self._own_fields: dict[int, Field] = {}
        self._own_storages: dict[ir.Array, Storage] = {}
        self._coordinates: dict[tuple[str, int], Value] = {}
        self.owners = {"local": box.numbered(len(corner)), "private": box.numbered(len(box.shape))}
        """Which copy of a local or private array each lane uses."""

    def coordinate(self, kind: str, axis: int) -> Value:
        if (kind, axis) not in self._coordinates:
            rank, size = len(self._corner), self.launch.group[axis]
            base, by_group, by_item = {
                "index": (self._corner[axis] * size, size, 1),
                "local_id": (0, 0, 1),
                "group_id": (self._corner[axis], 1, 0),
                "group_size": (size, 0, 0),
                "num_groups": (self.launch.groups[axis], 0, 0),
            }[kind]
            steps = [0] * (2 * rank)
            steps[axis], steps[rank + axis] = by_group, by_item
            self._coordinates[kind, axis] = self.box.affine(base, steps[: len(self.box.shape)])
        return self._coordinates[kind, axis]

    def field(self, site: int, element: ir.Element) -> Field:
        array = element.array
        fields = self._own_fields if array.space in self.owners else self._shared_fields
        if site not in fields:
            fields[site] = Field(self.launch.storages.get(array) or self._storage(array), element)
        return fields[site]

    def _storage(self, array: ir.Array) -> Storage:
        if array not in self._own_storages:
            axes = len(self._corner) if array.space == "local" else None
            copies, shape = math.prod(self.box.shape[:axes]), self.launch.shapes[array]
            itemsize = array.dtype.itemsize
            strides = [itemsize * math.prod(shape[k:]) for k in range(len(shape) + 1)]
            block = np.zeros(copies * strides[0], np.uint8)
            if array.space == "private":  # lanes side by side, since they tend to move together
                strides = [itemsize, *(stride * copies for stride in strides[1:])]
            self._own_storages[array] = Storage(block, (copies, *shape), 0, tuple(strides))
        return self._own_storages[array]

    def pick(self, values: Sequence[Value], lanes: Lanes, lane: int) -> list[int]:
        """What one of the active lanes sees of some integers."""
        return [int(self.box.spread(value, lanes)[lane]) for value in values]

    def item(self, lanes: Lanes, lane: int) -> list[int]:
        axes = range(len(self._corner))
        return self.pick([self.coordinate("index", axis) for axis in axes], lanes, lane)

    def error(self, lanes: Lanes, lane: int, message: str, line: ir.Line) -> KernelError:
        """An error about one of the active lanes, of which `message` is the predicate."""
        fault = ir.Fail(line, (message,))
        return KernelError(fault.message(self.launch.program.name, self.item(lanes, lane), ()))

    def name(self, element: ir.Element, indices: Sequence[Value], lanes: Lanes, lane: int) -> str:
        """The element that one of the active lanes names, as the user would write it."""
        array = element.array
        seen = self.pick(indices[array.space in self.owners :], lanes, lane)
        inner = f"[...]{seen[array.ndim :]}" if element.inner else ""
        return f"{element.label}{seen[: array.ndim] or '[()]'}{inner}"

    def out_of_bounds(
        self, field: Field, element: ir.Element, indices: Sequence[Value], lanes: Lanes
    ) -> KernelError:
        outside = np.zeros(self.box.count(lanes), bool)
        for index, length in zip(indices, field.shape, strict=True):
            dense = self.box.dense(index, lanes)
            outside |= (dense < -length) | (dense >= length)
        lane = int(outside.argmax())
        name, array = self.name(element, indices, lanes, lane), element.array
        if not outside.any():
            message = f"uses rows of `{array.label}` that were not placed on the device."
            return self.error(lanes, lane, message, element.line)
        shape = field.shape[array.space in self.owners :]
        message = (
            f"uses {name}, which is out of bounds for the shape {shape}. "
            "Guard the access with `if`, or make the extent smaller."
        )
        return self.error(lanes, lane, message, element.line)
