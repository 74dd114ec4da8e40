"""Freezes a kernel, its helpers and the outside values that they name into plain data.

That data is all that the compiler reads, and is what a pickle holds.
"""

from __future__ import annotations

import ast
import builtins
import functools
import math
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from hetmem._errors import KernelError
from hetmem._kernel import intrinsics, ir
from hetmem._kernel.frontend import calls, limits, source, syntax
from hetmem._kernel.interrupts import raise_if_interrupt

Captured = tuple[str, Any]
"""A tag and its value: `number` and `text` (itself), `scalar` (a dtype's name and the number),
`dtype` (its name), `tuple` (more of these), `builtin` (a key of `calls.BUILTINS`), `helper` (the
position of its definition), or `unusable` (why, in words that follow the name)."""


class Definition(NamedTuple):
    """One function. The kernel's own comes first, then those of its helpers."""

    name: str
    parameters: tuple[str, ...]
    file: str
    line: int
    text: str
    names: tuple[tuple[str, Captured], ...]
    """Each dotted name from outside, and the default of each parameter that has one."""


def capture(function: FunctionType, text: str) -> tuple[Definition, ...]:
    """The definitions as they are now. What is wrong with them is reported when they compile."""
    found = [(function, text)]
    definitions = []
    for each, each_text in found:  # grows as helpers turn up
        code = each.__code__
        parameters = code.co_varnames[: code.co_argcount]
        values = dict(zip(parameters[::-1], (each.__defaults__ or ())[::-1], strict=False))
        names = {name: _freeze(value, found) for name, value in values.items()}
        for dotted in _outside_names(each, each_text):
            try:
                value = _look_up(each, dotted)
            except Exception as error:  # an attribute can run any code
                raise_if_interrupt(error)
                names[dotted] = ("unusable", f"is not defined ({error}). Check the spelling.")
            else:
                names[dotted] = _freeze(value, found)
        place = (code.co_filename, code.co_firstlineno)
        frozen = tuple(sorted(names.items()))
        definitions.append(Definition(code.co_name, parameters, *place, each_text, frozen))
    return tuple(definitions)


def _outside_names(function: FunctionType, text: str) -> list[str]:
    code = function.__code__
    try:
        parsed = syntax.parse(code.co_name, code.co_filename, code.co_firstlineno, text)
    except KernelError:
        return []
    names = set()
    pending: list[ast.AST] = list(parsed.body)
    while pending:
        node = pending.pop()
        if (dotted := parsed.outside_name(node)) is not None:
            names.add(dotted)
        elif isinstance(node, ast.AnnAssign):
            pending.extend(filter(None, (node.target, node.value)))
        else:
            pending.extend(ast.iter_child_nodes(node))
    return sorted(names)


def _look_up(function: FunctionType, dotted: str) -> object:
    first, *rest = dotted.split(".")
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if first in cells:
        value = cells[first].cell_contents
    elif first in function.__globals__:
        value = function.__globals__[first]
    elif hasattr(builtins, first):
        value = getattr(builtins, first)
    else:
        raise NameError(f"there is no `{first}`")
    return functools.reduce(getattr, rest, value)


@functools.cache
def _builtin_names() -> dict[int, str]:
    modules = {"": builtins, "math": math, "numpy": np, "hetmem": intrinsics}
    parts = {key: key.rpartition(".") for key in calls.BUILTINS}
    return {id(getattr(modules[module], name)): key for key, (module, _, name) in parts.items()}


def _freeze(value: object, found: list[tuple[FunctionType, str]], depth: int = 0) -> Captured:
    if (name := _builtin_names().get(id(value))) is not None:
        return "builtin", name
    if isinstance(value, np.generic) and value.dtype in ir.DTYPES:
        return "scalar", (value.dtype.name, value.item())
    if isinstance(value, int) and value.bit_length() > limits.INTEGER_BITS:
        return "unusable", f"has more than {limits.INTEGER_BITS} bits. Use a float."
    for kind in (bool, int, float, complex):
        if isinstance(value, kind):
            return "number", kind(value)  # type: ignore[arg-type]
    if isinstance(value, str):
        return "text", str.__str__(value)
    if isinstance(value, tuple) and len(value) <= limits.TUPLE_ITEMS and depth < 2:
        return "tuple", tuple(_freeze(item, found, depth + 1) for item in value)
    if isinstance(value, np.dtype) and value.newbyteorder("=") in ir.DTYPES:
        return "dtype", value.name
    if isinstance(value, type) and value in np.ScalarType and np.dtype(value) in ir.DTYPES:
        return "dtype", np.dtype(value).name
    if isinstance(value, FunctionType) and (text := source.marked(value)) is not None:
        if (value, text) not in found:
            found.append((value, text))
        return "helper", found.index((value, text))
    return "unusable", _why_not(value)


def _why_not(value: object) -> str:
    if isinstance(value, intrinsics.Launched):
        return "is a kernel, which cannot be called. Move the shared code to an @hm.function."
    if isinstance(value, ModuleType):
        return "is a module. Name one of its functions or numbers in full."
    if value is print:
        return "is not available in kernels. Store the value in an array, and print that."
    if isinstance(value, FunctionType) and not str(value.__module__).startswith("numpy"):
        return "is a plain function. Mark it with @hm.function."
    if callable(value):
        return (
            "is not available in kernels. They call the scalar functions of math and NumPy, and "
            "helpers marked @hm.function; write a loop over range() for the rest, and make an "
            "array with hm.private."
        )
    return (
        f"is a {type(value).__name__}, and a kernel takes only numbers, dtypes and small tuples "
        "from outside. Pass an array as an argument, perhaps as hm.Constant(array)."
    )
