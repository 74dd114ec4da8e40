"""The kernels that apply one function of scalars to the elements of arrays."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextvars import copy_context
from types import CodeType, FunctionType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from hetmem._kernel.binding import Origin, PythonBinder, PythonForm
from hetmem._kernel.contract import ArgumentType
from hetmem._kernel.frontend import capture, source, syntax
from hetmem._kernel.frontend.definitions import Definition, Settings
from hetmem._kernel.frontend.results import Results, results_of
from hetmem._kernel.language import Kernel

_MOST_KERNELS = 256
Subscript = tuple[int, ...]
"""For each axis of an array, the loop that runs along it."""


class Loops(NamedTuple):
    """The shape of a kernel. Loop 0 is the slowest."""

    depth: int
    inputs: tuple[Subscript | None, ...]
    """None is an argument that is passed as it is."""
    outputs: tuple[Subscript, ...]
    is_tuple: bool
    keywords: tuple[str, ...]
    """The names of the last inputs."""


class _SharedOrigin(Origin):
    """All the kernels of one function fix an outside number together, and warn once."""

    def __init__(self, start: capture.Function, first: _SharedOrigin | None) -> None:
        super().__init__(start, set())
        if first is not None:
            vars(self).update(vars(first), start=start)


class _Generated(Kernel):
    def __init__(self, origin: Origin) -> None:
        self.__hetmem__ = PythonBinder(origin, Settings())
        self.__name__ = self.__hetmem__.name


class Elementwise:
    """`helper` is a marked function, or one that was unpickled."""

    def __init__(self, helper: FunctionType | source.Stored) -> None:
        self.helper = helper
        if isinstance(helper, FunctionType):
            function = capture.Function.of(helper, source.marked(helper) or "")
            code, self._defaults = function.code, set(function.defaults)
            place = code.co_filename, code.co_firstlineno
            self._own = Definition(code.co_name, function.parameters, *place, function.text, ())
        else:
            self._own = helper.definition
            self._defaults = set(dict(self._own.names)) & set(self._own.parameters)
        self.name = self._own.name
        self._first: _SharedOrigin | None = None
        self._kernels: dict[Loops, Kernel] = {}
        self._results: WeakKeyDictionary[PythonForm, dict[object, Results]] = WeakKeyDictionary()
        self.carrier = self._generate(["i"], ["function()"], "function")
        """A kernel that is never launched, and whose pickle holds the function."""

    def names(self, count: int, keywords: Collection[str]) -> list[str]:
        """The parameter of each argument. Raises `TypeError` where a Python call would."""
        own = self._own
        parsed = syntax.parse(own.name, own.file, own.line, own.text)
        rest, problem = own.parameters[count:], None
        if missing := [name for name in rest if name not in {*keywords, *self._defaults}]:
            problem = f"`{missing[0]}` is missing"
        if wrong := [name for name in keywords if name not in rest]:
            fault = "given twice" if wrong[0] in own.parameters else "unexpected"
            problem = f"`{wrong[0]}` is {fault}"
        if count > parsed.positional:
            problem = f"{count} were given by position. Give an output as out="
        if problem:
            raise TypeError(f"`{own.name}` takes ({', '.join(own.parameters)}), and {problem}.")
        return [*own.parameters[:count], *keywords]

    def probe(
        self, args: Sequence[Any], arrays: Sequence[bool], keywords: tuple[str, ...]
    ) -> tuple[PythonForm, list[Any]]:
        """The form that `results` takes, and all its arrays and numbers. Arrays count as 1-D."""
        inputs = tuple((0,) if is_array else None for is_array in arrays)
        binder = self.kernel(Loops(1, inputs, (), False, keywords)).__hetmem__
        form, leaves = binder.bind(args, {}, ())
        return form, [*leaves, *form.hidden_arguments()]

    def results(
        self,
        form: PythonForm,
        types: tuple[ArgumentType, ...],
        doubles: bool,
        length_of: Callable[[int, int], int],
    ) -> Results:
        known = self._results.setdefault(form, {})
        if (types, doubles) not in known:
            arguments = form.template, types, doubles, length_of
            known[types, doubles] = copy_context().run(results_of, *arguments)
            form.compiled = True
        return known[types, doubles]

    def kernel(self, loops: Loops) -> Kernel:
        """It takes the inputs and then the outputs. Past 3 loops, the middle ones share an axis."""
        found = self._kernels.get(loops)
        if found is None:
            if len(self._kernels) >= _MOST_KERNELS:
                self._kernels = {}
            found = self._kernels.setdefault(loops, self._write(loops))
        return found

    def _write(self, loops: Loops) -> Kernel:
        inputs = self.names(len(loops.inputs) - len(loops.keywords), loops.keywords)
        taken = set(inputs)

        def fresh(name: str) -> str:
            while name in taken:
                name += "_"
            taken.add(name)
            return name

        def element(name: str, subscript: Subscript | None) -> str:
            parts = ", ".join(counters[k] for k in subscript or ())
            return name if subscript is None else f"{name}[{parts or '()'}]"

        function, index = fresh(self.name), fresh("i")
        counters = [index] if loops.depth == 1 else [fresh(f"i{k}") for k in range(loops.depth)]
        outputs = [fresh(f"out{k if loops.is_tuple else ''}") for k in range(len(loops.outputs))]
        body = [f"{', '.join(counters)} = {index}"] if loops.depth in (2, 3) else []
        if loops.depth > 3:
            rest = fresh("rest")
            body.append(f"{counters[0]}, {rest}, {counters[-1]} = {index}")
            for k in range(loops.depth - 2, 0, -1):
                length = f"{outputs[0]}.shape[{loops.outputs[0].index(k)}]"
                body.append(f"{counters[k]}, {rest} = {rest} % {length}, {rest} // {length}")
        given = ", ".join(
            f"{name}=" * (name in loops.keywords) + element(name, subscript)
            for name, subscript in zip(inputs, loops.inputs, strict=True)
        )
        targets = ", ".join(map(element, outputs, loops.outputs))
        start = f"({targets},) =" if loops.is_tuple else f"{targets} =" if outputs else "return"
        body.append(f"{start} {function}({given})")
        return self._generate([index, *inputs, *outputs], body, function)

    def _generate(self, parameters: list[str], body: list[str], helper: str) -> Kernel:
        text = f"def {self.name}({', '.join(parameters)}):\n" + "".join(f"    {s}\n" for s in body)
        module = compile(text, f"<vectorized {self.name}>", "exec")
        code = next(each for each in module.co_consts if isinstance(each, CodeType))
        start = capture.Function(code, text, {helper: self.helper}, {}, {})
        origin = _SharedOrigin(start, self._first)
        self._first = self._first or origin
        return _Generated(origin)
