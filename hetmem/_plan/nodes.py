"""The calls that a graph records, the views that they use, and the form that these make."""

from __future__ import annotations

from typing import Any, Final

from hetmem._memory.operand import Operand
from hetmem._memory.storage import Storage
from hetmem._options import AUTO

FIRST_TEMPORARY: Final = 1 << 60
"""Temporaries are named by addresses from here on, where no memory lies."""


class Node:
    """A checked launch, copy or fill. `operands` are its distinct arrays, each used in a mode.

    A copy or a fill has a recipe too, if a built-in kernel can do it within a chain.
    """

    engine: Any = None
    """The one for which it was checked."""
    form: Any = None
    placement: object = AUTO
    recipe: Any = None
    frame: Any = None
    arrays: list[Any] | None = None
    """The owners of its plain and foreign operands."""
    transfer: Any = None
    """For a copy, the source and the target. For a fill, the value and the target."""
    log: Any = None
    """Where its kernel prints, if it does."""

    def __init__(self, operands: list[Operand], modes: list[int]) -> None:
        self.operands = operands
        self.modes = modes

    @property
    def name(self) -> str:
        if self.transfer is None:
            return f"`{self.recipe.kernel.name}`"
        return "a copy" if isinstance(self.transfer[0], Operand) else "a fill"

    def alone(self) -> str | None:
        """Why it runs with no other call, if it does."""
        recipe = self.recipe
        if recipe is None:
            return f"{self.name} of such arrays is no kernel"
        if recipe.kernel.is_native:
            return f"{self.name} is native code"
        if recipe.prints:
            return f"{self.name} prints"
        if recipe.fault is not None:
            return f"{self.name} is sure to fault"
        if recipe.stale:
            return f"`{recipe.stale[0][0]}` of {self.name} overlaps an output"
        return None


class Views:
    """The distinct views of some calls. Graphs with one `key` can share a plan."""

    def __init__(self, nodes: list[Node]) -> None:
        self.operands: list[Operand] = []
        self.of_calls: list[list[int]] = []
        """For each call, the number of each of its operands."""
        numbers: dict[object, int] = {}
        met: dict[Operand, int] = {}
        key: list[object] = []
        for node in nodes:
            own: list[int] = []
            frame = node.frame
            key.append(None if frame is None else (node.recipe, frame.extent, frame.windows))
            key.append(node.transfer is None)
            for operand in node.operands:
                number = met.get(operand, -1)
                if number < 0:
                    look: object = (operand.kind, operand.shape, operand.strides)
                    view: object = (operand.address, operand.storage, look)
                    number = met[operand] = numbers.setdefault(view, len(numbers))
                    if number == len(self.operands):
                        self.operands.append(operand)
                        key.append(look)
                own.append(number)
                key.append(number)
            self.of_calls.append(own)
        self._add_neighbours(key)
        self.key: object = tuple(key)

    def _add_neighbours(self, key: list[object]) -> None:
        """Add how the views lie to one another, where their ranges meet or share a storage."""
        places: list[Any] = [(each.start, k) for k, each in enumerate(self.operands)]
        places.sort()
        stop, last = 0, -1
        found: list[object] = [None] * len(places)
        storages: dict[Storage | None, int] = {}
        for _, k in places:
            operand = self.operands[k]
            distance = operand.start - self.operands[last].start if operand.start < stop else None
            found[k] = None if distance is None else (last, distance)
            stop, last = max(stop, operand.stop), k
        for operand in self.operands:
            key.append(storages.setdefault(operand.storage, len(storages)))
            key.append(None if operand.storage is None else operand.storage.packed_bytes)
            key.append(is_temporary(operand))
        key += found


def is_temporary(operand: Operand) -> bool:
    return operand.storage is not None and operand.storage.is_temporary
