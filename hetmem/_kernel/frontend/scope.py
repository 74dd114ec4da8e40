"""The local names of one function call, the variables that hold them, and their types.

The assignments to a name form *families*. A family has one set of variables, whose types are the
common types of its values. An assignment joins the family that the name is in, unless that would
change a value: then it starts its own. Where paths with different families meet, their values are
copied into a further one. A pass over the kernel learns all this, and the next pass relies on it.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar

from hetmem._errors import HetmemError
from hetmem._kernel import ir
from hetmem._kernel.frontend import choices, promotion, stores, times, vectors
from hetmem._kernel.frontend.builder import Builder, int64
from hetmem._kernel.frontend.values import (
    Either,
    Key,
    Number,
    Time,
    Type,
    Value,
    Vector,
    View,
    describe,
    form,
    like,
    numbers_in,
    rebuild,
    with_numbers,
)

Part = TypeVar("Part", Vector, View)

RESULT = "return"
"""The name, which no user can write, that holds what a helper returns."""


@dataclass
class Family:
    model: Value
    """A value of its form, whose numbers have its types."""
    meeting: ir.Line | None = None
    """Where its values meet, if they come from different paths."""


@dataclass
class Types:
    """What earlier passes learnt about the names that are assigned more than once."""

    mixes: Literal["kinds", "sizes", "nothing"] = "kinds"
    """What a family may mix: integers with floats, or only sizes of one kind, or no dtypes."""
    in_memory: set[Key] = field(default_factory=set)
    """The names whose computed arrays are put in private memory, so that they can be shared."""
    widens: bool = False
    """Whether some family does mix dtypes."""
    families: dict[Key, Family] = field(default_factory=dict)
    founders: set[Key] = field(default_factory=set)
    """The assignments, and the names at meetings of paths, that have a family of their own."""
    aliased: set[Key] = field(default_factory=set)
    """The names whose `Vector` has another name too."""
    lenders: defaultdict[Key, set[Key]] = field(default_factory=lambda: defaultdict(set))
    """For each name, the others whose `Vector` it has been given."""
    renewed: dict[ir.Array, tuple[Key, bool]] = field(default_factory=dict)
    """The arrays of `in_memory` that each turn of a loop overwrites. Each has its name, and
    whether that loop is in the name's own function."""
    settled: bool = False
    """Whether the latest pass learnt nothing, so that its IR is right."""
    described: dict[str, dict[str, None]] = field(default_factory=dict)
    """For each name, its types in the latest pass, in words."""


