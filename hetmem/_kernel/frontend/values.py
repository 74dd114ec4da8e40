"""What a Python expression in a kernel can stand for, while it is being lowered."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from hetmem._kernel import ir

Strength = Literal["strong", "weak", "varying"]
"""`strong` is a NumPy scalar. The others are Python numbers: `weak` if made only of literals and
scalar arguments, else `varying`. Those two differ only for ints, where `varying` acts as int64."""


class Type(NamedTuple):
    dtype: ir.DType
    strength: Strength


@dataclass(frozen=True)
class Number:
    """A scalar. Reach its IR through `Builder.cast`: a Python constant may not fit its dtype."""

    node: ir.Expression
    strength: Strength = "strong"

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
class Reference:
    """An array, or a part of it on the way to one number: `p`, `p[i]`, `p["x"]`, `p[i]["v"]`."""

    array: ir.Array
    dtype: ir.DType
    """Of the field reached so far, with no shape of its own."""
    offset: int = 0
    inner: tuple[tuple[int, int], ...] = ()
    """The length and stride of each axis that array-valued fields have added."""
    indices: tuple[Number, ...] = ()
    """The subscripts given so far: the array's own, then those of `inner`."""

    @property
    def ndim(self) -> int:
        """How many subscripts are still to come."""
        return self.array.ndim + len(self.inner) - len(self.indices)


@dataclass(frozen=True)
class Static:
    """Something that exists only while compiling."""

    kind: Literal["text", "dtype", "builtin", "helper", "none"]
    value: str | int | ir.DType | None = None


Value = Number | Reference | Static | tuple["Value", ...]
NONE = Static("none")


def describe(value: Value) -> str:
    """A value in words, for messages."""
    if isinstance(value, tuple):
        return f"a tuple of {len(value)}"
    if isinstance(value, Number):
        python = {"b": "bool", "i": "int", "f": "float", "c": "complex"}
        return f"a number ({python[value.dtype.kind] if value.is_python else value.dtype})"
    if isinstance(value, Reference):
        what = f"a {value.ndim}-d array" if value.ndim or not value.dtype.names else "a record"
        return f"{what} (`{value.array.label}`)"
    return {"text": "a string", "dtype": "a dtype", "none": "None"}.get(value.kind, "a function")
