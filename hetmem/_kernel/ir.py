"""The typed, structured form of a kernel: what the front end makes and every consumer reads.

The front end has done all that depends on Python or NumPy rules. So:

- There are no calls, tuples, records or weak types. Helpers are inlined.
- Every value has one native-order dtype out of `DTYPES`, and every conversion is a `Cast`.
- float16 and complex values are only moved, selected and cast. Arithmetic on float16 arrives as
  float32 arithmetic between casts, and on complex as real arithmetic on the parts.
- For a device without doubles, float64 and complex128 do not occur.
- Expressions have no effects. A node may be shared, but the front end keeps trees small.
- `Variable` and `Array` compare by identity. All other nodes compare by value.
- Every `name` is a C identifier that is unique in its kernel and clashes with no keyword or macro.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, assert_never, cast

import numpy as np

from hetmem._kernel.contract import ArgumentType, Scalar
from hetmem._kernel.symbolic import Int, value_of

DType = np.dtype[Any]

BOOL: DType = np.dtype("bool")
INT64: DType = np.dtype("int64")
UINT64: DType = np.dtype("uint64")
FLOAT16: DType = np.dtype("float16")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")
COMPLEX64: DType = np.dtype("complex64")
COMPLEX128: DType = np.dtype("complex128")
_NARROW_INTEGERS = ("int8", "int16", "int32", "uint8", "uint16", "uint32")
DTYPES: frozenset[DType] = frozenset(
    (BOOL, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, COMPLEX64, COMPLEX128)
) | frozenset(map(np.dtype, _NARROW_INTEGERS))
LIMITS: dict[DType, tuple[int, int]] = {
    dtype: (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    for dtype in DTYPES
    if dtype.kind in "iu"
} | {BOOL: (0, 1)}
_FINITE = (1 << 1024) - (1 << 970) - 1
"""The greatest int that Python converts to a float."""

# Below, "integer" is any of the eight, and "float" is float32 or float64. Unless a comment says
# otherwise, all operands and the result have one dtype, and an operation means what the NumPy
# ufunc of its name means. Integers wrap, and nothing traps.
OPERATIONS: dict[str, int] = {  # name: number of operands
    # Integers and floats.
    "add": 2,
    "subtract": 2,
    "multiply": 2,
    "negative": 1,
    "absolute": 1,  # of the least integer is itself
    "floor_divide": 2,  # integers: x // 0 == 0, least // -1 == least; floats: npy_divmod
    "remainder": 2,  # sign of the divisor; integers: x % 0 == 0; floats: npy_divmod
    "fmod": 2,  # sign of the dividend; integers: 0 if the divisor is 0 or -1
    "power": 2,  # integers, exponent < 0: 1 for base 1, +-1 for base -1, else 0; floats: C's pow
    "minimum": 2,  # NaN if either is; either zero for 0.0 against -0.0
    "maximum": 2,
    # Integers and bool. On bool, `invert` is "not".
    "bitwise_and": 2,
    "bitwise_or": 2,
    "bitwise_xor": 2,
    "invert": 1,
    # Integers. A count that is negative, or the width or more, shifts every bit out.
    "left_shift": 2,
    "right_shift": 2,
    # uint32. The result is the whole product, as a uint64.
    "multiply_wide": 2,
    # int64, as `add` and `maximum` of timedelta64: the least integer is NaT, and so gives NaT.
    "nat_add": 2,
    "nat_maximum": 2,
    # Bool, integers and floats. The result is bool.
    "equal": 2,
    "not_equal": 2,
    "less": 2,
    "less_equal": 2,
    "greater": 2,
    "greater_equal": 2,
    # Floats. The result is bool.
    "isnan": 1,
    "isinf": 1,
    "isfinite": 1,
    "signbit": 1,
    # Floats, exact.
    "divide": 2,
    "sqrt": 1,
    "floor": 1,
    "ceil": 1,
    "trunc": 1,
    "rint": 1,
    "copysign": 2,
    "nextafter": 2,
    "fmin": 2,
    "fmax": 2,
    # Floats, to some ulps: the C functions of these names.
    **dict.fromkeys(("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt"), 1),
    **dict.fromkeys(("sin", "cos", "tan", "asin", "acos", "atan"), 1),
    **dict.fromkeys(("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"), 1),
    **dict.fromkeys(("erf", "erfc", "tgamma", "lgamma"), 1),
    "atan2": 2,
    "hypot": 2,
    # Floats, for `hm.rng`, whose normals need only be within a tolerance.
    "multiply_add": 3,  # a * b + c, rounded once or twice
    "normal_radius": 1,  # sqrt(-2 * log(a)), for a in (0, 1]
    # A complex number's parts, and a complex number from two floats of half its size.
    "real": 1,
    "imag": 1,
    "complex": 2,
    # The bits of any float, float16 too, as the unsigned integer of its size; and the reverse.
    "bits": 1,
    "from_bits": 1,
}


GENERATOR = "hm.rng"
"""The label of the private array that holds a generator's state."""


