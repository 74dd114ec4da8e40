"""Raising an exception at each point of a call where a signal handler could."""

import ctypes
import gc
import itertools
import sys
from contextlib import contextmanager


class Interrupt(RuntimeError, TypeError, ValueError):
    """It is of the types that plugins catch, as what a user's handler raises may be."""


def noticed(function):
    """A foreign function whose return the sweep sees. Python reports only that of a built-in."""

    def _call(*arguments, **keywords):
        result = function(*arguments, **keywords)
        abs(0)
        return result

    return _call


def as_if_compiled(function):
    """A model of a C function, inside which the sweep raises nothing."""
    _MODELS.add(function.__code__)
    return function


_MODELS = set()
_FOREIGN = ctypes.CFUNCTYPE(None).__base__
_WRAPPER = noticed(None).__code__


def notice_ctypes(monkeypatch, holder):
    for name, value in vars(holder).items():
        if isinstance(value, _FOREIGN):
            monkeypatch.setattr(holder, name, noticed(value))


@contextmanager
def _no_collection():
    """A collection would run the finalisers of other tests' garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _interrupted(action, point):
    """Run `action`, interrupted at its nth point. False if it ended before that."""
    points, raised = itertools.count(), []

    def handler(frame, event, argument):
        # dpctl's Cython code reports its calls, but runs no signal handler.
        code = frame.f_code
        if code in _MODELS:
            return
        compiled = code.co_filename.endswith((".pyx", ".pxd", ".pxi", "stringsource>"))
        entry = event == "call" and code is not _WRAPPER and not compiled
        if (entry or event == "c_return") and next(points) == point:
            raised.append(f"{event} in {frame.f_code.co_qualname}, line {frame.f_lineno}")
            raise Interrupt

    with _no_collection():
        try:
            sys.setprofile(handler)
            action()
        except Interrupt:
            return True
        finally:
            sys.setprofile(None)
    assert not raised, f"the interrupt was swallowed: {raised[0]}"
    return False


def sweep(action, check, prepare=lambda: None):
    """Interrupt `action` at each point in turn, and `check` the state that each leaves."""
    for point in itertools.count():
        prepare()
        interrupted = _interrupted(action, point)
        check()
        if not interrupted:
            assert point > 1
            return
