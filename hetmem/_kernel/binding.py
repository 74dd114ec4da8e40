"""From a call's arguments to a kernel's parameters, and from there to its programs."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Mapping, Sequence
from contextvars import copy_context
from operator import index
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from hetmem._errors import KernelError, KernelWarning
from hetmem._kernel import ir
from hetmem._kernel.contract import ArgumentType, Shape
from hetmem._kernel.forms import Binder, Form
from hetmem._kernel.frontend import capture, limits, owners, printing, program, source, syntax
from hetmem._kernel.frontend.capture import Capture, Function, Held, Name
from hetmem._kernel.frontend.definitions import Captured, Definition, Settings, Template
from hetmem._kernel.philox import Generator

_MOST_FORMS = 64
_MOST_SHAPES = 64
_OWN_KEYWORDS = {"group", "placement", "after"}
_LEAVES: set[type] = {np.ndarray, bool, int, float, complex}
"""Types that are known to be arrays or numbers."""
Structure = tuple[Captured, ...]
"""For each parameter. It has the tag `value` for what is yet to be frozen, such as a helper."""


def is_compound(value: object) -> bool:
    """Whether an argument is neither an array nor a number, and yet one that binding knows."""
    known = np.datetime64 | np.timedelta64 | np.dtype | str | Generator
    if value is None or isinstance(value, known):
        return True
    if callable(value) and not capture.is_array(value):
        return capture.is_compiled_in(value)
    grouped = isinstance(value, tuple) or capture.fields_of(value) is not None
    return grouped and not capture.is_array(value)


class Origin:
    """Where a kernel's definitions come from, and what it has fixed and warned of so far."""

    def __init__(
        self, start: Function | tuple[Sequence[Definition], Sequence[Held]], steady: set[str]
    ) -> None:
        self.start = start
        self.lock = threading.RLock()  # guards the names' values, and additions to the caches
        self._steady = steady
        self._helpers: WeakKeyDictionary[FunctionType, Function] = WeakKeyDictionary()
        self._warned: set[object] = set()

    def capture(self) -> Capture:
        return Capture(self.start, self._helpers)

    def fix(self, constants: Sequence[tuple[Name, Captured]]) -> None:
        """Call when a compilation succeeds. Until then, a missing name can still be defined."""
        for name, captured in constants:
            name.fixed = name.fixed or captured
        if isinstance(self.start, Function):
            steady, self._steady = self._steady, set()
            owners.settle(self.start, steady)
            owners.release(self.start, steady)

    def has_warned(self, cause: object) -> bool:
        return cause in self._warned

    def warn(self, cause: object, kernel: str, words: str, line: ir.Line) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            text = f"kernel `{kernel}`: {words}\n  {line}"
            warnings.warn_explicit(text, KernelWarning, line.file, line.number)


class PythonForm(Form):
    def __init__(self, origin: Origin, template: Template) -> None:
        super().__init__(tuple(f"`{name}`" for name in template.names))
        self.template = template
        self.hidden, self.prints = len(template.names) - template.given, template.prints
        self.compiled = False
        self._origin = origin
        self._readers: list[printing.Reader] = []
        self._programs: dict[object, list[tuple[dict[tuple[int, int], int], ir.Program]]] = {}

    def follow(self, found: Capture) -> None:
        """Take up a capture that came to this form's definitions."""
        self._arrays, self._constants = found.arrays, found.constants
        watched = [pair for pair in found.watched() if not self._origin.has_warned(pair[0])]
        self.watches: list[tuple[Name, object]] = found.followed + watched
        self.glances = [
            (name.shortcut, name.label, seen) if name.cell is None else (name.cell, None, seen)
            for name, seen in self.watches
        ]

    def is_current(self) -> bool:
        for name, seen in self.watches:
            if name.shortcut.get(name.label, name) is seen:
                continue
            if (now := name.now()) is not seen and not name.takes(now):
                return False
        return True

    def hidden_arguments(self) -> list[Any]:
        return [*(held.seen for held in self._arrays), *(printing.new_log() if self.prints else ())]

    def printed(self, rank: int, count: Any, log: Any) -> str:
        return printing.text_of(self._readers, rank, count, log)

    def specialise(
        self, rank: int, types: tuple[ArgumentType, ...], doubles: bool, shapes: Mapping[int, Shape]
    ) -> ir.Program:
        """The kernel typed for these arguments, on a device with doubles or not."""
        key, lengths = (rank, types, doubles), {}

        def length_of(position: int, axis: int) -> int:
            lengths[position, axis] = length = index(shapes[position][axis])
            return length

        with self._origin.lock:
            for needed, found in self._programs.get(key, ()):
                if all(shapes[position][axis] == n for (position, axis), n in needed.items()):
                    return found
            # In a context of its own, an interrupt cannot leave NumPy's error state changed.
            made = copy_context().run(program.build, self.template, *key, length_of, self._readers)
            self._origin.fix(self._constants)
            self.compiled = True
            self._programs[key] = [(lengths, made), *self._programs.get(key, ())][:_MOST_SHAPES]
        self.warn(made.name, made.warnings)
        return made

    def warn(self, kernel: str, found: Sequence[tuple[str, ir.Line]]) -> None:
        """Once for each line of the kernel."""
        for words, line in found:
            self._origin.warn(line, kernel, words, line)


