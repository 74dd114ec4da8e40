"""The plain records that cross the line between hetmem and a plugin."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from hetmem.backend._dialect import Dialect

DeviceType = Literal["cpu", "integrated_gpu", "discrete_gpu", "other"]
MemoryKind = Literal["device", "pinned", "host", "shared"]
Parameter = Literal["global", "constant", "local", "texture", "value"]
Triple = tuple[int, int, int]


@dataclass(frozen=True)
class Limits:
    """What the driver allows. All are bytes, but for `group_size`, which counts work-items.

    Attributes:
        memory: All of the device's memory.
        max_allocation: The largest block.
        constant_memory: For the constant arguments of one launch. It may be 0.
        local_memory: For one work-group.
        group_size: The largest work-group. A `Program` may allow less.
    """

    memory: int
    max_allocation: int
    constant_memory: int
    local_memory: int
    group_size: int


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    """What a device is, and what it can do.

    Attributes:
        name: What users see, such as the product's name.
        type: One of "cpu", "integrated_gpu", "discrete_gpu" or "other". It orders the accelerators,
            and sets the default work-groups and the first guess at placement.
        driver: The driver's name and version. With `name`, it keys cached kernels and profiles.
        limits: Its sizes of memory and of work-groups.
        dialect: The C dialect in which kernels arrive, or None to get them as Python callables.
        languages: The `NativeKernel` languages that `compile` accepts.
        kinds: What `allocate` offers. `pinned` is host memory that is quick to copy but that
            kernels cannot use; kernels use `host` and `shared` in place, with no copy hidden in the
            driver.
        shares_host_memory: Whether `Device.share` works.
        copies_rectangles: Whether `Stream.copy_rectangle` works.
        doubles: Whether kernels may use float64.
        subnormals: Whether float32 arithmetic keeps subnormal numbers. float64 arithmetic always
            must.
        wide_atomics: Whether kernels may update 64-bit elements atomically.
        host_atomics: Whether atomics work in host memory: `host` blocks, and what `share` and
            `find_pinned` give. They must work in `device` and `shared` blocks. Without it, give an
            imported array in host memory an `address`.
        alignment: The offset of a `Span` that is a kernel argument is a multiple of this.
        max_groups: The most work-groups in one launch, fastest axis first.
        max_group: The widest work-group on each axis, if that is less than `limits.group_size`.
        shares_all_memory: For a "cpu" that shares, whether that does nothing to the memory.
            `share` is then also asked, once, for the whole address space, mapped or not.
    """

    name: str
    type: DeviceType
    driver: str
    limits: Limits
    dialect: Dialect | None
    languages: frozenset[str] = frozenset()
    kinds: frozenset[MemoryKind] = frozenset({"device"})
    shares_host_memory: bool = False
    copies_rectangles: bool = False
    doubles: bool = True
    subnormals: bool = True
    wide_atomics: bool = True
    host_atomics: bool = True
    alignment: int = 1
    max_groups: Triple = (2**31 - 1, 2**31 - 1, 2**31 - 1)
    max_group: Triple | None = None
    shares_all_memory: bool = False


@dataclass(frozen=True, eq=False)
class Memory:
    """One block that a device can reach, aligned to 64 bytes or more if `allocate` made it.

    Attributes:
        handle: The plugin's own object. hetmem never looks at it.
        nbytes: Its size, which may be more than was asked for.
        address: Where the CPU sees the first byte. None for `device` memory.
    """

    handle: Any
    nbytes: int
    address: int | None = None


class Span(NamedTuple):
    """A position in a block, in bytes."""

    memory: Memory
    offset: int = 0


class LocalBytes(NamedTuple):
    """A kernel argument that asks for this much local memory in each work-group."""

    nbytes: int


class Texture(NamedTuple):
    """A kernel argument that is sampled: dense pixels in C order, which the kernel does not write.

    `start` is in a `device` block, and is aligned for a pixel. A launch must see the bytes that are
    there when it runs.
    """

    start: Span
    rows: int
    columns: int
    channels: int
    dtype: np.dtype[Any]


Location = Span | int
"""One end of a copy: a position in a block, or the address of any host memory."""

Argument = Span | LocalBytes | bytes
"""A kernel argument: a pointer, local memory, or the bytes of a value.

A device that offers textures takes a `Texture` too.
"""


@dataclass(frozen=True, kw_only=True)
class Source:
    """A kernel to compile.

    Attributes:
        name: The entry point: a C identifier.
        language: The dialect's language, one of `DeviceInfo.languages`, or "python".
        parameters: What each argument is: a `Span` (global, constant), `LocalBytes`, a `Texture` or
            `bytes` (value).
        text: The code: text, or bytes for a binary language such as SPIR-V.
        function: For "python": call it with the groups, the group and the arguments, having
            replaced each `Span` by a uint8 ndarray from that position to the end of its block.
        native: True for the user's own code. Otherwise arithmetic must be exact: build with no
            fused multiply-add, and with correctly rounded division and square root where the device
            has them.
    """

    name: str
    language: str
    parameters: tuple[Parameter, ...]
    text: str | bytes = ""
    function: Callable[[Triple, Triple, Sequence[Any]], None] | None = None
    native: bool = False


@dataclass(frozen=True, kw_only=True)
class DeviceArray:
    """A strided array in a block, as it is imported from or exported to another library.

    Attributes:
        start: The element whose indices are all zero.
        shape: In elements.
        strides: In bytes.
        dtype: The type of an element.
        readonly: Whether writes are forbidden.
        owner: What keeps the memory alive. Whoever holds the array must hold this.
        identity: On import, a number for the block's first byte, such that two arrays overlap just
            when their numbered bytes do. A device pointer will do.
    """

    start: Span
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    readonly: bool = False
    owner: object = None
    identity: int = 0
