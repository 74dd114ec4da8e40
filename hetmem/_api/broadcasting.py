"""NumPy's broadcasting, and the fewest loops that visit arrays in the order of their memory."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

Shape = tuple[int, ...]
Geometry = tuple[Shape, Shape]
"""An array's shape and strides."""


class Nest(NamedTuple):
    """Nested loops over a shape, the slowest first. There is always at least one."""

    shape: Shape
    loops: tuple[Shape, ...]
    """The axes that each runs over as one. An axis of length 1 is in none."""
    lengths: Shape

    @property
    def order(self) -> Shape:
        """All the axes, the slowest first. Those of length 1 keep their places."""
        moving = iter([axis for loop in self.loops for axis in loop])
        return tuple(axis if n == 1 else next(moving) for axis, n in enumerate(self.shape))

    @property
    def extent(self) -> Shape:
        """The loops as a launch, which has at most three."""
        lengths = self.lengths
        return lengths if len(lengths) <= 3 else (lengths[0], prod(lengths[1:-1]), lengths[-1])

    def longest_first(self) -> Nest:
        first = self.lengths.index(max(self.lengths))
        order = [first, *(k for k in range(len(self.loops)) if k != first)]
        loops = tuple(self.loops[k] for k in order)
        return Nest(self.shape, loops, tuple(self.lengths[k] for k in order))


def broadcast(inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Shape:
    """The common shape, or the error that a ufunc raises."""
    shapes = [*inputs, *outputs]
    common = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, length in enumerate(shape, len(common) - len(shape)):
            if common[axis] == 1:
                common[axis] = length
            elif length not in (1, common[axis]):
                shown = " ".join(map(_shown, shapes))
                raise ValueError(f"operands could not be broadcast together with shapes {shown}")
    for shape in outputs:
        if shape != tuple(common):
            raise ValueError(
                f"non-broadcastable output operand with shape {_shown(shape)} doesn't match the "
                f"broadcast shape {_shown(tuple(common))}"
            )
    return tuple(common)


def _shown(shape: Shape) -> str:
    return str(shape).replace(" ", "")


def steps(geometry: Geometry, rank: int) -> Shape:
    """An array's stride along each axis of the common shape: 0 where it is broadcast."""
    shape, strides = geometry
    own = (0 if n == 1 else step for n, step in zip(shape, strides, strict=True))
    return (*(0,) * (rank - len(shape)), *own)


@lru_cache(maxsize=256)
def nest(shape: Shape, arrays: tuple[Geometry, ...], leaders: int | None = None) -> Nest:
    """Neighbouring axes become one loop if every array can be reshaped so.

    The order follows the memory of the first `leaders` arrays; by default, of all.
    """
    strides = [steps(array, len(shape)) for array in arrays]
    loops: list[Shape] = []
    for axis in _slowest_first([k for k, n in enumerate(shape) if n != 1], strides[:leaders]):
        if loops and all(s[loops[-1][-1]] == s[axis] * shape[axis] for s in strides):
            loops[-1] += (axis,)
        else:
            loops.append((axis,))
    loops = loops or [()]
    return Nest(shape, tuple(loops), tuple(prod(shape[k] for k in loop) for loop in loops))


class Passage(NamedTuple):
    """How to view an array with an axis for each loop that moves through it."""

    loops: Shape
    key: tuple[slice, ...] | None
    """First, what keeps one element of each axis that is broadcast."""
    axes: Shape | None
    """Then, a transposition."""
    lengths: Shape | None
    """Last, a new shape."""

    @property
    def is_direct(self) -> bool:
        """Whether the array will do as it is."""
        return self[1:] == (None, None, None)

    def of(self, array: Any) -> Any:
        _, key, axes, lengths = self
        array = array if key is None else array[key]
        array = array if axes is None else array.transpose(axes)
        return array if lengths is None else array.reshape(lengths)


@lru_cache(maxsize=512)
def passage(geometry: Geometry, nest: Nest) -> Passage:
    shape, rank = geometry[0], len(nest.shape)
    moves, shift = steps(geometry, rank), rank - len(shape)
    used = tuple(k for k, loop in enumerate(nest.loops) if all(moves[axis] for axis in loop))
    repeats = any(n > 1 and not step for n, step in zip(shape, moves[shift:], strict=True))
    axes = [axis - shift for k in used for axis in nest.loops[k]]
    lengths, in_order = tuple(nest.lengths[k] for k in used), axes == sorted(axes)
    return Passage(
        used,
        tuple(slice(None if step else 1) for step in moves[shift:]) if repeats else None,
        None if in_order else (*axes, *(k for k in range(len(shape)) if k not in axes)),
        None if in_order and lengths == shape else lengths,
    )


def _slowest_first(axes: list[int], strides: Sequence[Shape]) -> list[int]:
    """NumPy's order "K": that of the strides where the arrays agree on it, and else C's."""
    order: list[int] = []
    for axis in reversed(axes):
        place = 0
        for position, other in enumerate(order):
            votes = [abs(s[axis]) < abs(s[other]) for s in strides if s[axis] and s[other]]
            if not all(votes):
                break
            place = position + 1 if votes else place
        order.insert(place, axis)
    return order