class Scope:
    def __init__(self, builder: Builder, types: Types, path: Key, prefix: str) -> None:
        self.builder = builder
        self.types = types
        self.path = path
        self.fixed: dict[str, Value] = {}
        """The names that are bound once, and need no variables of their own."""
        self.current: dict[str, Key] = {}
        """The family that each other name is in, on the path being lowered."""
        self._prefix = prefix
        self._outer_loops = builder.loops
        self._latest: dict[str, Key] = {}
        """The same in the order of the text, for a name that only another path has assigned."""
        self._variables: dict[Key, Value] = {}
        self._members: defaultdict[Key, list[Value]] = defaultdict(list)
        """The values that this pass has assigned to each family."""
        self._sources: defaultdict[Key, set[Key]] = defaultdict(set)
        """The families that are copied into each."""
        self._read: dict[Key, str] = {}
        self._products: dict[Key, bool] = {}
        self._used: set[Key] = set()
        """The families that were read for more than their own name's next value."""

    def root(self, name: str) -> Key:
        return (*self.path, name)

    def read(self, name: str) -> Value | None:
        if name in self.fixed:
            return self.fixed[name]
        key = self.current.get(name) or self._latest.get(name)
        if key is None:
            return None
        self._read[key] = name
        if name != self.builder.target:
            self._used.add(key)
        found = self._variables_of(key, name)
        if name == RESULT:  # it may be any of the arrays that were returned
            owners = frozenset(_owners_in(tuple(self._members[key])))
            return _with_vectors(found, lambda vector: replace(vector, owners=owners))
        return self._owned(found, name)

    def was_assigned(self, name: str) -> bool:
        return name in self._latest

    def fix(self, name: str, value: Value, copy: bool = True, parameter: bool = False) -> None:
        """Bind a name once. A parameter needs no copy: its caller's variables cannot change."""
        value = choices.held(self.builder, value, name, copy=copy and not parameter)
        if parameter:
            own = frozenset({self.root(name)})
            value = _with_vectors(value, lambda v: replace(v, owners=v.owners or own))
        else:
            self._note_alias(name, value, True)
            value = self._owned(value, name)
        self.fixed[name] = value
        self._describe(name, value)

    def assign(self, name: str, value: Value, place: Key, alone: bool = False) -> None:
        """Give a name that is bound in several places its next value."""
        types, place = self.types, (*self.path, *place, name)
        self._note_alias(name, value, place[len(self.path)] != "parameter")
        key = place if place in types.founders else self.current.get(name, self.root(name))
        if key != place and (alone or not self._admits(key, value)):
            types.founders.add(key := place)
        self._members[key].append(value)
        self._note_product(key, value)
        self._join(key, name, value)
        self.fixed.pop(name, None)
        self.current[name] = self._latest[name] = key
        self._describe(name, self._variables[key])

    def give_back(self, value: Value) -> None:
        """One of a helper's several results."""
        key = self._latest[RESULT] = self.root(RESULT)
        self._members[key].append(value)
        self._join(key, RESULT, value).meeting = self.builder.line

    def merge(self, source: Key, key: Key, name: str, line: ir.Line) -> None:
        """Copy one family into another, where paths meet."""
        self._sources[key].add(source)
        self._join(key, name, self._variables_of(source, name)).meeting = line

    def _join(self, key: Key, name: str, value: Value) -> Family:
        """Add a value to a family, and copy it into the family's variables."""
        family = self.types.families.get(key)
        if family is None:
            family = self.types.families[key] = Family(_model(value, name == RESULT))
        else:
            before, family.model = family.model, _united(self.builder, family.model, value)
            self.types.settled &= _signature(before) == _signature(family.model)
        _copy(self.builder, value, self._variables_of(key, name))
        return family

    def _variables_of(self, key: Key, name: str) -> Value:
        model, known = self.types.families[key].model, self._variables.get(key)
        if known is None or _signature(known, False) != _signature(model, False):
            known = rebuild(model, lambda n: Number(self.builder.variable(n.dtype, name)))
        pairs = zip(numbers_in(known), numbers_in(model), strict=True)
        made: Value = with_numbers(
            model,
            (Number(v.node, "varying" if n.is_python else "strong", n.cast) for v, n in pairs),
        )
        self._variables[key] = made
        return made

    def _admits(self, key: Key, value: Value) -> bool:
        """Whether every value of a family, and this one, would keep its meaning in it."""
        family = self.types.families.get(key)
        if family is None:
            return True
        if form(family.model) != form(value) or isinstance(value, Either):
            if family.meeting or self._members[key]:
                return False
            del self.types.families[key]  # an earlier pass knew less about this very value
            return True
        united = _united(self.builder, family.model, value)
        changed = _signature(united) != _signature(family.model)
        return all(
            self._keeps(key, target.dtype, number, member is not value)
            for member in [value, *(self._values_of(key) if changed else ())]
            for target, number in zip(numbers_in(united), numbers_in(member), strict=False)
        )

    def _values_of(self, key: Key) -> list[Value]:
        """All that this pass has assigned to a family, or to those that are copied into it."""
        keys = [key]
        for each in keys:
            keys += self._sources[each].difference(keys)
        return [value for each in keys for value in self._members[each]]

    def _keeps(self, key: Key, dtype: ir.DType, number: Number, earlier: bool) -> bool:
        """Whether a family's value means the same in a dtype."""
        if number.dtype == dtype:
            return True
        kinds = tuple(each.kind.replace("u", "i") for each in (number.dtype, dtype))
        mixes, python_int = self.types.mixes, number.is_python and kinds[0] == "i"
        if number.cast or (mixes != "kinds" and kinds[0] != kinds[1]):
            return False
        if mixes == "nothing" and not number.is_python:
            return False
        # A running product, such as a factorial, is nearer to Python's as a float than wrapped.
        if not (python_int and dtype == ir.FLOAT64 and self._products.get(key)):
            # As a number, `~flag` is no `not`. As a float, an int rounds an int64 that it meets.
            differs = kinds[0] == "b" or (kinds[0] != kinds[1] and (python_int or kinds[1] == "c"))
            if (differs and earlier and key in self._used) or not promotion.holds(dtype, number):
                return False
        self.types.widens = True
        return True

    def _note_product(self, key: Key, value: Value) -> None:
        """Whether a Python int is multiplied by something, and is never reduced again."""
        node = value.node if isinstance(value, Number) and value.is_python else None
        own = self._variables.get(key)
        if isinstance(node, ir.Operation) and isinstance(own, Number):
            if node.name == "multiply" and own.node in node.operands:
                self._products.setdefault(key, True)
            elif node.name not in ("add", "subtract", "multiply") and node.dtype.kind == "i":
                self._products[key] = False

    def warn_of_rounding(self) -> None:
        """Call at the end. Paths may well meet with unlike values, if nothing reads them."""
        for key, name in self._read.items():
            family = self.types.families[key]
            alike = (v for v in self._values_of(key) if form(v) == form(family.model))
            for value in alike if family.meeting else ():
                for target, number in zip(numbers_in(family.model), numbers_in(value), strict=True):
                    if (
                        words := promotion.rounding(self.builder, [number], target.dtype)
                    ) is not None:
                        what = "the result" if name == RESULT else f"`{name}`"
                        self.builder.warn(f"{what} {words}", family.meeting)

    def _describe(self, name: str, value: Value) -> None:
        words = describe(value)
        if isinstance(value, Number):
            words = words.removeprefix("a number (").removesuffix(")")
        self.types.described.setdefault(self._prefix + name, {})[words] = None

    # A `Vector` is copied where Python would share it, so one with two names must never change.
    # If one does, the next pass puts it in private memory, and its names are views of that.

    def placed(self, name: str, value: Value, only_place: bool) -> Value:
        """The value that an assignment gives a name. `only_place` if no other assigns the name."""
        builder, own = self.builder, self.root(name)
        for view in _parts_of(value, View):
            if view.array in self.types.renewed:
                # The loop's next turn would change it under a name that outlasts this turn.
                first, loops = self.types.renewed[view.array]
                if len(own) < len(first) or (loops and len(own) == len(first) and own != first):
                    raise self._cannot_change(view.array.label)
        loops = builder.loops > self._outer_loops
        can_move = own in self.types.in_memory and (only_place or not loops)
        if not (can_move and isinstance(value, Vector) and not value.owners):
            return value
        view = View.of(builder.declare("private", name, value.dtype, value.shape), value.dtype)
        if builder.loops:
            self.types.renewed[view.array] = own, loops
        stores.store(builder, view, value)
        return view

    def needs_memory(self, vector: Vector) -> None:
        """Call before refusing what an array in memory could do."""
        self.types.in_memory.update(self._sharers(vector))

    def _sharers(self, vector: Vector) -> list[Key]:
        """Its names, and all that they may have had it from."""
        names = list(vector.owners)
        for each in names:
            names += self.types.lenders[each].difference(names)
        return names

    def _cannot_change(self, name: str) -> HetmemError:
        return self.builder.error(
            f"`{name}` is a computed array that changes in place and has another name too. For "
            "that, it must be assigned to a plain name, outside any loop. Write "
            f"`{name} = {name} + ...`, or take a .copy() for the other name."
        )

    def _owned(self, value: Value, name: str) -> Value:
        own = frozenset({self.root(name)})
        return _with_vectors(value, lambda vector: replace(vector, owners=own))

    def _note_alias(self, name: str, value: Value, outlasts: bool) -> None:
        own, aliased = self.root(name), self.types.aliased
        if others := set(_owners_in(value)) - {own}:
            found = {own, *others} if outlasts else {own}
            self.types.settled &= found <= aliased and others <= self.types.lenders[own]
            aliased |= found
            self.types.lenders[own] |= others

    def check_sole_owner(self, name: str, vector: Vector) -> None:
        own = self.root(name)
        if vector.owners != {own} or own in self.types.aliased:
            self.needs_memory(vector)
            raise self._cannot_change(name)

    def disowned(self, value: Value) -> Value:
        """A helper's result, which the helper's own names no longer refer to."""
        if all(map(self._is_renewed, choices.alternatives(value))):
            return vectors.of(self.builder, value)
        counts = Counter(k for vector in _parts_of(value, Vector) for k in self._sharers(vector))

        def free(vector: Vector) -> Vector:
            kept = (k for k in self._sharers(vector) if len(k) <= len(self.path) or counts[k] > 1)
            return replace(vector, owners=frozenset(kept))

        return _with_vectors(value, free)

    def _is_renewed(self, value: Value) -> bool:
        """Whether it is an array of this call's own, which a later call overwrites."""
        found = isinstance(value, View) and value.ndim and self.types.renewed.get(value.array)
        return isinstance(found, tuple) and found[0][:-1] == self.path


