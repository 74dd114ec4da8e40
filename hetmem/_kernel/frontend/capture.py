"""Looks up the names that a kernel and its helpers take from outside, and freezes their values.

A number is fixed once the kernel has compiled. A helper or an array is looked up at each launch.
"""

from __future__ import annotations

import builtins
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from types import CellType, FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from hetmem._errors import KernelError
from hetmem._kernel import intrinsics, ir
from hetmem._kernel.frontend import calls, library, limits, source, syntax
from hetmem._kernel.frontend.definitions import Captured, Definition
from hetmem._kernel.interrupts import raise_if_interrupt

_MODULES = {"builtins": builtins, "math": math, "numpy": np, "hetmem": intrinsics}
_INTERFACES = ("__array__", "__array_interface__", "__dlpack__", "__cuda_array_interface__")
_OF_ARRAYS = ("shape", "size", "ndim", "dtype")
_PARTS_OF_ARRAYS = ("T", "real", "imag", *library.METHODS)
_MISSING = object()


def is_array(value: object) -> bool:
    if isinstance(value, type | np.generic | ModuleType):
        return False
    ours = hasattr(getattr(value, "__hetmem__", None), "dtype")
    return ours or any(hasattr(type(value), interface) for interface in _INTERFACES)


def is_compiled_in(value: object) -> bool:
    """Whether it is a helper, a scalar type, or a function that kernels know."""
    return source.marked(value) is not None or _freeze(value, "", 2, _freeze)[0] != "unusable"  # type: ignore[arg-type]


def fields_of(value: Any) -> tuple[str, tuple[str, ...]] | None:
    """The kind and the fields of a named tuple, a dataclass or an image."""
    if isinstance(value, intrinsics.Sampled):
        return "image", ("_data", "_filter", "_address", "_precision")
    if isinstance(value, tuple):
        return ("named tuple", tuple(value._fields)) if hasattr(value, "_fields") else None
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return "dataclass", tuple(field.name for field in dataclasses.fields(value))
    return None


class Held:
    """An outside array, as it was last seen."""

    def __init__(self, label: str, seen: object) -> None:
        self.label, self.seen = label, seen


class Name(Held):
    """One dotted name, as one function sees it. `cells` are those of the function's closure."""

    def __init__(self, dotted: str, scope: dict[str, Any], cells: dict[str, CellType]) -> None:
        super().__init__(dotted, _MISSING)
        self._first, _, rest = dotted.partition(".")
        self._rest = operator.attrgetter(rest) if rest else None
        self._scope, self._cells = scope, cells
        self.shortcut = {} if rest or dotted in cells else scope
        """Its globals, if it is simply one of them."""
        self.cell = cells.get(dotted)
        """Its cell, if it is simply a variable of the closure."""
        self.fixed: Captured | None = None
        self.is_array = False

    def root(self) -> object:
        first = self._first
        if first in self._cells:
            return self._cells[first].cell_contents
        if first in self._scope:
            return self._scope[first]
        if hasattr(builtins, first):
            return getattr(builtins, first)
        raise NameError(f"there is no `{first}`")

    def look_up(self) -> object:
        return self.root() if self._rest is None else self._rest(self.root())

    def now(self) -> object:
        """Its value; or the last one, if the name or its owner is gone."""
        try:
            return self.look_up() if self.cell is None else self.cell.cell_contents
        except Exception as error:  # an attribute can run any code
            raise_if_interrupt(error)
            return self.seen

    def takes(self, value: Any) -> bool:
        """Take up another object, if what was compiled for the old one holds for it."""
        if self.is_array and (value is self.seen or is_array(value)):
            self.seen = value
            return True
        return self.fixed is not None and repr(_freeze_constant(value)) == repr(self.fixed)

    def is_a_librarys(self) -> bool:
        """Whether it is Python's own, or reached through a module that hetmem knows."""
        first, cells = self._first, self._cells
        if first not in cells and first not in self._scope:
            return True
        root = self._scope[first] if first not in cells else None
        return isinstance(root, ModuleType) and root.__name__.partition(".")[0] in _MODULES


@dataclasses.dataclass
class Function:
    """What is kept of a Python function. That is not the function, which holds its closure."""

    code: Any
    text: str
    scope: dict[str, Any]
    cells: dict[str, CellType]
    defaults: dict[str, object]
    names: dict[str, Name] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, function: FunctionType, text: str) -> Function:
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        last = code.co_varnames[: code.co_argcount][::-1]
        defaults = dict(zip(last, (function.__defaults__ or ())[::-1], strict=False))
        return cls(
            code, text, function.__globals__, cells, defaults | (function.__kwdefaults__ or {})
        )

    @property
    def parameters(self) -> tuple[str, ...]:
        return tuple(self.code.co_varnames[: self.code.co_argcount + self.code.co_kwonlyargcount])

    def rebuilt(self) -> FunctionType:
        code, count = self.code, self.code.co_argcount
        given = [
            (k < count, name) for k, name in enumerate(self.parameters) if name in self.defaults
        ]
        defaults = tuple(self.defaults[name] for positional, name in given if positional)
        function = FunctionType(code, self.scope, None, defaults or None, (*self.cells.values(),))
        function.__kwdefaults__ = {k: self.defaults[k] for positional, k in given if not positional}
        return function

    def name(self, dotted: str) -> Name:
        return self.names.get(dotted) or self.names.setdefault(
            dotted, Name(dotted, self.scope, self.cells)
        )

    def outside_names(self) -> Sequence[str]:
        code = self.code
        try:
            parsed = syntax.parse(code.co_name, code.co_filename, code.co_firstlineno, self.text)
        except KernelError:
            return []
        return parsed.outside_names


