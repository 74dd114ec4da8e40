"""What a Python expression in a kernel can stand for, while it is being lowered."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from hetmem._kernel import ir

Strength = Literal["strong", "weak", "varying"]
"""`strong` is a NumPy scalar. The others are Python numbers: `weak` if made only of literals and
scalar arguments, else `varying`. Those two differ only for ints, where `varying` acts as int64."""

Key = tuple[object, ...]
"""Names something in every pass over a kernel: the calls that lead to it, and its place."""


class Type(NamedTuple):
    dtype: ir.DType
    strength: Strength


@dataclass(frozen=True)
class Number:
    """A scalar. Reach its IR through `Builder.cast`: a Python constant may not fit its dtype."""

    node: ir.Expression
    strength: Strength = "strong"
    cast: bool = field(default=False, compare=False)
    """Whether the user asked for its dtype, so that no variable may widen it."""

    @property
    def dtype(self) -> ir.DType:
        return self.node.dtype

    @property
    def type(self) -> Type:
        return Type(self.dtype, self.strength)

    @property
    def is_python(self) -> bool:
        return self.strength != "strong"

    @property
    def constant(self) -> bool | int | float | complex | None:
        return self.node.value if isinstance(self.node, ir.Constant) else None


@dataclass(frozen=True)
class Time:
    """A datetime64 or a timedelta64: an int64 count of the dtype's unit."""

    ticks: Number
    dtype: ir.DType


@dataclass(frozen=True)
class Span:
    """The positions that a slice takes from an axis. All are int64, and within the axis."""

    start: Number
    step: Number
    length: Number
    intended: int | None = None
    """The length that its bounds ask for, as in `x[k : k + 3]`. The array's end may cut it."""
    ends: tuple[int | None, ...] | None = None
    """The start, stop and step that take it from the whole axis, if they are constants."""


@dataclass(frozen=True)
class View:
    """An array, or a part of it: `m`, `m[i]`, `m[:, c]`, `z.real`, `p["x"]`, `p[i]["v"][k]`."""

    array: ir.Array
    dtype: ir.DType
    """Of the field reached so far, with no shape of its own."""
    places: tuple[Number | Span | None, ...]
    """For the array's axes, then for those of `inner`: a subscript, a slice, or None for all."""
    axes: tuple[int, ...]
    """Which of the places that have no subscript each of its own axes is."""
    offset: int = 0
    inner: tuple[tuple[int, int], ...] = ()
    """The length and stride of each axis that array-valued fields have added."""
    outside: bool = False
    """Whether the kernel names it from outside, and so may not write it."""

    @classmethod
    def of(cls, array: ir.Array, dtype: ir.DType) -> View:
        return cls(array, dtype, (None,) * array.ndim, tuple(range(array.ndim)))

    @property
    def ndim(self) -> int:
        return len(self.axes)


@dataclass(frozen=True)
class Vector:
    """A small array that the kernel has computed, held in variables. Its items have one dtype."""

    items: tuple[Number, ...]
    """In C order."""
    shape: tuple[int, ...]
    owners: frozenset[Key] = field(default=frozenset(), compare=False)
    """The names that it may have been read from."""

    @property
    def dtype(self) -> ir.DType:
        return self.items[0].dtype


@dataclass(frozen=True)
class Either:
    """One of several unlike values, such as two arrays, or a number and None."""

    selector: Number
    """An int64: the position of the option that it is."""
    options: tuple[Value, ...]


@dataclass(frozen=True)
class Static:
    """Something that exists only while compiling."""

    kind: Literal["text", "dtype", "builtin", "helper", "none", "ellipsis"]
    value: str | int | ir.DType | None = None


class Group(tuple["Value", ...]):
    """A tuple with more to it, such as a dataclass, an image, or the parts of an f-string."""

    kind: Literal[
        "named tuple", "dataclass", "slice", "string", "format", "image", "random generator"
    ]
    names: tuple[str, ...]

    @classmethod
    def of(cls, kind: Any, items: Iterable[Value], names: tuple[str, ...] = ()) -> Group:
        group = cls(items)
        group.kind, group.names = kind, names
        return group


Value = Number | Time | View | Vector | Either | Static | tuple["Value", ...]
NONE = Static("none")


def kind_of(items: tuple[Value, ...]) -> tuple[str, tuple[str, ...]]:
    return (items.kind, items.names) if isinstance(items, Group) else ("tuple", ())


def is_sequence(value: Value) -> bool:
    """Whether it is a tuple in Python's sense."""
    return isinstance(value, tuple) and kind_of(value)[0] in ("tuple", "named tuple")


def like(model: tuple[Value, ...], items: Iterable[Value]) -> tuple[Value, ...]:
    return Group.of(model.kind, items, model.names) if isinstance(model, Group) else tuple(items)


def rebuild(value: Value, change: Callable[[Number], Any]) -> Any:
    """The value with each number in it changed, but for a slice's constant step and length."""
    if isinstance(value, Number):
        return change(value)
    if isinstance(value, tuple):
        return like(value, (rebuild(item, change) for item in value))
    if isinstance(value, View):
        return replace(value, places=tuple(_rebuilt(place, change) for place in value.places))
    if isinstance(value, Vector):
        return replace(value, items=tuple(map(change, value.items)))
    if isinstance(value, Time):
        return Time(change(value.ticks), value.dtype)
    if isinstance(value, Either):
        return Either(change(value.selector), rebuild(value.options, change))
    return value


def _rebuilt(place: Number | Span | None, change: Callable[[Number], Any]) -> Any:
    if not isinstance(place, Span):
        return place and change(place)
    start = change(place.start)
    step, length = (n if n.constant is not None else change(n) for n in (place.step, place.length))
    return replace(place, start=start, step=step, length=length)


def numbers_in(value: Value) -> list[Number]:
    found: list[Number] = []
    rebuild(value, found.append)
    return found


def with_numbers(value: Value, numbers: Iterable[Number]) -> Any:
    """The value with other numbers, in the order of `numbers_in`."""
    rest = iter(numbers)
    return rebuild(value, lambda _: next(rest))


def form(value: Value) -> object:
    """All of a value but its numbers. Values of one form differ only at run time."""
    if isinstance(value, tuple):
        return kind_of(value), tuple(map(form, value))
    return repr(value) if isinstance(value, Static) else rebuild(value, lambda _: 0)


def describe(value: Value) -> str:
    """A value in words, for messages."""
    if isinstance(value, tuple):
        kind = kind_of(value)[0]
        if kind == "image":
            settings = ", ".join(str(item.value) for item in value if isinstance(item, Static))
            return f"an image ({settings})"
        return f"a {kind} of {len(value)}" if is_sequence(value) else f"a {kind}"
    if isinstance(value, Number):
        python = {"b": "bool", "i": "int", "f": "float", "c": "complex"}
        return f"a number ({python[value.dtype.kind] if value.is_python else value.dtype})"
    if isinstance(value, View):
        what = f"a {value.ndim}-d array" if value.ndim or not value.dtype.names else "a record"
        return f"{what} (`{value.array.label}`)"
    if isinstance(value, Vector):
        return f"an array of {' x '.join(map(str, value.shape or (1,)))} ({value.dtype})"
    if isinstance(value, Time):
        return f"a {value.dtype}"
    if isinstance(value, Either):
        return " or ".join(dict.fromkeys(map(describe, value.options)))
    words = {"text": "a string", "dtype": "a dtype", "none": "None", "ellipsis": "`...`"}
    return words.get(value.kind, "a function")
