"""The local names of one function call, and the variables that hold them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from hetmem._kernel import ir
from hetmem._kernel.frontend import promotion
from hetmem._kernel.frontend.builder import Builder
from hetmem._kernel.frontend.values import Number, Reference, Type, Value, describe

Key = tuple[object, ...]
"""Names a variable in every pass: the calls that lead to it, its name, and its place in a tuple."""
RESULT = "return"
"""The name, which no user can write, that holds what a helper returns."""


@dataclass
class Types:
    """What earlier passes learnt about the variables that are assigned more than once."""

    known: dict[Key, Type] = field(default_factory=dict)
    settled: bool = False
    """Whether the latest pass widened nothing, so that its IR is right."""


def held(builder: Builder, value: Value, label: str = "", copy: bool = True) -> Value:
    """The value with every number in it computed now. With `copy`, variables are copied too."""
    if isinstance(value, Number):
        return builder.hold(value, label) if copy else builder.share(value, label)
    if isinstance(value, tuple):
        builder.count()
        return tuple(held(builder, item, label, copy) for item in value)
    if isinstance(value, Reference):
        keep = builder.hold if copy else builder.share
        return replace(value, indices=tuple(map(keep, value.indices)))
    return value


class Scope:
    def __init__(self, builder: Builder, types: Types, path: Key) -> None:
        self._builder = builder
        self._types = types
        self.path = path
        self.values: dict[str, Value] = {}
        self._variables: dict[Key, ir.Variable] = {}
        self._assigned: dict[str, Value] = {}

    def assign(self, name: str, value: Value) -> None:
        """Give a name that is bound in several places its next value."""
        before = self._assigned.get(name)
        if before is not None and _form(before) != _form(value):
            what = "the result" if name == RESULT else f"`{name}`"
            raise self._builder.error(
                f"{what} was {describe(before)}, and cannot also be {describe(value)}. "
                "Only numbers can change: use another name, or put the choice around the use."
            )
        self.values[name] = self._assigned[name] = self._store((*self.path, name), name, value)

    def _store(self, key: Key, name: str, value: Value) -> Value:
        if isinstance(value, tuple):
            return tuple(self._store((*key, k), name, item) for k, item in enumerate(value))
        if isinstance(value, Reference):
            indices = (self._set((*key, k), name, item) for k, item in enumerate(value.indices))
            return replace(value, indices=tuple(indices))
        return self._set(key, name, value) if isinstance(value, Number) else value

    def _set(self, key: Key, name: str, value: Number) -> Number:
        builder, before = self._builder, self._types.known.get(key)
        if before is None:
            # A variable that starts as 0 is an int64. A result, like `0 if c else v`, is not.
            varies = value.is_python and (name != RESULT or value.constant is None)
            now = Type(value.dtype, "varying" if varies else value.strength)
            if value.is_python and isinstance(value.constant, int) and value.constant >= 2**63:
                now = Type(ir.UINT64, "strong")
        else:
            now = promotion.widen(builder, before, value)
            self._types.settled &= now == before
        self._types.known[key] = now
        variable = self._variables.get(key)
        if variable is None or variable.dtype != now.dtype:
            variable = self._variables[key] = builder.variable(now.dtype, name)
        builder.emit(ir.Assign(variable, builder.cast(value, now.dtype)))
        return Number(variable, "strong" if now.strength == "strong" else "varying")


def _form(value: Value) -> object:
    """What must stay the same among the values of one name."""
    if isinstance(value, tuple):
        return tuple(map(_form, value))
    if isinstance(value, Reference):
        return replace(value, indices=()), len(value.indices)
    return None if isinstance(value, Number) else repr(value)