def unsigned(size: int) -> DType:
    """The unsigned integer of this many bytes."""
    return np.dtype(f"u{size}")


def part_of(dtype: DType) -> DType:
    """The dtype of a complex number's parts."""
    return np.dtype(f"f{dtype.itemsize // 2}")


class Line(NamedTuple):
    """A place in the user's source. It is raw text, for messages: keep it out of C source."""

    file: str
    number: int
    text: str
    kernel: str = ""
    """In a fused kernel, the name of the one that it came from."""

    def __str__(self) -> str:
        return f'File "{self.file}", line {self.number}\n    {self.text}'


@dataclass(frozen=True, eq=False)
class Array:
    """An array argument with all its aliases, or an array that the kernel declares."""

    name: str
    label: str
    """The user's name, for messages."""
    space: Literal["global", "constant", "local", "private"]
    dtype: DType
    """As stored: perhaps a record, or byte-swapped. Dates and durations are int64."""
    ndim: int
    position: int | None
    """The argument's position, or None for `hm.local` and `hm.private`."""
    shape: tuple[int, ...] | None = None
    """Known just when `position` is None. Local and private arrays are in C order, start with
    undefined contents, and last for the whole kernel."""


@dataclass(frozen=True, eq=False)
class Variable:
    """A value that each work-item has for itself. It starts as zero."""

    name: str
    dtype: DType


@dataclass(frozen=True, eq=False)
class Constant:
    """A number, perhaps NaN or infinite. `value` is a Python number that `dtype` holds exactly."""

    value: bool | int | float | complex
    dtype: DType

    def __eq__(self, other: object) -> bool:
        # By repr, so that NaN equals itself, and 0.0 differs from -0.0.
        return isinstance(other, Constant) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))


@dataclass(frozen=True)
class Argument:
    """A scalar argument, converted on the host at each launch by `convert`.

    A Python number may be used in several dtypes: each is a value of its own.
    """

    position: int
    dtype: DType
    wraps: bool = False
    """Whether it is a uint64 that takes a negative Python int too, modulo 2**64."""

    def taken_from(self, scalars: Mapping[int, Any]) -> Any:
        value = scalars[self.position]
        return value % (1 << 64) if self.wraps else value


@dataclass(frozen=True)
class Coordinate:
    """An int64 that says where the work-item is. `axis` is an axis of the whole extent."""

    kind: Literal["index", "local_id", "group_id", "group_size", "num_groups"]
    axis: int
    dtype: DType = INT64


@dataclass(frozen=True)
class Length:
    """`array.shape[axis]` of an argument, as an int64, with 0 <= axis < ndim."""

    array: Array
    axis: int
    dtype: DType = INT64


@dataclass(frozen=True)
class Cast:
    """A conversion to a different dtype, as `astype`, with one rounding.

    A float saturates into an integer, and NaN gives 0. Anything but zero gives True. If either
    side is complex both are. If either side is float16, the other is float32, or the cast is
    from float64.
    """

    value: Expression
    dtype: DType


@dataclass(frozen=True)
class Operation:
    """One of `OPERATIONS`."""

    name: str
    operands: tuple[Expression, ...]
    dtype: DType


@dataclass(frozen=True)
class Select:
    """C's `?:`, and so also `and` and `or`: loads on the side not chosen do not happen."""

    condition: Expression
    then: Expression
    otherwise: Expression
    dtype: DType


class Subscript(NamedTuple):
    """An index into an array-valued record field, which adds `index * stride` bytes."""

    position: Expression
    length: int
    stride: int


@dataclass(frozen=True)
class Element:
    """One number in memory: an array's element, a field of it, or its real or imaginary part.

    Every index is an int64. A negative one counts from the end; outside [-length, length) is a
    fault. A bool in memory is one byte: any but 0 loads as True, and a store writes 0 or 1.
    """

    array: Array
    indices: tuple[Expression, ...]
    """One for each axis, so none for a 0-d array."""
    stored: DType
    """One of `DTYPES`, in either byte order. For a whole element it is `array.dtype`."""
    line: Line
    offset: int = 0
    """The number's place in its element, in bytes. It may be misaligned."""
    inner: tuple[Subscript, ...] = ()
    alias: str = ""
    """In a fused kernel, what the one that it came from calls the array."""

    @property
    def label(self) -> str:
        return self.alias or self.array.label