class PythonBinder(Binder):
    def __init__(self, origin: Origin, settings: Settings) -> None:
        self.origin, self.settings = origin, settings
        start = origin.start
        if isinstance(start, Function):
            place = start.code.co_filename, start.code.co_firstlineno
            self._own = Definition(start.code.co_name, start.parameters, *place, start.text, ())
            self._defaults = set(start.defaults)
        else:
            self._own = start[0][0]
            self._defaults = set(dict(self._own.names)) & set(self._own.parameters)
        self.name = self._own.name
        self._latest: dict[Structure, PythonForm] = {}
        self._forms: dict[object, PythonForm] = {}
        self._calls: dict[object, tuple[PythonForm, list[str]]] = {}
        """For each way to pass only arrays and numbers: the form, and the keywords in order."""

    def bind(
        self, args: Sequence[Any], named: Mapping[str, Any], own: Sequence[str]
    ) -> tuple[PythonForm, Sequence[Any]]:
        call = (len(args), len(own), *own, *named)
        if (known := self._calls.get(call)) is not None:
            leaves = [*args, *map(named.__getitem__, known[1])]
            if _LEAVES.issuperset(map(type, leaves)) and known[0].is_current():
                return known[0], leaves
        leaves, names = [], list[str]()
        given = self._match(args, named, own)
        structure = tuple(
            _flatten(given[name], name, leaves, names) if name in given else ("default", None)
            for name in self._own.parameters[1:]
        )
        form = self._latest.get(structure)
        if form is None or not form.compiled or not form.is_current():
            form = self._renew(structure, tuple(names))
        if form.compiled and all(tag in ("argument", "default") for tag, _ in structure):
            self._calls[call] = form, [name for name in names if name in named]
            if not (named or form.hidden) and _OWN_KEYWORDS.isdisjoint(self._defaults):
                self.flat = len(args), form, form.recipes, bool(form.watches)
        return form, leaves

    def _renew(self, structure: Structure, names: tuple[str, ...]) -> PythonForm:
        with self.origin.lock:
            found = self.origin.capture()
            found.definitions()  # so that the kernel's own helpers and arrays come first
            arguments = tuple(_frozen(found, part) for part in structure)
            definitions = found.definitions()
            prints = any(value == ("builtin", "print") for d in definitions for _, value in d.names)
            hidden = [held.label for held in found.arrays]
            hidden += ["print's count", "print's log"] * prints
            template = Template(
                definitions, arguments, (*names, *hidden), len(names), prints, self.settings
            )
            # Two helpers may be spelt alike, and yet name different arrays.
            key = structure, repr(template)
            form = self._forms.get(key) or PythonForm(self.origin, template)
            self.flat, self._calls = None, {}
            _remember(self._forms, key, form)
            self._latest.pop(structure, None)
            for name, user in found.changed:
                self._warn_of_change(name, user)
            form.follow(found)
            _remember(self._latest, structure, form)
            return form

    def _warn_of_change(self, name: Name, user: Definition) -> None:
        parsed = syntax.parse(user.name, user.file, user.line, user.text)
        words = (
            f"`{name.label}` has changed since the kernel was compiled, which keeps its first "
            "value. Pass it as an argument, or define the kernel again."
        )
        self.origin.warn(name, self.name, words, parsed.first_use(name.label))

    def _match(
        self, args: Sequence[Any], named: Mapping[str, Any], own: Sequence[str]
    ) -> dict[str, Any]:
        """The value that the call gives each parameter."""
        parsed = self._parse()
        names = parsed.parameters[1:]
        given, rest = dict(zip(names, args, strict=False)), names[len(args) :]
        for keyword in own:
            if keyword in rest:
                raise TypeError(
                    f"`{keyword}=` is a keyword of parallel_for, and kernel `{self.name}` has a "
                    "parameter of that name. Give the kernel's by position, or rename it."
                )
        for keyword in named:
            if keyword not in rest:
                problem = "is given twice" if keyword in names else "is unexpected"
                raise TypeError(
                    f"the keyword argument `{keyword}` {problem}: kernel `{self.name}` takes "
                    f"({', '.join(names)}) after the index"
                )
        missing = [name for name in rest if name not in named and name not in self._defaults]
        if missing or len(args) >= parsed.positional:
            raise TypeError(self._mismatch(parsed, len(args) + len(named), missing))
        return given | dict(named)

    def _parse(self) -> syntax.Parsed:
        own = self._own
        parsed = syntax.parse(own.name, own.file, own.line, own.text)
        if not parsed.positional:
            raise KernelError(
                f"kernel `{own.name}`: the first parameter is the index. "
                f"Write `def {own.name}(i, ...)`.\n  {parsed.line(parsed.tree)}"
            )
        return parsed

    def _mismatch(self, parsed: syntax.Parsed, count: int, missing: Sequence[str]) -> str:
        first, *names = parsed.parameters
        if first in ("self", "cls"):
            return f"kernel `{self.name}` takes `{first}`. {source.NO_METHODS}"
        text = (
            f"kernel `{self.name}` takes {len(names)} argument(s) after the index "
            f"({', '.join(names) or 'none'}), and {count} were given"
        )
        if missing:
            return f"{text}: `{missing[0]}` is missing"
        if count <= len(names):
            return f"{text}: `{names[parsed.positional - 1]}` must be given by keyword"
        return text


