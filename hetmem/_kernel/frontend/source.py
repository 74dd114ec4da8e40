"""Finds a function's source text, and makes sure that it is the text that Python compiled."""

from __future__ import annotations

import dis
import inspect
import linecache
import sys
import tokenize
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType

from hetmem._errors import KernelError

_MARK = "_hetmem_source"


def find(function: FunctionType) -> str:
    """The text from the function's first line, which may be a decorator, to its last."""
    code = function.__code__
    place = f'File "{code.co_filename}", line {code.co_firstlineno}'
    if code.co_name == "<lambda>":
        raise KernelError(f"a lambda cannot be a kernel or a helper. Use `def`.\n  {place}")
    for lines in _candidates(function):
        try:
            text = "".join(inspect.getblock(lines[code.co_firstlineno - 1 :]))
        except (SyntaxError, tokenize.TokenError):
            continue
        if _compiles_to(text, code):
            return text
    raise KernelError(
        f"the source of `{code.co_name}` cannot be found, or has changed since Python read it. "
        f"Define it in a file or a notebook, or reload its module.\n  {place}"
    )


def mark(function: FunctionType) -> None:
    """Make a function a helper. The text goes with it, also through cloudpickle."""
    setattr(function, _MARK, (function.__code__.co_name, find(function)))


def marked(function: object) -> str | None:
    """A helper's text. None for anything else, such as a wrapper that copied the mark."""
    if not isinstance(function, FunctionType):
        return None
    name, text = getattr(function, _MARK, (None, None))
    return text if name == function.__code__.co_name else None


def as_module(text: str) -> tuple[str, int]:
    """Text that parses though the function is indented, and the number of lines put before it."""
    return ("if 1:\n" + text, 1) if text[:1].isspace() else (text, 0)


def _candidates(function: FunctionType) -> Iterator[list[str]]:
    file = function.__code__.co_filename
    yield linecache.getlines(file, function.__globals__)
    linecache.checkcache(file)
    yield linecache.getlines(file, function.__globals__)
    for argument in sys.orig_argv:  # python -c
        yield argument.splitlines(keepends=True)


def _compiles_to(text: str, code: CodeType) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            module = compile(as_module(text)[0], "", "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        # Alone, `nonlocal` does not compile. The syntax check has the better message for it.
        return "nonlocal " in text and f"def {code.co_name}" in text
    return any(
        isinstance(found, CodeType)
        and found.co_name == code.co_name
        # pytest rewrites `assert`, which the syntax check refuses in any case.
        and (_outline(found) == _outline(code) or "@pytest_ar" in code.co_names)
        for found in module.co_consts
    )


def _outline(code: CodeType) -> list[str]:
    """The names, numbers and operators, in order: what does not depend on the enclosing scope."""
    outline = list(code.co_varnames[: code.co_argcount])
    for instruction in dis.get_instructions(code):
        value = instruction.argval
        if instruction.opname in ("BINARY_OP", "COMPARE_OP"):
            outline.append(instruction.argrepr)
        elif not instruction.opname.startswith(("LOAD_", "STORE_")):
            continue
        elif "CONST" not in instruction.opname and isinstance(value, str | tuple):
            outline.extend([value] if isinstance(value, str) else map(str, value))
        elif isinstance(value, int | float | complex):
            outline.append(hex(value) if isinstance(value, int) else repr(value))
    return outline