class Meeting:
    """A point that several paths lead to, on which some names may have been assigned."""

    def __init__(self, scope: Scope, place: Key, names: Iterable[str]) -> None:
        self._scope = scope
        self._line = scope.builder.line
        self._keys = {name: (*scope.path, *place, name) for name in names}
        self._first: dict[str, Key] = {}

    @property
    def copies(self) -> bool:
        """Whether arriving takes statements."""
        return not self._scope.types.founders.isdisjoint(self._keys.values())

    def arrive(self, entering_loop: bool = False) -> None:
        """Call at the end of each path, before any jump."""
        scope, types = self._scope, self._scope.types
        for name, own in self._keys.items():
            key = scope.current.get(name)
            if key is None:
                if entering_loop:  # a later iteration may read what an earlier one assigned
                    self._first[name] = scope.root(name)
                continue
            first = self._first.setdefault(name, key)
            if own not in types.founders and first != key:
                types.founders.add(own)
                types.settled = False
                if first in types.families and scope.was_assigned(name):
                    scope.merge(first, own, name, self._line)
            if own in types.founders and key != own:
                scope.merge(key, own, name, self._line)

    def depart(self) -> None:
        """Go on from this point."""
        scope, families = self._scope, self._scope.types.families
        for name, own in self._keys.items():
            first = self._first.get(name)
            if own in families:
                scope.current[name] = own
            elif first is not None and first in families and scope.was_assigned(name):
                scope.current[name] = first
            else:
                scope.current.pop(name, None)


