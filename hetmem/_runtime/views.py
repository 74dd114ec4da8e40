"""What buffers and allocations share: shape, indexing, and access."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import DTypeLike

from hetmem._errors import AccessError
from hetmem._memory.layout import Layout, as_ndarray, region_of
from hetmem._memory.tasks import accessors
from hetmem._options import Mode, Placement, check_option, check_rank
from hetmem._runtime import checking, residency
from hetmem._runtime.accessor import Accessor
from hetmem._runtime.engine import Engine
from hetmem._runtime.job import Job
from hetmem._runtime.lifetime import Lease
from hetmem._runtime.operands import Operand, plain
from hetmem._runtime.storage import Storage
from hetmem._transfer.host import layout_of

if TYPE_CHECKING:
    from hetmem._runtime.accelerator import Accelerator


class View:
    """Some or all of a storage."""

    _lease: Lease
    _storage: Storage
    _layout: Layout
    _key: str
    """Equal for identical views. A string, because it remembers its hash."""

    def _attach(self, storage: Storage) -> None:
        checking.watch(storage)
        self._lease, self._storage = Lease(storage), storage
        self._point(storage.layout)

    def _point(self, layout: Layout) -> None:
        self._layout = layout
        kind = layout.dtype if layout.dtype.names else layout.dtype.str
        self._key = (
            f"{self._storage.serial} {layout.address} {layout.shape} {layout.strides} {kind}"
        )

    def _operand(self) -> Operand:
        storage = self._storage
        storage.check_open()
        region = storage.region if self._layout is storage.layout else region_of(self._layout)
        return Operand(self._layout, region, storage.writable, None, storage)

    def _check_cpu_access(self, mode: Mode) -> None:
        """Raise if the host may not touch the memory so."""

    def _check_engine(self, engine: Engine) -> None:
        """Raise if this accelerator's kernels may not use the memory."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._layout.dtype

    @property
    def ndim(self) -> int:
        return len(self._layout.shape)

    @property
    def nbytes(self) -> int:
        return self._layout.nbytes

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a 0-d array")
        return self.shape[0]

    def access(
        self,
        mode: Mode = "read_write",
        on: Accelerator | None = None,
        placement: Placement = "auto",
    ) -> Accessor:
        """Declare a use, on the host or on an accelerator."""
        check_option("mode", mode, Mode)
        check_option("placement", placement, Placement)
        self._storage.check_open()
        engine = None if on is None else engine_of(on)
        if engine is not None:
            self._check_engine(engine)
        return Accessor(self, mode, engine, placement)

    def __getitem__(self, key: Any) -> Any:
        """One element, read on the host; or a view, which moves nothing."""
        view, is_element = self._select(key)
        if not is_element:
            return view
        with view.access("read") as array:
            element = array.copy()
        element.flags.writeable = False  # `b[3]["mass"] = 1` would change only this copy
        return element[()]

    def __setitem__(self, key: Any, value: Any) -> None:
        view, _ = self._select(key)
        view._check_cpu_access("write")
        # Whatever can fail does so before the old contents are given up.
        value = np.array(value) if isinstance(value, View) else value
        if isinstance(value, np.ndarray):
            _make_current(plain(value))
        if not (type(value) is np.ndarray and value.dtype == view.dtype):
            converted = np.zeros(np.shape(np.asarray(value, view.dtype)), view.dtype)
            converted[...] = value
            value = converted
        while value.ndim > view.ndim and len(value) == 1:
            value = value[0, ...]
        value = np.broadcast_to(value, view.shape)
        with view.access("discard_write" if view.dtype.names is None else "write") as array:
            array[...] = value

    def _select(self, key: Any) -> tuple[Self, bool]:
        self._storage.check_open()
        parts = [_basic(part) for part in (key if isinstance(key, tuple) else (key,))]
        is_element = len(parts) == self.ndim and all(type(part) is int for part in parts)
        if isinstance(key, str):
            chosen = as_ndarray(self._layout)[key]
        else:
            chosen = as_ndarray(self._layout)[(*parts, ...) if Ellipsis not in parts else (*parts,)]
        check_rank(chosen.ndim)
        view = object.__new__(type(self))
        view.__dict__.update(self.__dict__)
        view._point(layout_of(chosen))
        return view, is_element

    def __array__(
        self, dtype: DTypeLike | None = None, copy: bool | None = None
    ) -> np.ndarray[Any, Any]:
        converts = dtype is not None and np.dtype(dtype) != self.dtype
        if copy is False and converts:
            raise ValueError(f"converting {self.dtype} to {dtype} needs a copy")
        if not (copy or converts):
            return self._as_array()
        with self.access("read") as array:
            return np.array(array, dtype)

    def _as_array(self) -> np.ndarray[Any, Any]:
        raise NotImplementedError

    def _describe(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def _make_current(operand: Operand) -> None:
    """Bring home a live buffer's newer copy of a plain array that is about to be read."""
    if operand.tracked:
        job = Job(blocking=True)
        job.use(operand, reads=True, writes=False)
        try:
            job.run(lambda job: residency.fetch(job, operand, "the host reads it"))
        except AccessError:
            if not accessors:  # otherwise it is the array of the caller's own open accessor
                raise


def _basic(part: Any) -> Any:
    if part is None or part is Ellipsis or isinstance(part, slice | str):
        return part
    if not isinstance(part, bool | np.bool_) and np.ndim(part) == 0 and hasattr(part, "__index__"):
        return operator.index(part)
    raise TypeError(
        f"an index must be ints, slices, ... or None, not {type(part).__name__}. For a mask or a "
        "list of indices, index the ndarray that access() gives."
    )


def engine_of(accelerator: Any) -> Engine:
    engine = getattr(accelerator, "_engine", None)
    if not isinstance(engine, Engine) or not hasattr(accelerator, "allocate"):
        raise TypeError(f"expected an Accelerator, as from hm.accelerator(), not {accelerator!r}")
    return engine
