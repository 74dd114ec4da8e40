"""The records through which the runtime talks to the kernel compiler.

A launch goes `PythonForm.specialise` -> `analysis.analyse` -> `emit.generate` -> `Code.encode`.
Positions count a kernel's arguments from 0, leaving out the index.

Extents, shapes, offsets, strides, origins and integer or bool scalars may be `symbolic.Int`s, and
other scalars `symbolic.Opaque`. Of the results, only halos, rates, grids and fields are traced.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from hetmem._errors import KernelError
from hetmem.backend import Source, Triple

Shape = tuple[int, ...]
Scalar = bool | int | float | complex | np.generic

Check = tuple[int, int]
"""The `id` of an `ir.Element` and one of its axes; or that of an `ir.Fail`, and 0."""

REPORT_BYTES = 64
SCRATCH_BYTES = 4 << 20
"""The most device memory that one launch takes for its reductions' partial results."""


class ArrayType(NamedTuple):
    """An array argument. The dtype is as the user gave it, in either byte order."""

    dtype: np.dtype[Any]
    ndim: int
    space: Literal["global", "constant", "local"] = "global"
    """`constant` is read-only; `local` is an `hm.Local` argument."""


class ScalarType(NamedTuple):
    """A scalar argument. A Python number is weak: bool, int64, float64 or complex128."""

    dtype: np.dtype[Any]
    weak: bool


class Alias(NamedTuple):
    """The same view as an earlier argument: both names mean one array."""

    position: int


ArgumentType = ArrayType | ScalarType | Alias


class Specialisation(Protocol):
    """A kernel typed for one rank, one set of argument types, and a device with doubles or not."""

    name: str
    parameters: tuple[str, ...]
    types: tuple[ArgumentType, ...]
    uses_groups: bool
    """Whether it uses work-group functions, barriers or local memory, and so needs `group`."""
    static_local_bytes: int


@dataclass(frozen=True)
class Usage:
    """What one launch does with one array. Only `touches` and `sequential` are estimates."""

    reads: bool
    """Whether the old contents may be read, by a load or an atomic."""
    writes: bool
    atomic: bool
    overwrites: bool
    """Whether every byte is surely written, with none of the old contents read."""
    halo: tuple[int, int] | None
    """(low, high) if the item whose index starts with i touches only the rows
    (rate * i + d) mod their number, for low <= d <= high. None if the accesses do not follow the
    index."""
    touches: float | None
    """Element loads and stores over the whole launch, or None if that depends on the data."""
    sequential: bool
    """Whether neighbouring items touch the same element, or neighbours along the last axis."""
    wraps: bool = True
    """With a halo: False if no access needs the `mod`, as under a guard or a clamp."""
    axis: int = 0
    """With a halo: the axis whose positions are the rows."""
    rate: int = 1


@dataclass(frozen=True)
class Analysis:
    usages: Mapping[int, Usage]
    """By position, for each global or constant array that is not an `Alias`."""
    operations: float | None
    """Roughly how many arithmetic operations the launch does, or None if the data decides."""
    depends_on: frozenset[int]
    """The scalar arguments whose values this analysis, or generated code, may rely on. The
    same for every launch of a specialisation."""
    checks: frozenset[Check] = field(default=frozenset(), compare=False)
    """Those that are left to the kernel, since they may or may not pass."""
    fault: str | None = field(default=None, compare=False)
    """The message of a fault that the launch is sure to meet."""
    obstacles: Mapping[int, Any] = field(default_factory=dict, compare=False)
    """For an array with no halo: the `ir.Line` of a first subscript that prevents one."""
    reductions: tuple[Any, ...] = field(default=(), compare=False)
    """Each is an `analysis.reductions.Reduction`."""
    warnings: tuple[tuple[str, Any], ...] = field(default=(), compare=False)
    """The words and the `ir.Line` of each update that work-items probably race for."""