class Capture:
    """A kernel's outside values as they are now. What is wrong is reported when they compile.

    `helpers` has what earlier captures learnt of each helper. `start` is the kernel's own
    function, or all the definitions of one that was unpickled, with its arrays.
    """

    def __init__(
        self,
        start: Function | tuple[Sequence[Definition], Sequence[Held]],
        helpers: WeakKeyDictionary[FunctionType, Function],
    ) -> None:
        self._helpers = helpers
        self._definitions: list[Definition] = []
        self.arrays: list[Held] = []
        if not isinstance(start, Function):
            self._definitions, self.arrays = list(start[0]), list(start[1])
        self._skipped = len(self._definitions)
        self._functions: list[Function | source.Stored] = []
        self._functions += [start] if isinstance(start, Function) else []
        self.constants: list[tuple[Name, Captured]] = []
        """What a successful compilation is to fix."""
        self.followed: list[tuple[Name, object]] = []
        """The names whose next value counts, each with the present one."""
        self.changed: list[tuple[Name, Definition]] = []
        """The fixed names that have another value now."""

    def definitions(self) -> tuple[Definition, ...]:
        while (done := len(self._definitions) - self._skipped) < len(self._functions):
            self._define(self._functions[done])  # which may find more helpers
        return tuple(self._definitions)

    def _define(self, function: Function | source.Stored) -> None:
        if isinstance(function, source.Stored):
            stored = function.definition
            moved = tuple((key, self._moved(function, value)) for key, value in stored.names)
            self._definitions.append(stored._replace(names=moved))
            return
        code, changed = function.code, []
        names = {key: self.freeze(value, key) for key, value in function.defaults.items()}
        written = function.outside_names()
        for dotted in dict.fromkeys(_up_to_an_array(function, each, written) for each in written):
            name = function.name(dotted)
            names[dotted], differs = self._value_of(name)
            changed += [name] * differs
        place = code.co_filename, code.co_firstlineno
        frozen = tuple(sorted(names.items()))
        own = Definition(code.co_name, function.parameters, *place, function.text, frozen)
        self._definitions.append(own)
        self.changed += [(name, own) for name in changed]

    def _moved(self, helper: source.Stored, captured: Captured) -> Captured:
        """A value that was pickled with a helper, with this capture's positions in it."""
        tag, content = captured
        if tag == "tuple":
            return tag, tuple(self._moved(helper, item) for item in content)
        if tag == "group":
            return tag, (*content[:2], tuple(self._moved(helper, item) for item in content[2]))
        if tag == "array":
            return self._array(helper.arrays[content])
        return self._helper(helper.siblings[content]) if tag == "helper" else captured

    def _helper(self, function: Function | source.Stored) -> Captured:
        if not any(function is known for known in self._functions):
            self._functions.append(function)
        position = next(k for k, known in enumerate(self._functions) if known is function)
        return "helper", self._skipped + position

    def _value_of(self, name: Name) -> tuple[Captured, bool]:
        """The value to compile, and whether the name has since been given another."""
        try:
            value = name.look_up()
        except Exception as error:  # an attribute can run any code
            raise_if_interrupt(error)
            if (value := name.seen) is _MISSING:
                advice = "Check the spelling."
                if "barrier" in name.label or "sync" in name.label:
                    advice = f"There is hm.barrier(). {calls.ONLY_IN_A_GROUP}"
                return ("unusable", f"is not defined ({error}). {advice}"), False
        if _is_function(name.seen) and not callable(value):
            self.followed.append((name, value))  # the name was reused for something else
            return self.freeze(name.seen, name.label), False
        if name.fixed is not None:
            self.constants.append((name, name.fixed))
            differs = repr(_freeze_constant(value)) != repr(name.fixed)
            name.seen = name.seen if differs else value
            return name.fixed, differs
        name.is_array = is_array(value)
        captured = self._array(name) if name.is_array else self.freeze(value, name.label)
        if captured[0] != "unusable":
            name.seen = value
            if _freeze_constant(value) is not None and not _is_function(value):
                self.constants.append((name, captured))
            elif not name.is_a_librarys():
                self.followed.append((name, _MISSING if name.is_array else _token(value)))
        return captured, False

    def _array(self, held: Held) -> Captured:
        self.arrays.append(held)
        return "array", len(self.arrays) - 1

    def freeze(self, value: object, label: str, depth: int = 0) -> Captured:
        value = source.unwrapped(value)
        if isinstance(value, source.Stored):
            return self._helper(value)
        if isinstance(value, FunctionType) and (text := source.marked(value)) is not None:
            function = self._helpers.get(value)
            if function is None or function.code is not value.__code__:
                function = self._helpers[value] = Function.of(value, text)
            return self._helper(function)
        if is_array(value):
            return self._array(Held(label, value))
        return _freeze(value, label, depth, self.freeze)

    def watched(self) -> list[tuple[Name, object]]:
        """The constants that the user may give another value, each with the present one."""
        return [(name, _token(name.seen)) for name, _ in self.constants if not name.is_a_librarys()]


