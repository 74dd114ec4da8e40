"""What the compiler recognises among the outside names of a kernel."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

from hetmem._errors import KernelError

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


class Launched:
    """The base of `Kernel`: a function that neither Python nor another kernel can call."""

    __name__: str

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            f"a kernel is launched, not called: queue.parallel_for(extent, {self.__name__}, ...)"
        )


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