class ArrayLayout(NamedTuple):
    """Where an array's elements lie in the block that is passed for it, in bytes.

    Element (r, c) is at `offset + r * strides[0] + c * strides[1]`, from a pointer aligned to
    `alignment`. Any of these may be negative, zero or misaligned for the dtype. When the block
    holds only some rows, `shape` is still the whole array's, and `origin` is the row at `offset`:
    on `axis`, r stands for `(r - origin) % shape[axis]`. Only the rows that the launch touches are
    in the block.
    """

    offset: int
    strides: Shape
    origin: int | None = None
    alignment: int = 64
    axis: int = 0
    wraps: bool = True
    """False if no row before `origin` is touched."""


@dataclass(frozen=True, kw_only=True)
class Call:
    """One launch, before its data is placed."""

    extent: Shape
    group: Shape | None
    """As the user gave it, in the extent's axis order. It divides the extent."""
    shapes: Mapping[int, Shape]
    """By position, for each `ArrayType`."""
    scalars: Mapping[int, Scalar]
    report: Any = 0
    """Where its report lies in the block of reports, and its lock in the block of locks."""
    tiling: Any = None
    """An `emit.tiling.Tiling`, if it has reductions and is compiled."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """What else decides the code of a launch."""

    layouts: Mapping[int, ArrayLayout]
    """By position, for each global or constant array. For a streamed launch, the first chunk's:
    later chunks differ only in `origin`, and in `offset` by a multiple of 64."""
    spilled: frozenset[int] = frozenset()
    """Constant arrays that lie in global memory after all."""
    textures: frozenset[int] = frozenset()
    """Images that the device can take as textures, if their layouts allow."""
    checks: frozenset[Check] = frozenset()
    reductions: tuple[Any, ...] = ()
    checked: bool = False
    """Whether to make every check, and in the interpreter, to look for races too."""
    written: Mapping[int, np.ndarray[Any, Any]] = field(default_factory=dict)
    """In checked mode, for arrays that may hold memory never written: a bool array of the same
    shape. The interpreter reports a load where it is False, and sets it at each store."""
    pace: int = 0
    """If not 0, a hint to run only about this many work-items at a time."""


class Code(Protocol):
    """A kernel ready for `Device.compile`. Equal sources are one object, whatever the launch.

    Its arguments are: a `Span` at offset 0 for each position in `Options.layouts`, ascending;
    `LocalBytes` if `local_bytes` is not 0; a `Texture` for each position in `textures`; if
    `reports_faults`, the block of reports and that of locks, each with REPORT_BYTES zeros at
    `Call.report`; the scratch memory if it has a `combiner`; and last the `bytes` from `encode`.
    """

    source: Source
    reports_faults: bool
    textures: tuple[int, ...]
    left_to_combiner: frozenset[int]
    """The positions of the arrays that only its `combiner` touches."""

    @property
    def combiner(self) -> Code | None:
        """What takes its partial results from the scratch memory to their arrays, if it has any.

        Of the arrays, the combiner is given only those that `Scheme.targets` lists.
        """

    @property
    def encode(self) -> Callable[..., bytes]:
        """Takes the `fields`, with plain numbers in them, as its arguments."""

    def local_bytes(self, call: Call) -> int:
        """The size of the one block that holds all `hm.Local` arguments."""

    def grid(self, call: Call, rows: int, max_group_size: int) -> tuple[Triple, Triple]:
        """The groups and the group, within the device's limits, that cover `rows` first indices."""

    def fields(
        self, call: Call, first: int, rows: int, layouts: Mapping[int, ArrayLayout]
    ) -> tuple[Any, ...]:
        """The values for running the items whose index starts in `range(first, first + rows)`.

        With a `group`, both are multiples of its first part. Indices, `hm.group_id` and
        `hm.num_groups` are those of the whole extent. Scalars outside `depends_on` may differ
        from those that the code was generated for. All must pass `ir.check_scalars`.
        """

    def fault(self, report: bytes) -> KernelError | None:
        """What a finished launch left in its report, as an error with the user's line."""
