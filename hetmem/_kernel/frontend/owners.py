"""Lets a kernel that names `self.rate` do without keeping `self` alive."""

from __future__ import annotations

import dis
import inspect
import weakref
from collections.abc import Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType, ModuleType

from hetmem._kernel.frontend.capture import Function


def never_rebound(function: FunctionType) -> set[str]:
    """The variables of its closure that will keep their objects. Call it as it is defined."""
    code, frame = function.__code__, inspect.currentframe()
    while code.co_freevars and frame is not None:
        if any(constant is code for constant in frame.f_code.co_consts):
            outer = frame.f_code
            return set(code.co_freevars) & set(outer.co_cellvars) - set(
                _to_come(outer, frame.f_lasti)
            )
        frame = frame.f_back
    return set()


def _to_come(code: CodeType, reached: int) -> Iterator[str]:
    """The cell variables that code may yet assign, once it has reached an offset."""
    instructions = list(dis.get_instructions(code))
    for each in reversed(instructions):
        if "JUMP_BACKWARD" in each.opname and each.offset >= reached:
            reached = min(reached, each.argval)
    for each in instructions:
        if each.opname in ("STORE_DEREF", "DELETE_DEREF") and each.offset >= reached:
            yield each.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _to_come(constant, 0)


def settle(function: Function, variables: set[str]) -> None:
    """Let each launch see at a glance that these variables have kept their objects."""
    for name in function.names.values():
        if name.label in variables and name.cell is not None:
            with suppress(ValueError):  # it has been deleted
                name.shortcut = {name.label: name.cell.cell_contents}


def release(function: Function, variables: set[str]) -> None:
    """Hold weakly the objects of which a function names only attributes."""
    named = {name.label for name in function.names.values() if name.is_array or name.fixed}
    for variable in variables - named - set(function.outside_names()):
        with suppress(TypeError, ValueError):  # not every object can be held weakly
            owner = function.cells[variable].cell_contents
            if not isinstance(owner, ModuleType):
                function.cells[variable] = CellType(weakref.proxy(owner))