@dataclass(frozen=True)
class Load:
    element: Element
    dtype: DType
    """`element.stored` in native order."""


Expression = Variable | Constant | Argument | Coordinate | Length | Cast | Operation | Select | Load


@dataclass(frozen=True)
class Assign:
    target: Variable
    value: Expression


@dataclass(frozen=True)
class Store:
    """`value` has the dtype `element.stored`, in native order."""

    element: Element
    value: Expression


Update = Literal["add", "min", "max", "and", "or", "xor", "exchange", "cas"]
UPDATES: dict[Update, str] = {
    "add": "add",
    "min": "minimum",
    "max": "maximum",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
}
"""The operation of each atomic that combines its value with the old one."""


@dataclass(frozen=True)
class Atomic:
    """A relaxed update of a native-order 32- or 64-bit integer or float, global or local.

    The array is not a record array. Min and max keep NaN. `result` gets the old value.
    And, or and xor take only integers.
    """

    operation: Update
    element: Element
    value: Expression
    result: Variable | None
    expected: Expression | None = None
    """For `cas`, which stores `value` only if the element has the very bits of this."""


@dataclass(frozen=True)
class Barrier:
    """Waits for the whole work-group, and orders its local and global memory."""

    line: Line


@dataclass(frozen=True)
class Collective(Barrier):
    """A barrier that also combines a 32- or 64-bit integer or float from each item of the group.

    The items count in C order. Neighbours are combined in pairs, then those pairs in pairs, and
    so on; one with no partner goes up a level as it is. That fixes the bits of a sum of floats.
    """

    operation: Literal["add", "minimum", "maximum"]
    value: Expression
    result: Variable
    running: bool = False
    """Whether each item gets the total of only the items up to itself, and its own."""


@dataclass(frozen=True)
class Fail:
    """A fault. The launch raises, but the work-item may first go on, as after a bad subscript."""

    line: Line
    words: tuple[str, ...]
    """What the work-item does wrong: raw text, with one of `values` between each two parts."""
    values: tuple[Expression, ...] = ()
    """At most two, each an int64."""
    bounds: bool = False
    """Whether it is a bounds check, which a kernel can do without."""

    def message(self, kernel: str, item: Sequence[int], values: Sequence[int]) -> str:
        numbers = [*map(str, values[: len(self.words) - 1]), ""]
        text = "".join(word + number for word, number in zip(self.words, numbers, strict=True))
        who = item[0] if len(item) == 1 else tuple(item)
        return f"kernel `{self.line.kernel or kernel}`: work-item {who} {text}\n  {self.line}"


def out_of_bounds(element: Element, axis: int) -> Fail:
    """The fault of a bad subscript, whose values are the subscript and the axis's length."""
    label = element.label
    where = f"axis {axis} of `{label}`" if axis < element.array.ndim else f"a field of `{label}`"
    advice = ". Guard the access with `if`, or make the extent smaller."
    words = "uses index ", f", which is out of bounds for {where}, of length ", advice
    return Fail(element.line, words, bounds=True)


@dataclass(frozen=True)
class If:
    condition: Expression
    then: Body
    otherwise: Body


@dataclass(frozen=True)
class For:
    """`for counter in range(start, stop, step)`, all int64. A step of 0 runs no iteration.

    Only this loop sets `counter`, and only its body reads it. The bounds hold no `Load` and no
    variable that the body assigns, so they may be evaluated any number of times.
    """

    counter: Variable
    start: Expression
    stop: Expression
    step: Expression
    body: Body


@dataclass(frozen=True)
class While:
    condition: Expression
    body: Body


@dataclass(frozen=True)
class Break:
    """Leaves the innermost loop."""


@dataclass(frozen=True)
class Continue:
    """Starts the innermost loop's next iteration."""


@dataclass(frozen=True)
class Return:
    """Ends the work-item."""


@dataclass(frozen=True)
class Block:
    """Statements that can be left early, such as the body of a helper with several returns."""

    name: str
    body: Body


