"""Collects the IR of one pass over a kernel: statements, temporaries, casts and errors."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from hetmem._errors import HetmemError, KernelError, UnsupportedError
from hetmem._kernel import arithmetic, ir
from hetmem._kernel.frontend import limits
from hetmem._kernel.frontend.values import Number
from hetmem._kernel.interrupts import raise_if_interrupt

Shape = tuple[int, ...]

FIXED = (ir.Constant, ir.Argument, ir.Coordinate, ir.Length)
"""The nodes whose value never changes for a work-item."""
_DEEPEST_KNOWN = 12
"""How many variables, one made from another, are followed to find a constant."""
_PYTHON_DTYPES = {bool: ir.BOOL, int: ir.INT64, float: ir.FLOAT64, complex: ir.COMPLEX128}
_SINGLE = {ir.FLOAT64: ir.FLOAT32, ir.COMPLEX128: ir.COMPLEX64}


def identifier(prefix: str, name: str) -> str:
    """A C identifier that recalls the user's name. The prefix is what makes it safe and unique."""
    return "_".join([prefix, *re.findall("[A-Za-z0-9]+", name[:32])])


def fits(value: Any, dtype: ir.DType) -> bool:
    """Whether an integer dtype holds this int."""
    return bool(np.iinfo(dtype).min <= value <= np.iinfo(dtype).max)


def declared_bytes(array: ir.Array) -> int:
    return math.prod(array.shape or ()) * array.dtype.itemsize


def int64(value: int) -> Number:
    return Number(ir.Constant(value, ir.INT64), "varying")


class Lengths:
    """The lengths of arguments that are compiled in. `ask` takes a position and an axis."""

    def __init__(self, ask: Callable[[int, int], int]) -> None:
        self._ask = ask
        self.fixed: dict[ir.Length, int] = {}

    def fix(self, length: ir.Length) -> int:
        assert length.array.position is not None
        self.fixed[length] = self._ask(length.array.position, length.axis)
        return self.fixed[length]


