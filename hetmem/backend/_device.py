"""The driver operations that a plugin implements, and the contract of each.

Threads: any method may be called from any thread, and several at once, except that one stream is
given one command at a time. A method that blocks releases the GIL.

Ownership: hetmem keeps all memory, host memory included, alive until the commands that use it
have finished. It checks bounds, and never asks for zero bytes or an empty launch.

Errors: raise `OutOfMemoryError`, `KernelError` (with the compiler's log), `UnsupportedError` or
`DeviceError`. Any other exception reaches the user as a `DeviceError`.

Interrupts: a signal handler can raise in any method. Let that exception pass, which `is_interrupt`
tells from a driver's. A later fence must still cover every command that reached the driver.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from hetmem._errors import UnsupportedError
from hetmem.backend._records import (
    Argument,
    DeviceArray,
    DeviceInfo,
    Location,
    Memory,
    MemoryKind,
    Source,
    Triple,
)


class Fence(ABC):
    """A point in a stream. It is reached when every earlier command there has ended."""

    @abstractmethod
    def done(self) -> bool:
        """Whether `wait` would return, or raise, at once. Never blocks and never raises."""

    @abstractmethod
    def wait(self) -> None:
        """Block until the fence is reached and its commands' writes are visible to the host.

        Raises, on every call, the error of a command between the previous fence and this one.
        """


class Program(ABC):
    """A compiled kernel.

    Attributes:
        max_group_size: The most work-items in a group of this kernel, from 1 to
            `limits.group_size`. It must be set. hetmem keeps its own groups within it, and refuses
            a user's larger one.
        binary: What to cache on disk and hand to a later `compile`, if the driver offers that.
    """

    max_group_size: int
    binary: bytes | None = None

    @abstractmethod
    def bind(self, groups: Triple, group: Triple, arguments: Sequence[Argument]) -> Any:
        """Prepare a launch of `groups` work-groups of `group` items, fastest axis first.

        The result is passed to `Stream.launch` any number of times, on any stream of the
        device and on several at once, so do here all the work that can be done once. It may be
        kept after its blocks are freed, and must not keep their memory.
        """


class Stream(ABC):
    """Commands that run in order. Each method queues one, and should return without waiting.

    A failed command does not stop the later ones. Different streams may run side by side.
    """

    @abstractmethod
    def copy(self, source: Location, target: Location, nbytes: int) -> None:
        """Copy bytes. At least one end is a `Span`, and the ends do not overlap."""

    @abstractmethod
    def launch(self, bound: Any) -> None:
        """Run what `Program.bind` prepared."""

    @abstractmethod
    def fence(self) -> Fence:
        """Mark this point, and make sure that the commands before it start unprompted."""

    @abstractmethod
    def wait_for(self, fence: Fence) -> None:
        """Hold later commands until a fence of another stream of this device is reached.

        That fence's failure is not this stream's.
        """

    def copy_rectangle(
        self,
        source: Location,
        source_pitch: int,
        target: Location,
        target_pitch: int,
        width: int,
        rows: int,
    ) -> None:
        """Optional: copy `rows` runs of `width` bytes, each end stepping by its pitch.

        Pitches are at least `width`, and below 2**31.
        """
        raise UnsupportedError("this device does not copy rectangles")

    def follow(self, foreign: object) -> bool | None:
        """Hold later commands until other libraries' queued work on `foreign` has ended.

        `foreign` is what `import_array` accepted or `export_array` returned. This may block.
        Return True if it covers their work on every other array too.
        The default suits libraries that are synchronous.
        """
        return None


class Device(ABC):
    """One device of a driver. Creating it should be cheap: start contexts at first use."""

    info: DeviceInfo

    @abstractmethod
    def allocate(self, nbytes: int, kind: MemoryKind, write_combined: bool) -> Memory:
        """Allocate uninitialised memory of one of `info.kinds`. `write_combined` is a hint."""

    @abstractmethod
    def free(self, memory: Memory) -> None:
        """Give back what `allocate` or `share` returned. No command is using it."""

    @abstractmethod
    def compile(self, source: Source, binary: bytes | None) -> Program:
        """Build a kernel.

        `binary` is an earlier `Program.binary` for this source, device and driver, which hetmem
        has checked to be whole. If the driver refuses it, ignore it.
        """

    @abstractmethod
    def create_stream(self) -> Stream:
        """Make a stream. hetmem makes a few, and keeps them."""

    def share(self, address: int, nbytes: int, writable: bool) -> Memory:
        """Optional: let kernels use this host memory in place, until it is passed to `free`.

        Ranges may repeat, overlap or share pages. The block may start before `address`, and its
        device pointer is as aligned as its `Memory.address`. Raises `UnsupportedError`, with the
        reason, for a range that the driver would refuse or silently copy. A range that runs out of
        a shared one may be refused.
        """
        raise UnsupportedError("its driver cannot use host memory that it did not allocate")

    def find_pinned(self, address: int, nbytes: int) -> Memory | None:
        """Optional: describe this host memory, if all of it is pinned and mapped already.

        Kernels use the block in place, and the driver copies it at full speed, with no `share`.
        It starts at `address`, is never passed to `free`, and is used only while the caller holds
        the memory. The result is None for ordinary memory, even while `share` has it registered.
        hetmem asks at every launch on a large array, so None must be quick.
        """
        return None

    def bind_sequence(self, launches: Sequence[Any]) -> Any:
        """Optional: one binding that runs these results of `Program.bind`, each after the last.

        It runs nothing, and may be slow: hetmem asks only for launches that it keeps repeating.
        The result is used as `bind`'s is, and may be dropped while it runs. Raises
        `UnsupportedError` for any that the driver cannot join, which hetmem then launches singly.
        """
        raise UnsupportedError("its driver takes launches one at a time")

    def texture_limit(self, dtype: np.dtype[Any], channels: int) -> tuple[int, int]:
        """Optional: the most rows and columns of a `Texture` with such pixels, or (0, 0).

        `dtype` is uint8, uint16, float16 or float32. The dialect must define `hm_texture` and
        `hm_texture_sample`, and a kernel may take 8 textures.
        """
        return 0, 0

    def import_array(self, foreign: object) -> DeviceArray | None:
        """Optional: describe another library's array on this device, with no copy.

        Returns None for an object of a sort that the driver does not know, and raises
        `UnsupportedError` for one that it knows but cannot reach. hetmem holds `foreign` for as
        long as it uses the result.
        """
        return None

    def export_array(self, array: DeviceArray) -> object:
        """Optional: wrap memory for other libraries, with no copy. Its contents are ready.

        The result, and all that is made from it, holds `array.owner`.
        """
        raise UnsupportedError("its backend does not export memory to other libraries")