@dataclass(frozen=True)
class Sample(Block):
    """A block that only sets `results`: the bilinear blend of each of an image's channels.

    At a point within the image, a texture may give them instead. The body mentions `row`, `column`
    and the array, so all that holds for it as a plain block holds for that too.
    """

    array: Array
    row: Expression
    column: Expression
    results: tuple[Variable, ...]


@dataclass(frozen=True)
class Leave:
    """Jumps, out of any loops, to the end of the enclosing `Block` that has this name."""

    name: str


Jump = Break | Continue | Return | Leave
Statement = Assign | Store | Atomic | Barrier | Fail | If | For | While | Block | Jump
Body = tuple[Statement, ...]


@dataclass(eq=False)
class Program:
    """A whole kernel: the `contract.Specialisation`. Nothing changes it once it is made."""

    name: str
    """The user's name, for messages."""
    symbol: str
    """A C identifier made from it, for the entry point."""
    parameters: tuple[str, ...]
    """The user's names, by position, for messages."""
    types: tuple[ArgumentType, ...]
    rank: int
    doubles: bool
    uses_groups: bool
    static_local_bytes: int
    """The `hm.local` arrays, each rounded up to 16 bytes."""
    arrays: tuple[Array, ...]
    """One for each `ArrayType`, used or not, by ascending position; then the declared ones."""
    arguments: tuple[Argument, ...]
    """Each distinct `Argument` in the body."""
    variables: tuple[Variable, ...]
    """Each variable in the body, loop counters included."""
    body: Body
    line: Line
    """The `def`."""
    check_bounds: bool = True
    fast_math: bool = False
    warnings: tuple[tuple[str, Line], ...] = ()
    """What is legal in it, but probably wrong."""
    names: tuple[tuple[str, str], ...] = ()
    """The user's variables, each with its types in words."""


def convert(dtype: DType, value: Scalar) -> np.generic:
    """A checked scalar argument's value for one launch. As in NumPy, a float rounds."""
    # In a context of its own, an interrupt cannot leave NumPy's error state changed.
    return copy_context().run(_quietly_converted, dtype, value)


def _quietly_converted(dtype: DType, value: Scalar) -> np.generic:
    with np.errstate(over="ignore"):
        converted: np.generic = dtype.type(value)
    return converted


def check_scalars(program: Program, scalars: Mapping[int, Any]) -> None:
    """Raise `OverflowError` for a Python int that one of its uses cannot hold, as NumPy does."""
    for argument in program.arguments:
        if isinstance(value := scalars[argument.position], int | Int):
            integer(program, argument, value)


def integer(program: Program, argument: Argument, value: Any) -> int:
    """An integer or bool argument as an int, which stays traced if it is. It must fit its use."""
    number = cast(int, value) if isinstance(value, Int) else int(value)
    least, most = LIMITS.get(argument.dtype) or (-_FINITE, _FINITE)
    if not (LIMITS[INT64][0] if argument.wraps else least) <= number <= most:
        shown = number if abs(value_of(number)) < 10**40 else "a huge int"
        raise OverflowError(
            f"kernel `{program.name}` uses `{program.parameters[argument.position]}` as "
            f"{argument.dtype}, which cannot hold {shown}. Pass a NumPy scalar of a wider type."
        )
    return number % (1 << 64) if argument.wraps else number


Node = Expression | Element | Statement


def children(node: Node) -> tuple[Node, ...]:
    """The nodes directly under one, in the order of evaluation. Assigned variables are left out."""
    match node:
        case Operation():
            return node.operands
        case Cast() | Assign() | Collective():
            return (node.value,)
        case Load():
            return (node.element,)
        case Element():
            return (*node.indices, *(subscript.position for subscript in node.inner))
        case Select():
            return (node.condition, node.then, node.otherwise)
        case Atomic(expected=expected) if expected is not None:
            return (expected, node.value, node.element)
        case Store() | Atomic():
            return (node.value, node.element)
        case Fail():
            return node.values
        case If():
            return (node.condition, *node.then, *node.otherwise)
        case For():
            return (node.start, node.stop, node.step, *node.body)
        case While():
            return (node.condition, *node.body)
        case Block():
            return node.body
        case Variable() | Constant() | Argument() | Coordinate() | Length():
            return ()
        case Barrier() | Break() | Continue() | Return() | Leave():
            return ()
        case _:
            assert_never(node)


def walk(*nodes: Node) -> Iterator[Node]:
    """These nodes and all under them, each parent before its children."""
    stack = list(reversed(nodes))
    while stack:
        node = stack.pop()
        yield node
        stack.extend(reversed(children(node)))