class Builder:
    def __init__(
        self,
        kernel: str,
        line: ir.Line,
        doubles: bool,
        rank: int,
        lengths: Lengths,
        scratch: dict[object, ir.Array],
    ) -> None:
        """`lengths` and `scratch` are shared by all the passes over a kernel."""
        self.kernel = kernel
        self.doubles = doubles
        self.rank = rank
        self.line = line
        self.callers: list[ir.Line] = []
        self.statements: list[ir.Statement] = []
        self.declared: list[ir.Array] = []
        self.uses_groups = False
        self.depth = 0
        self.loops = 0
        """How many of the user's loops enclose the current statement, and are not written out."""
        self.target = ""
        """The name that the current statement assigns, which labels an array that it declares."""
        self.warnings: dict[ir.Line, str] = {}
        self.definitions: dict[ir.Variable, ir.Expression] = {}
        """The value of each variable that `copy` has made."""
        self.sources: dict[ir.Variable, list[ir.Expression]] = {}
        """All that has been assigned to each variable."""
        self.serials: dict[ir.Array, ir.Variable] = {}
        """For the state of each random generator: the serial number of the latest to use it."""
        self.sampled: dict[ir.Array, ir.Line] = {}
        """The arrays of images, each with the first line that samples it."""
        self._lengths = lengths
        self._scratch = scratch
        self._names = 0
        self._operations = 0

    def error(self, message: str, kind: type[HetmemError] = KernelError) -> HetmemError:
        """An error at the current line, with the helper calls that led there."""
        places = "\n  ".join(map(str, [*self.callers, self.line]))
        return kind(f"kernel `{self.kernel}`: {message}\n  {places}")

    def warn(self, message: str, line: ir.Line | None = None) -> None:
        self.warnings.setdefault(line or self.line, message)

    def fail_if(
        self, condition: ir.Expression, *message: str | Number, bounds: bool = False
    ) -> None:
        """Make the launch raise. `message` has text before, between and after its numbers."""
        if condition != ir.Constant(False, ir.BOOL):
            words = tuple(part for part in message if isinstance(part, str))
            values = tuple(part.node for part in message if isinstance(part, Number))
            self.emit(ir.If(condition, (ir.Fail(self.line, words, values, bounds),), ()))

    def count(self) -> None:
        self._operations += 1
        if self._operations > limits.OPERATIONS:
            raise self.error(
                f"with its helpers written out, it has more than {limits.OPERATIONS:,} "
                "operations. Use loops, or split it into several kernels."
            )

    def name(self, prefix: str, label: str = "") -> str:
        self._names += 1
        return identifier(f"{prefix}{self._names}", label)

    def emit(self, statement: ir.Statement) -> None:
        self.count()
        if isinstance(statement, ir.Assign):
            self.sources.setdefault(statement.target, []).append(statement.value)
        self.statements.append(statement)

    @contextmanager
    def collect(self, into: list[ir.Statement] | None = None) -> Iterator[list[ir.Statement]]:
        """Send what is emitted meanwhile to a list of its own."""
        outer, self.statements = self.statements, [] if into is None else into
        try:
            yield self.statements
        finally:
            self.statements = outer

    @contextmanager
    def loop(self, length: Number) -> Iterator[Number]:
        """Repeat what is emitted meanwhile, for each value of the counter in `range(length)`."""
        stop, counter = self.hold(length).node, self.variable(ir.INT64)
        with self.collect() as body:
            yield Number(counter, "varying")
        self.emit(ir.For(counter, int64(0).node, stop, int64(1).node, tuple(body)))

    def known(self, number: Number) -> int | None:
        """An integer that is made of constants and of arguments' lengths, which it then fixes."""
        if isinstance(number.constant, int):
            return int(number.constant)
        if number.dtype.kind not in "iu" or not self._is_known(number.node, _DEEPEST_KNOWN):
            return None
        with np.errstate(all="ignore"):
            return int(self._evaluate(number.node))

    def decided(self, condition: ir.Expression) -> ir.Expression:
        """A condition, or its value if the lengths that are compiled in already settle it."""
        if not (self._lengths.fixed and self._is_known(condition, _DEEPEST_KNOWN, fixes=False)):
            return condition
        with np.errstate(all="ignore"):
            return ir.Constant(bool(self._evaluate(condition)), ir.BOOL)

    def _is_known(self, node: ir.Node, depth: int, fixes: bool = True) -> bool:
        if isinstance(node, ir.Variable):
            definition = self.definitions.get(node)
            return bool(depth and definition and self._is_known(definition, depth - 1, fixes))
        if isinstance(node, ir.Operation | ir.Cast | ir.Select):
            return all(self._is_known(child, depth, fixes) for child in ir.children(node))
        if isinstance(node, ir.Length):
            return fixes or node in self._lengths.fixed
        return isinstance(node, ir.Constant)

    def _evaluate(self, node: Any) -> Any:
        if isinstance(node, ir.Variable):
            return self._evaluate(self.definitions[node])
        if isinstance(node, ir.Length):
            return np.int64(self._lengths.fix(node))
        if isinstance(node, ir.Constant):
            return node.dtype.type(node.value)
        parts = [self._evaluate(child) for child in ir.children(node)]
        if isinstance(node, ir.Operation):
            return arithmetic.FUNCTIONS[node.name](*parts)
        if isinstance(node, ir.Cast):
            return arithmetic.cast(parts[0], node.dtype)
        return parts[1] if parts[0] else parts[2]

    def variable(self, dtype: ir.DType, label: str = "") -> ir.Variable:
        return ir.Variable(self.name("v", label), dtype)

    def declare(
        self, space: Literal["local", "private"], label: str, dtype: ir.DType, shape: Shape
    ) -> ir.Array:
        """A scratch array. It is the same object in each pass, since a name's type may hold it."""
        what = space, label, dtype, shape
        count = sum((a.space, a.label, a.dtype, a.shape) == what for a in self.declared)
        name = identifier(f"d{len(self._scratch)}", label)
        new = ir.Array(name, label, space, dtype, len(shape), None, shape)
        self.declared.append(self._scratch.setdefault((what, count), new))
        self.uses_groups |= space == "local"
        total = sum(declared_bytes(each) for each in self.declared if each.space == space)
        limit = limits.LOCAL_BYTES if space == "local" else limits.PRIVATE_BYTES
        if total > limit:
            raise self.error(
                f"its hm.{space} arrays take {min(total, 2**63):,} bytes, and the limit is "
                f"{limit:,}. Make them smaller, or pass a scratch array as an argument."
            )
        return self.declared[-1]

    def hold(self, number: Number, label: str = "") -> Number:
        """The number as it is now, whatever is assigned or stored later."""
        return number if isinstance(number.node, FIXED) else self.copy(number, label)

    def copy(self, number: Number, label: str = "") -> Number:
        """The number in a new variable."""
        variable = self.variable(number.dtype, label)
        self.emit(ir.Assign(variable, number.node))
        self.definitions[variable] = number.node
        return replace(number, node=variable)

    def share(self, number: Number, label: str = "") -> Number:
        """The number in a form that costs nothing to mention twice."""
        return number if isinstance(number.node, ir.Variable) else self.hold(number, label)

    def available(self, dtype: ir.DType) -> ir.DType:
        """What stands in for a dtype that came from promotion."""
        return dtype if self.doubles else _SINGLE.get(dtype, dtype)

    def require(self, dtype: ir.DType, what: str) -> None:
        """Refuse a dtype that the user asked for by name, if the device lacks it."""
        if self.available(dtype) != dtype:
            raise self.error(
                f"{what} is {dtype}, and this accelerator has no doubles. "
                f"Use {self.available(dtype)}.",
                UnsupportedError,
            )

    def literal(self, value: bool | int | float | complex) -> Number:
        if isinstance(value, int) and value.bit_length() > limits.INTEGER_BITS:
            raise self.error(f"this int has more than {limits.INTEGER_BITS} bits. Use a float.")
        return Number(ir.Constant(value, self.available(_PYTHON_DTYPES[type(value)])), "weak")

    def constant(self, value: bool | int | float | complex, dtype: ir.DType) -> ir.Constant:
        try:
            with np.errstate(all="ignore"):
                return ir.Constant(dtype.type(value).item(), dtype)
        except OverflowError as error:
            raise_if_interrupt(error)
            advice = "Cast the other operand to a wider type, or write a float."
            if dtype == ir.INT64:
                advice = "Compute in np.uint64, which wraps at 2**64 by itself, or write a float."
            raise self.error(f"the Python int {value} does not fit {dtype}. {advice}") from None

    def operation(self, name: str, *operands: ir.Expression) -> ir.Expression:
        """An `ir.Operation`, or its result if that is already known."""
        dtype = operands[0].dtype
        if name in ("real", "imag"):
            dtype = ir.part_of(dtype)
        elif name == "complex":
            dtype = np.result_type(dtype, ir.COMPLEX64)
        elif name == "multiply_wide":
            dtype = ir.UINT64
        elif name in ("bits", "from_bits"):
            dtype = np.dtype(f"{'u' if name == 'bits' else 'f'}{dtype.itemsize}")
        elif name.startswith(("is", "signbit", "equal", "not_equal", "less", "greater")):
            dtype = ir.BOOL
        known = [o.dtype.type(o.value) for o in operands if isinstance(o, ir.Constant)]
        if len(known) == len(operands):
            with np.errstate(all="ignore"):
                result = arithmetic.FUNCTIONS[name](*known)
            if name != "from_bits" or result == result:  # a constant would lose a NaN's payload
                return ir.Constant(result.item(), dtype)
        return ir.Operation(name, operands, dtype)

    def cast(self, number: Number, dtype: ir.DType | None = None) -> ir.Expression:
        """The number's IR in a dtype, by default its own. A Python int must fit, as in NumPy."""
        node = number.node
        dtype = node.dtype if dtype is None else dtype
        if (number.is_python and isinstance(node, ir.Constant)) or (
            number.strength == "weak" and isinstance(node, ir.Argument)
        ):
            direct = _KINDS[dtype.kind] >= _KINDS[node.dtype.kind]
            target = dtype if direct else node.dtype
            if isinstance(node, ir.Constant):
                node = self.constant(node.value, target)
            else:
                node = ir.Argument(node.position, target)
        return self._convert(node, dtype)

    def _convert(self, node: ir.Expression, dtype: ir.DType) -> ir.Expression:
        source = node.dtype
        if source == dtype:
            return node
        if source.kind == "c" and dtype == ir.BOOL:
            node = self.share(Number(node)).node
            parts = (self._convert(self.operation(p, node), dtype) for p in ("real", "imag"))
            return self.operation("bitwise_or", *parts)
        if source.kind == "c" and dtype.kind != "c":
            return self._convert(self.operation("real", node), dtype)
        if source.kind != "c" and dtype.kind == "c":
            part = ir.part_of(dtype)
            return self.operation("complex", self._convert(node, part), ir.Constant(0.0, part))
        pair = (source, dtype)
        if ir.FLOAT16 in pair and ir.FLOAT32 not in pair and source != ir.FLOAT64:
            return self._convert(self._convert(node, ir.FLOAT32), dtype)
        if isinstance(node, ir.Constant):
            with np.errstate(all="ignore"):
                return ir.Constant(arithmetic.cast(source.type(node.value), dtype).item(), dtype)
        return ir.Cast(node, dtype)

    def truth(self, number: Number) -> ir.Expression:
        if number.constant is not None:
            return ir.Constant(bool(number.constant), ir.BOOL)
        return self._convert(number.node, ir.BOOL)


_KINDS = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}
