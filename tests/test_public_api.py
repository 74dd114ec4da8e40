"""The public surface is frozen: public_api.txt lists it, and only ever gains lines.

To add what is new, run `python -m tests.test_public_api`.
"""

import argparse
import dataclasses
import importlib
import importlib.util
import inspect
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hetmem as hm
from hetmem import _cli
from hetmem._bench.comparison import Comparison
from hetmem._execute import tracing
from hetmem.bench import suite

LISTING = Path(__file__).with_name("public_api.txt")
HAS_DASK = bool(importlib.util.find_spec("distributed"))
MODULES = ["hetmem", "hetmem.backend", "hetmem.bench", "hetmem.ops", "hetmem.testing"] + [
    "hetmem.dask"
] * HAS_DASK
PROTOCOLS = {"__array__", "__await__", "__enter__", "__getitem__", "__len__", "__setitem__"}
# Users get these from hetmem, and never make them.
HANDED_OUT = {hm.Accelerator, hm.Accessor, hm.Allocation, hm.Event}


def parameters(name, function):
    """A line for each, so that a new optional one adds a line and changes none."""
    found = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    required = [p.name for p in found if p.default is p.empty and "VAR" not in p.kind.name]
    yield f"{name}({', '.join(required)})"
    for position, p in enumerate(found):
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        where = "keyword" if p.kind >= p.KEYWORD_ONLY else f"argument {position}"
        default = getattr(p.default, "__name__", None) or repr(p.default)
        yield f"{name} {where}: {stars}{p.name}" + f" = {default}" * (p.default is not p.empty)


def members(name, kind):
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    names = {field.name for field in fields} | set(getattr(kind, "_fields", ()))
    for base in kind.__mro__:
        if base.__module__.startswith("hetmem"):
            names |= {*vars(base), *inspect.get_annotations(base)}
    for member in names:
        if not member.startswith("_") or member in PROTOCOLS:
            value = getattr(kind, member, None)
            if inspect.isfunction(value) and member not in {field.name for field in fields}:
                yield from parameters(f"{name}.{member}", value)
            else:
                yield f"{name}.{member}"
            if isinstance(value, property) and value.fset:
                yield f"{name}.{member} can be set"
    if inspect.isabstract(kind):
        yield f"{name} requires {', '.join(sorted(kind.__abstractmethods__))}"


def describe(name, value):
    yield name
    if inspect.isfunction(value):
        yield from parameters(name, value)
    elif inspect.isclass(value) and issubclass(value, Exception):
        yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-3])
    elif inspect.isclass(value):
        yield from members(name, value)
        if value not in HANDED_OUT and not inspect.isabstract(value):
            yield from parameters(name, value)


def commands():
    subparsers = argparse.ArgumentParser().add_subparsers()
    for command in _cli._COMMANDS:
        importlib.import_module(f"hetmem._cli.{command}").add_parser(subparsers)
    for command, parser in subparsers.choices.items():
        yield f"$ hetmem {command}"
        for action in parser._actions:
            if not isinstance(action, argparse._HelpAction):
                for flag in action.option_strings or [action.dest.upper()]:
                    yield f"$ hetmem {command} {flag}"
                    yield from (f"$ hetmem {command} {flag} {c}" for c in action.choices or ())


def surface():
    lines = set(commands())
    for name in MODULES:
        module = importlib.import_module(name)
        for member in module.__all__:
            lines.update(describe(f"{name}.{member}", getattr(module, member)))
    lines.update(members("hetmem.bench.compare()", Comparison))
    lines.update(f"hetmem.bench.suite.{name}" for name in suite.__all__)
    lines.update(members("hetmem.trace()", tracing.Trace))
    lines.update(f"hetmem.trace().{name}" for name in vars(hm.trace()) if name[0] != "_")
    lines.update(members("hetmem.trace().transfers[]", tracing.Transfer))
    lines.update(members("hetmem.trace().decisions[]", tracing.Decision))
    stats = type(hm.accelerator("cpu").memory_stats())
    lines.update(members("hetmem.Accelerator.memory_stats()", stats))
    return lines


def listed():
    return set(LISTING.read_text().splitlines())


def test_nothing_public_was_removed_or_changed():
    gone = listed() - surface()
    assert not sorted(line for line in gone if HAS_DASK or not line.startswith("hetmem.dask"))


def test_all_that_is_public_is_listed():
    assert not sorted(surface() - listed()), "if meant, run: python -m tests.test_public_api"


def test_hetmem_has_no_public_name_outside_all():
    assert {name for name in vars(hm) if name[0] != "_"} - {
        "backend",
        "bench",
        "dask",
        "testing",
    } == set(hm.__all__)


def test_importing_starts_no_thread_or_driver_and_loads_nothing_heavy():
    script = """
import json, os, sys, threading, numpy
def threads():
    return len(os.listdir("/proc/self/task") if sys.platform == "linux" else threading.enumerate())
before, environment, known = threads(), dict(os.environ), set(sys.modules)
import hetmem
new = {name.partition(".")[0] for name in set(sys.modules) - known} - sys.stdlib_module_names
print(json.dumps([threads() - before, environment == os.environ, sorted(new)]))
"""
    printed = subprocess.check_output([sys.executable, "-c", script])
    started, same_environment, packages = json.loads(printed)
    assert (started, same_environment) == (0, True)
    assert {"hetmem"} <= set(packages) <= {"hetmem", "numpy", "pluggy"}


@hm.kernel
def touch(i, x):
    x[i] = 1


def test_objects_say_what_they_are():
    acc = hm.accelerator("cpu:1")
    buffer, allocation = hm.Buffer(np.zeros((2, 3), "int16")), acc.allocate(4, "uint8", "shared")
    with hm.trace() as trace:
        event = acc.queue.parallel_for(2, touch, np.zeros(2), placement="copy")
    for value, *facts in [
        (acc, "Accelerator", "cpu:1", acc.name),
        (hm.Queue(acc, in_order=True), "Queue", "cpu:1", "in order"),
        (buffer[0], "Buffer", "int16[3]"),
        (buffer.access("read", on=acc), "Accessor", "read", "cpu:1", "int16[2, 3]"),
        (allocation, "Allocation", "uint8[4]", "shared", "cpu:1"),
        (event, "Event", "done"),
        (touch, "touch(i, x)", "test_public_api.py"),
        (hm.NativeKernel("mine", {"cuda-c": "."}, []), "mine", "cuda-c"),
        (hm.Local(8, "int32"), "Local", "8", "int32"),
        (hm.Constant(np.ones(2)), "Constant", "float64[2]"),
        (trace, "16 B to host"),
        (trace.transfers[-1], "cpu:1", "host", "16"),
        (trace.decisions[0], "'x'", "'copy'"),
        (acc.limits, "local_memory=65536"),
        (acc.memory_stats(), "in_use=", "peak="),
    ]:
        assert all(fact in repr(value) for fact in facts), (repr(value), facts)
    buffer.close()
    allocation.free()
    assert "closed" in repr(buffer)
    assert "freed" in repr(allocation)


def test_a_repr_neither_waits_nor_copies():
    with hm.Buffer(np.zeros(4)) as b:
        hm.accelerator("cpu:1").queue.parallel_for(4, touch, b)
        with hm.trace(forbid_copies=True):
            repr(b)
            with pytest.raises(hm.AccessError):
                b[0]


if __name__ == "__main__":
    LISTING.write_text("".join(f"{line}\n" for line in sorted(listed() | surface())))