def _is_function(value: object) -> bool:
    return source.marked(value) is not None or id(value) in _builtin_names()


def _token(value: object) -> object:
    """What a name must still be, to have not changed. A dataclass may change in place."""
    frozen = isinstance(value, tuple | intrinsics.Sampled)
    return value if frozen or fields_of(value) is None else _MISSING


def _up_to_an_array(function: Function, dotted: str, written: Sequence[str]) -> str:
    """`table` for `table.T`, and for `table.shape` if the kernel reads the table too."""
    parts = dotted.split(".")
    read = {
        *written,
        *(n.rpartition(".")[0] for n in written if n.rpartition(".")[2] in _PARTS_OF_ARRAYS),
    }
    for count, attribute in enumerate(parts[1:], 1):
        prefix = ".".join(parts[:count])
        sampled = f"{prefix}.sample" in written
        if sampled and isinstance(function.name(prefix).now(), intrinsics.Sampled):
            return prefix
        if attribute in _PARTS_OF_ARRAYS or (attribute in _OF_ARRAYS and prefix in read):
            value = function.name(prefix).now()
            if is_array(value) or (isinstance(value, np.generic) and attribute in library.METHODS):
                return prefix
    return dotted


@functools.cache
def _builtin_names() -> dict[int, str]:
    parts = {key: key.split(".") if "." in key else ["builtins", key] for key in library.FUNCTIONS}
    return {
        id(functools.reduce(getattr, rest, _MODULES[module])): key
        for key, (module, *rest) in parts.items()
    }


def _freeze_constant(value: object) -> Captured | None:
    """None if there is an array or a helper in it."""
    followed = []

    def freeze(item: object, label: str, depth: int) -> Captured:
        if source.marked(item) is not None or is_array(item):
            followed.append(item)
            return "none", None
        return _freeze(item, label, depth, freeze)

    captured = freeze(value, "", 0)
    return None if followed else captured


def _freeze(
    value: object, label: str, depth: int, freeze: Callable[[object, str, int], Captured]
) -> Captured:
    """Anything but an array or a helper. `freeze` is for its items."""
    if (name := _builtin_names().get(id(value))) is not None:
        return "builtin", name
    if isinstance(value, np.datetime64 | np.timedelta64):
        return "time", (value.dtype.name, int(value.view(np.int64)))
    if isinstance(value, np.generic) and value.dtype in ir.DTYPES:
        return "scalar", (value.dtype.name, value.item())
    if isinstance(value, int) and value.bit_length() > limits.INTEGER_BITS:
        return "unusable", f"has more than {limits.INTEGER_BITS} bits. Use a float."
    for kind in (bool, int, float, complex):
        if isinstance(value, kind):
            return "number", kind(value)  # type: ignore[arg-type]
    if isinstance(value, str):
        return "text", str.__str__(value)
    if value is None:
        return "none", None
    if (group := fields_of(value)) is not None and depth < 2:
        items = (freeze(getattr(value, k, None), f"{label}.{k}", depth + 1) for k in group[1])
        return "group", (*group, tuple(items))
    if isinstance(value, tuple) and len(value) <= limits.TUPLE_ITEMS and depth < 2:
        return "tuple", tuple(freeze(v, f"{label}[{k}]", depth + 1) for k, v in enumerate(value))
    if isinstance(value, np.dtype) and (value.newbyteorder("=") in ir.DTYPES or value.kind in "mM"):
        return "dtype", value.name
    if isinstance(value, type) and value in np.ScalarType and np.dtype(value) in ir.DTYPES:
        return "dtype", np.dtype(value).name
    return "unusable", _why_not(value)


def _why_not(value: object) -> str:
    if isinstance(value, intrinsics.Launched):
        return "is a kernel, which cannot be called. Move the shared code to an @hm.function."
    if isinstance(value, ModuleType):
        return "is a module. Name one of its functions or numbers in full."
    if isinstance(value, FunctionType) and not str(value.__module__).startswith("numpy"):
        return "is a plain function. Mark it with @hm.function."
    if callable(value):
        return (
            "is not available in kernels. They call the functions of math and NumPy that the "
            "manual lists, and helpers marked @hm.function; write a loop for the rest, and make "
            "an array with hm.private."
        )
    advice = "Name its attributes one by one, or pass an array."
    if isinstance(value, list | tuple | range):
        advice = "Make it an array with np.array()."
    elif isinstance(value, dict):
        advice = "Look the values up outside the kernel, and give each a name."
    return (
        f"is a {type(value).__name__}, and a kernel takes only numbers, arrays, dtypes and small "
        f"tuples from outside. {advice}"
    )
