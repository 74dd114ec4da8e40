"""The calls that a graph records, and the temporaries that they may use."""

from __future__ import annotations

from typing import Any, Final

from hetmem._memory.operand import Operand
from hetmem._memory.storage import Storage
from hetmem._memory.tracker import READS, WRITES
from hetmem._options import AUTO
from hetmem._plan.records import Frame, Recipe

FIRST_TEMPORARY: Final = 1 << 60
"""Temporaries are named by addresses from here on, where no memory lies."""
LAUNCH: Final = "launch"
COPY: Final = "copy"
FILL: Final = "fill"


class Node:
    """A checked launch, copy or fill.

    Its `values` are as a frame's. A copy's are the source and the target, and a fill's are the
    target and the element's bytes. `operands` are its distinct arrays, each used in a mode.
    """

    form: Any = None
    extent: Any = ()
    group: Any = None
    placement: object = AUTO
    recipe: Recipe | None = None
    frame: Frame | None = None
    arrays: list[Any] | None = None
    """The owners of its plain and foreign operands."""

    def __init__(
        self, kind: str, values: list[Any], operands: list[Operand], modes: list[int]
    ) -> None:
        self.kind = kind
        self.values = values
        self.operands = operands
        self.modes = modes

    @property
    def name(self) -> str:
        return self.kind if self.recipe is None else f"`{self.recipe.kernel.name}`"


def launch_node(
    form: Any, placement: object, recipe: Recipe, frame: Frame, arrays: list[Any] | None
) -> Node:
    values = frame.values
    node = Node(LAUNCH, values, [values[slot.position] for slot in recipe.slots], recipe.modes)
    node.form, node.extent, node.group = form, frame.extent, recipe.kernel.group
    node.placement, node.recipe, node.frame, node.arrays = placement, recipe, frame, arrays
    return node


def copy_node(source: Operand, target: Operand) -> Node:
    return Node(COPY, [source, target], [source, target], [READS, WRITES])


def fill_node(target: Operand, element: bytes) -> Node:
    return Node(FILL, [target, element], [target], [WRITES])


def is_temporary(operand: Operand) -> bool:
    return operand.storage is not None and operand.address >= FIRST_TEMPORARY


def temporary_storage(address: int, shape: Any, dtype: Any) -> Storage:
    """One in C order that only names its bytes. Each run gives it memory, if it needs any."""
    step: int = dtype.itemsize
    strides: list[int] = []
    for length in reversed(shape):
        strides.insert(0, step)
        step *= length or 1
    return Storage(
        address, shape, tuple(strides), dtype, 0 if 0 in shape else step, None, "follows"
    )
