"""What the compiler recognises among the outside names of a kernel."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex

from hetmem._errors import KernelError
from hetmem._kernel.philox import Generator

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


class Launched:
    """The base of `Kernel`: a function that neither Python nor another kernel can call."""

    __name__: str

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            f"a kernel is launched, not called: queue.parallel_for(extent, {self.__name__}, ...)"
        )


class Sampled:
    """The base of `Image`. A kernel is given these four, which never change."""

    _data: Any
    _filter: str
    _address: str
    _precision: str


def _outside(name: str) -> KernelError:
    return KernelError(f"hm.{name} has a meaning only inside a kernel that a queue launches")


def local_id(d: int = 0) -> int:
    """This work-item's place in its group, along axis `d` of the extent."""
    raise _outside("local_id")


def group_id(d: int = 0) -> int:
    """This work-group's place among the groups, along axis `d` of the extent."""
    raise _outside("group_id")


def group_size(d: int = 0) -> int:
    """How many work-items a group has along axis `d` of the extent."""
    raise _outside("group_size")


def num_groups(d: int = 0) -> int:
    """How many work-groups there are along axis `d` of the extent."""
    raise _outside("num_groups")


def barrier() -> None:
    """Wait for the whole work-group. What it wrote before is then visible to all of it."""
    raise _outside("barrier")


def local(shape: int | tuple[int, ...], dtype: DTypeLike) -> Any:
    """An uninitialised array of constant shape, shared by one work-group."""
    raise _outside("local")


def private(shape: int | tuple[int, ...], dtype: DTypeLike) -> Any:
    """A small uninitialised array of constant shape, for one work-item."""
    raise _outside("private")


def atomic_add(x: Any, index: Any, v: Any) -> Any:
    """Add `v` to `x[index]` in one step, and return the old value."""
    raise _outside("atomic_add")


def atomic_min(x: Any, index: Any, v: Any) -> Any:
    """Lower `x[index]` to `v` in one step, keeping NaN, and return the old value."""
    raise _outside("atomic_min")


def atomic_max(x: Any, index: Any, v: Any) -> Any:
    """Raise `x[index]` to `v` in one step, keeping NaN, and return the old value."""
    raise _outside("atomic_max")


def atomic_and(x: Any, index: Any, v: Any) -> Any:
    """Do `x[index] &= v` in one step, and return the old value."""
    raise _outside("atomic_and")


def atomic_or(x: Any, index: Any, v: Any) -> Any:
    """Do `x[index] |= v` in one step, and return the old value."""
    raise _outside("atomic_or")


def atomic_xor(x: Any, index: Any, v: Any) -> Any:
    """Do `x[index] ^= v` in one step, and return the old value."""
    raise _outside("atomic_xor")


def atomic_exchange(x: Any, index: Any, v: Any) -> Any:
    """Store `v` in `x[index]` and return the old value, in one step."""
    raise _outside("atomic_exchange")


def atomic_cas(x: Any, index: Any, expected: Any, v: Any) -> Any:
    """Store `v` in `x[index]` if that has the bits of `expected`, and return the old value."""
    raise _outside("atomic_cas")


def group_sum(v: Any) -> Any:
    """The sum of `v` over the work-group, all of whose items must call it."""
    raise _outside("group_sum")


def group_min(v: Any) -> Any:
    """The least `v` in the work-group, all of whose items must call it. It keeps NaN."""
    raise _outside("group_min")


def group_max(v: Any) -> Any:
    """The greatest `v` in the work-group, all of whose items must call it. It keeps NaN."""
    raise _outside("group_max")


def group_cumsum(v: Any) -> Any:
    """The sum of `v` over this item and those before it in its group, all of which must call it."""
    raise _outside("group_cumsum")


def rng(seed: SupportsIndex, stream: SupportsIndex | tuple[Any, ...]) -> Generator:
    """A Philox4x32-10 generator, which draws the same numbers in a kernel and in plain Python.

    Give each work-item a `stream` of its own, such as its index. It has `random(dtype)`,
    `standard_normal(dtype)` and `integers(low, high)`.
    """
    return Generator(seed, stream)