def _remember(cache: dict[Any, PythonForm], key: object, form: PythonForm) -> None:
    if key not in cache and len(cache) >= _MOST_FORMS:
        del cache[next(iter(cache))]
    cache[key] = form


def _flatten(
    value: Any, name: str, leaves: list[Any], names: list[str], depth: int = 0
) -> Captured:
    """Add an argument's arrays and numbers to `leaves`, and give the rest of it."""
    if type(value) in _LEAVES or not is_compound(value):
        if isinstance(value, np.number) or capture.is_array(value):
            _LEAVES.add(type(value))
        leaves.append(value)
        names.append(name)
        return "argument", len(leaves) - 1
    if isinstance(value, Generator):
        raise TypeError(
            f"`{name}` is a generator, which work-items cannot share. Pass a seed, and make "
            "`hm.rng(seed, i)` inside the kernel."
        )
    if isinstance(value, np.datetime64 | np.timedelta64):
        return "ticks", (value.dtype.name, _flatten(value.view(np.int64), name, leaves, names)[1])
    if depth > limits.ARGUMENT_DEPTH:
        raise TypeError(f"`{name}` nests more than {limits.ARGUMENT_DEPTH} deep. Flatten it.")
    if (group := capture.fields_of(value)) is not None:
        whole = group[0] == "image"  # messages call its array by the image's name
        parts = ((getattr(value, k), name if whole else f"{name}.{k}") for k in group[1])
        return "group", (*group, tuple(_flatten(*part, leaves, names, depth + 1) for part in parts))
    if isinstance(value, tuple):
        parts = ((item, f"{name}[{k}]") for k, item in enumerate(value))
        return "tuple", tuple(_flatten(*part, leaves, names, depth + 1) for part in parts)
    return "value", (type(value), value)  # a dtype equals its name, and its scalar type


def _frozen(found: Capture, part: Captured) -> Captured:
    tag, content = part
    if tag == "tuple":
        return tag, tuple(_frozen(found, item) for item in content)
    if tag == "group":
        return tag, (*content[:2], tuple(_frozen(found, item) for item in content[2]))
    return found.freeze(content[1], "") if tag == "value" else part
