"""Combines one value from each work-item of a group, in the order that defines a float's bits."""

from __future__ import annotations

from typing import Any

import numpy as np

from hetmem._kernel import arithmetic, ir
from hetmem._kernel.interpreter.batch import Batch
from hetmem._kernel.interpreter.lanes import Lanes, Value


def require_whole_groups(batch: Batch, lanes: Lanes, node: ir.Barrier) -> None:
    """Raise if only some items of a group are among the lanes that have come to this node."""
    if lanes is None:
        return
    size = batch.launch.group_size
    groups = lanes // size
    arrived = np.bincount(groups)[groups]
    if (partial := arrived != size).any():
        lane = int(partial.argmax())
        what = "group function" if isinstance(node, ir.Collective) else "barrier"
        message = (
            f"waits at a divergent {what}: only {arrived[lane]} of the {size} "
            f"work-items in its group reach it. Move the {what} out of any `if`, loop or "
            "early `return` that differs within a group."
        )
        raise batch.error(lanes, lane, message, node.line)


def combine(node: ir.Collective, values: np.ndarray[Any, Any], size: int) -> Value:
    """`values` are those of whole groups of `size` items."""
    function, rows = arithmetic.FUNCTIONS[node.operation], values.reshape(-1, size)
    if not node.running:
        while (count := rows.shape[1]) > 1:
            pairs = function(rows[:, : count - 1 : 2], rows[:, 1::2])
            rows = np.hstack([pairs, rows[:, -1:]]) if count % 2 else pairs
        return np.repeat(rows, size)
    rows, items = rows.copy(), np.arange(size)
    for level in range((size - 1).bit_length()):
        later = np.flatnonzero(items >> level & 1)
        rows[:, later] = function(rows[:, (later >> level << level) - 1], rows[:, later])
    return rows.reshape(-1)