def _with_vectors(value: Value, change: Callable[[Vector], Vector]) -> Value:
    if isinstance(value, Either):
        return Either(value.selector, tuple(_with_vectors(o, change) for o in value.options))
    if isinstance(value, tuple):
        return like(value, (_with_vectors(item, change) for item in value))
    return change(value) if isinstance(value, Vector) else value


def _parts_of(value: Value, kind: type[Part]) -> list[Part]:
    parts = value.options if isinstance(value, Either) else value
    if isinstance(parts, tuple):
        return [found for part in parts for found in _parts_of(part, kind)]
    return [value] if isinstance(value, kind) else []


def _owners_in(value: Value) -> list[Key]:
    return [owner for vector in _parts_of(value, Vector) for owner in vector.owners]


def _signature(value: Value, strengths: bool = True) -> object:
    return form(value), [n.type if strengths else n.dtype for n in numbers_in(value)]


def _typed(kind: Type, cast: bool = False) -> Number:
    return Number(ir.Variable("", kind.dtype), kind.strength, cast)


def _model(value: Value, result: bool = False) -> Value:
    """The types of a family's first value."""

    def start(number: Number) -> Number:
        # A variable that starts as 0 is an int64. A result, like `0 if c else v`, is not.
        if number.is_python and isinstance(number.constant, int) and number.constant >= 2**63:
            return _typed(Type(ir.UINT64, "strong"))
        varies = number.is_python and (not result or number.constant is None)
        return _typed(Type(number.dtype, "varying" if varies else number.strength), number.cast)

    if isinstance(value, tuple):
        return like(value, (_model(item, result) for item in value))
    if isinstance(value, Either):
        return Either(
            start(int64(0)), tuple(_model(o, result) for o in choices.alternatives(value))
        )
    model: Value = rebuild(value, start)
    return model


def _united(builder: Builder, model: Value, value: Value) -> Value:
    """A model that takes the old one's values, and this one."""
    if not choices.are_alike(model, value):
        options = choices.alternatives(model)
        for new in choices.alternatives(value):
            at = next((k for k, old in enumerate(options) if choices.are_alike(old, new)), None)
            if at is None:
                options.append(_model(new))
            else:
                options[at] = _united(builder, options[at], new)
        return Either(_typed(int64(0).type), tuple(options))
    if isinstance(model, tuple) and isinstance(value, tuple):
        return like(model, (_united(builder, a, b) for a, b in zip(model, value, strict=True)))
    if isinstance(model, Time) and isinstance(value, Time):
        return Time(model.ticks, choices.common_unit(model, value) or model.dtype)

    def widened(old: Number, new: Number) -> Number:
        return promotion.keeping_casts(_typed(promotion.widen(builder, old.type, new)), (old, new))

    united: Value = with_numbers(model, map(widened, numbers_in(model), numbers_in(value)))
    return united


def _copy(builder: Builder, value: Value, target: Value) -> None:
    """Assign a value to the variables of a family that takes it."""
    if isinstance(value, Either):
        for position, option in enumerate(value.options):
            with builder.collect() as statements:
                _copy(builder, option, target)
            builder.emit(ir.If(choices.is_option(builder, value, position), tuple(statements), ()))
    elif isinstance(target, Either):
        at = next(k for k, old in enumerate(target.options) if choices.are_alike(old, value))
        _copy(builder, (int64(at), value), (target.selector, target.options[at]))
    elif isinstance(value, tuple) and isinstance(target, tuple):
        for item, part in zip(value, target, strict=True):
            _copy(builder, item, part)
    else:
        if isinstance(value, Time) and isinstance(target, Time):
            value = times.convert(builder, value, target.dtype)
        for number, variable in zip(numbers_in(value), numbers_in(target), strict=True):
            assert isinstance(variable.node, ir.Variable)
            builder.emit(ir.Assign(variable.node, builder.cast(number, variable.dtype)))
