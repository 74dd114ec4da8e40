"""Finds a function's source text, and makes sure that it is the text that Python compiled."""

from __future__ import annotations

import dis
import importlib.util
import inspect
import io
import linecache
import os
import stat
import sys
import textwrap
import tokenize
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType, FunctionType
from typing import Any

from hetmem._errors import KernelError
from hetmem._kernel.frontend.definitions import Definition
from hetmem._kernel.interrupts import raise_if_interrupt

NO_METHODS = (
    "A method cannot be a kernel or a helper. Define the kernel inside a method, where it can name "
    "self.rate, or make it a plain function and pass what it needs as arguments."
)
_MARK = "_hetmem_source"


class Stored:
    """A helper from a pickle. Its definition's positions refer to `siblings` and `arrays`."""

    def __init__(self, definition: Definition, siblings: Sequence[Stored], arrays: Any) -> None:
        self.definition, self.siblings, self.arrays = definition, siblings, arrays


class Wrapper:
    """An object that is a helper in a kernel, and something more outside one."""

    _helper: object
    """A marked function, or a `Stored` one."""


def unwrapped(value: object) -> object:
    return value._helper if isinstance(value, Wrapper) else value  # noqa: SLF001


def find(function: FunctionType) -> str:
    """The text from the function's first line, which may be a decorator, to its last."""
    code = function.__code__
    place = f'File "{code.co_filename}", line {code.co_firstlineno}'
    if code.co_name == "<lambda>":
        raise KernelError(f"a lambda cannot be a kernel or a helper. Use `def`.\n  {place}")
    for lines in _candidates(function):
        try:
            text = "".join(inspect.getblock(lines))
        except (SyntaxError, tokenize.TokenError) as error:
            raise_if_interrupt(error)
            continue
        if _compiles_to(text, code):
            return text
    if code.co_filename.startswith("<"):
        raise KernelError(
            f"Python did not keep the source of `{code.co_name}`, as when a script comes through a "
            'pipe. Run it from a file or a notebook, or as `python -c "$(cat)"`.' + f"\n  {place}"
        )
    raise KernelError(
        f"the source of `{code.co_name}` is missing, or has changed since Python read it. "
        f"Keep the .py file, and reload its module.\n  {place}"
    )


def mark(function: FunctionType) -> None:
    """Make a function a helper. The text goes with it, also through cloudpickle."""
    setattr(function, _MARK, (function.__code__.co_name, find(function)))


def marked(function: object) -> str | None:
    """A helper's text. None for anything else, such as a wrapper that copied the mark."""
    function = unwrapped(function)
    if isinstance(function, Stored):
        return function.definition.text
    if not isinstance(function, FunctionType):
        return None
    name, text = getattr(function, _MARK, (None, None))
    return text if name == function.__code__.co_name else None


def as_module(text: str) -> tuple[str, int]:
    """Text that parses though the function is indented, and the number of lines put before it."""
    return ("if 1:\n" + text, 1) if text[:1].isspace() else (text, 0)


def _candidates(function: FunctionType) -> Iterator[list[str]]:
    """Lines that may start with the function, likeliest first."""
    code = function.__code__
    first = code.co_firstlineno - 1
    # The file comes before `linecache`, which would swallow an interrupt that is an OSError.
    if not code.co_filename.startswith("<"):
        yield _or_nothing(lambda: _file_lines(code.co_filename))[first:]
    yield linecache.getlines(code.co_filename, function.__globals__)[first:]
    yield _or_nothing(lambda: inspect.findsource(function)[0])[first:]  # knows the newer REPLs
    for text in _scripts(code):
        if code.co_name in text:
            yield io.StringIO(text, newline=None).readlines()[first:]
    if (readline := sys.modules.get("readline")) is not None and code.co_filename == "<stdin>":
        lines: list[str] = []
        for back in range(readline.get_current_history_length(), 0, -1):
            lines.insert(0, f"{readline.get_history_item(back)}\n")
            if lines[0].lstrip().startswith(f"def {code.co_name}"):
                yield lines


def _file_lines(path: str) -> list[str]:
    with tokenize.open(path) as file:
        return [line if line.endswith("\n") else f"{line}\n" for line in file]


def _or_nothing(read: Callable[[], list[str]]) -> list[str]:
    try:
        return read()
    except (OSError, SyntaxError, ValueError) as error:
        raise_if_interrupt(error)
        return []


def _redirected_input() -> list[str]:
    """The text of the file that stdin is, if it is one. Python may not have read all of it yet."""
    if not stat.S_ISREG((status := os.fstat(0)).st_mode):
        return []
    position = os.lseek(0, 0, os.SEEK_CUR)
    try:
        os.lseek(0, 0, os.SEEK_SET)
        return [importlib.util.decode_source(os.read(0, status.st_size))]
    finally:
        os.lseek(0, position, os.SEEK_SET)


def _scripts(code: CodeType) -> Iterator[str]:
    """Where a script without a file may be: `python -c`, `python < file`, or a caller of `exec`."""
    yield from sys.orig_argv
    if code.co_filename == "<stdin>":
        yield from _or_nothing(_redirected_input)
    frame: FrameType | None = inspect.currentframe()
    while frame is not None:
        if "exec" in frame.f_code.co_names:
            seen = (*frame.f_code.co_consts, *frame.f_locals.values(), *frame.f_globals.values())
            for text in seen:
                if type(text) is str:
                    yield from (text, textwrap.dedent(text))
        frame = frame.f_back


def _compiles_to(text: str, code: CodeType) -> bool:
    try:
        module = compile(as_module(text)[0], "", "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise_if_interrupt(error)
        # Alone, `nonlocal` does not compile. The syntax check has the better message for it.
        return "nonlocal " in text and f"def {code.co_name}" in text
    return any(
        isinstance(found, CodeType)
        and found.co_name == code.co_name
        # pytest rewrites `assert`, so such code cannot be compared.
        and (_outline(found) == _outline(code) or "@pytest_ar" in code.co_names)
        for found in module.co_consts
    )


def _outline(code: CodeType) -> list[object]:
    """The names, numbers, operators and jumps: all that does not depend on the enclosing scope."""
    outline: list[object] = list(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    reached: dict[int, int] = {}
    jumps = []
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname, instruction.argval
        reached[instruction.offset] = len(outline)
        if instruction.opcode in dis.hasjrel:
            outline.append(name)
            jumps.append(value)
        elif name.startswith(("BINARY_", "UNARY_", "COMPARE_", "BUILD_", "RETURN_")):
            outline.append((name, instruction.argrepr))
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            outline.append(_spelling(value))
        elif name.startswith(("LOAD_", "STORE_")):
            outline.extend(value if isinstance(value, tuple) else [value])
    return [*outline, *(reached.get(target) for target in jumps)]


def _spelling(constant: object) -> object:
    """A constant in a form that compares: NaN to itself, and 1 not to 1.0."""
    if isinstance(constant, tuple):
        return tuple(map(_spelling, constant))
    if isinstance(constant, float | complex):
        return repr(constant)
    return (type(constant), constant) if isinstance(constant, int | str) else None
