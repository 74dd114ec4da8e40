"""Runs kernels on the interpreter alone, and checks the IR's invariants on the way."""

import itertools
import linecache
import math
import re
import textwrap
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from hetmem._kernel import interpreter, ir, language
from hetmem._kernel.contract import Alias, ArrayLayout, ArrayType, Call, Options, ScalarType

_files = itertools.count()


class Local(NamedTuple):
    shape: tuple
    dtype: object


class Constant(NamedTuple):
    array: np.ndarray


def define(text, **names):
    """The `k` that this source defines, as a kernel."""
    text, file = textwrap.dedent(text).lstrip("\n"), f"<kernel {next(_files)}>"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    namespace = {"np": np, "math": math, "hm": language, **names}
    exec(compile(text, file, "exec"), namespace)
    return language.kernel(namespace["k"])


def specialise(kernel, rank, *args, doubles=True):
    return _specialise(kernel, rank, args, doubles)[0]


def _specialise(kernel, rank, args, doubles):
    """The program, and its arguments with the hidden ones."""
    form, _ = kernel.__hetmem__.bind([0] * len(args), {}, ())
    args, types = [*args, *form.hidden_arguments()], []
    for position, arg in enumerate(args):
        same = [k for k in range(position) if args[k] is arg]
        if isinstance(arg, np.ndarray):
            types.append(Alias(same[0]) if same else ArrayType(arg.dtype, arg.ndim))
        elif isinstance(arg, Local):
            types.append(ArrayType(np.dtype(arg.dtype), len(arg.shape), "local"))
        elif isinstance(arg, Constant):
            types.append(ArrayType(arg.array.dtype, arg.array.ndim, "constant"))
        elif isinstance(arg, np.generic):
            types.append(ScalarType(arg.dtype, False))
        else:
            types.append(ScalarType(np.dtype(type(arg)), True))
    shapes = [
        arg.array.shape if isinstance(arg, Constant) else getattr(arg, "shape", ()) for arg in args
    ]
    program = form.specialise(rank, tuple(types), doubles, shapes)
    verify(program)
    return program, args


def place(array):
    """The bytes that an array spans, and its layout in them."""
    if not array.size:
        return np.empty(0, np.uint8), ArrayLayout(0, array.strides)
    low, high = byte_bounds(array)
    lowest = array[(*(slice(-1, None) if s < 0 else slice(1) for s in array.strides), None)]
    block = as_strided(lowest.reshape(1).view(np.uint8), (high - low,), (1,))
    return block, ArrayLayout(array.ctypes.data - low, array.strides)


def run(extent, kernel, *args, group=None, doubles=True, checked=False, written=None):
    extent = extent if isinstance(extent, tuple) else (extent,)
    program, args = _specialise(kernel, len(extent), args, doubles)
    shapes, scalars, blocks, layouts = {}, {}, [], {}
    for position, (arg, kind) in enumerate(zip(args, program.types, strict=True)):
        arg = arg.array if isinstance(arg, Constant) else arg
        if isinstance(kind, ScalarType):
            scalars[position] = arg
        elif isinstance(kind, ArrayType):
            shapes[position] = arg.shape
            if kind.space != "local":
                block, layouts[position] = place(arg)
                blocks.append(block)
    group = (group,) if isinstance(group, int) else group
    call = Call(extent=extent, group=group, shapes=shapes, scalars=scalars)
    options = Options(layouts=layouts, checked=checked, written=written or {})
    code = interpreter.generate(program, call, options)
    ir.check_scalars(program, call.scalars)
    values = code.encode(*code.fields(call, 0, extent[0], layouts))
    code.source.function(*code.grid(call, extent[0], 1024), [*blocks, values])


def verify(program):
    """Assert what `ir` promises its consumers."""
    names = [program.symbol, *(each.name for each in program.arrays + program.variables)]
    assert len(set(names)) == len(names)
    assert all(re.fullmatch(r"[kadv]\d*(_[A-Za-z0-9]+)*", name) for name in names)
    variables = set(program.variables)
    for node in ir.walk(*program.body):
        if isinstance(node, ir.Expression):
            assert node.dtype in ir.DTYPES
            assert program.doubles or node.dtype not in (ir.FLOAT64, ir.COMPLEX128)
        match node:
            case ir.Variable():
                assert node in variables
            case ir.Constant():
                assert repr(node.dtype.type(node.value).item()) == repr(node.value)
            case ir.Operation():
                (dtype,) = {operand.dtype for operand in node.operands}
                assert len(node.operands) == ir.OPERATIONS[node.name]
                assert dtype != ir.FLOAT16 or node.name == "bits"
                assert (dtype.kind == "c") == (node.name in ("real", "imag"))
            case ir.Cast():
                pair = (node.value.dtype, node.dtype)
                assert pair[0] != pair[1]
                assert (pair[0].kind == "c") == (pair[1].kind == "c")
                assert ir.FLOAT16 not in pair or ir.FLOAT32 in pair or pair[0] == ir.FLOAT64
            case ir.Select():
                assert node.condition.dtype == ir.BOOL
                assert node.then.dtype == node.otherwise.dtype == node.dtype
            case ir.Element():
                assert len(node.indices) == node.array.ndim
                assert all(index.dtype == ir.INT64 for index in ir.children(node))
            case ir.Assign():
                assert node.target.dtype == node.value.dtype
            case ir.Store() | ir.Atomic():
                assert node.element.stored.newbyteorder("=") == node.value.dtype
            case ir.If() | ir.While():
                assert node.condition.dtype == ir.BOOL
            case ir.For():
                assert node.start.dtype == node.stop.dtype == node.step.dtype == ir.INT64
