"""What buffers and allocations share: shape, views, comparisons, and access."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator
from math import prod
from numbers import Number
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import DTypeLike

from hetmem._api.accessor import Accessor
from hetmem._api.handle import Handle, engine_of
from hetmem._execute import access, copying, views
from hetmem._execute.arrays import plain
from hetmem._execute.submit import not_at_home
from hetmem._memory.operand import Operand
from hetmem._memory.storage import Storage
from hetmem._options import Mode, Placement, check_option

_new = object.__new__


class View:
    """Some or all of a storage."""

    __hetmem__: Operand
    _base: Any = None
    """The view that it was first made from, if any. Collecting that closes the storage."""

    @property
    def _storage(self) -> Storage:
        assert self.__hetmem__.storage is not None
        return self.__hetmem__.storage

    def _check_cpu_access(self, mode: Mode) -> None:
        """Raise if the host may not touch the memory so."""

    @property
    def shape(self) -> tuple[int, ...]:
        shape: tuple[int, ...] = self.__hetmem__.shape
        return shape

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self.__hetmem__.dtype
        return dtype

    @property
    def ndim(self) -> int:
        return len(self.__hetmem__.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.__hetmem__.nbytes

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a 0-d array")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        if not self.shape:
            raise TypeError("iteration over a 0-d array. Read its element with [()].")
        return map(self.__getitem__, range(len(self)))

    def __int__(self) -> int:
        return int(self._scalar())

    def __float__(self) -> float:
        return float(self._scalar())

    def __complex__(self) -> complex:
        return complex(self._scalar())

    def _scalar(self) -> Any:
        if self.shape:
            raise TypeError(f"only a 0-d array is a number, and this has shape {self.shape}")
        return self[()]

    def access(
        self,
        mode: Mode = "read_write",
        on: Handle | None = None,
        placement: Placement = "auto",
    ) -> Accessor:
        """Declare a use, on the host or on an accelerator."""
        check_option("mode", mode, Mode)
        check_option("placement", placement, Placement)
        self._storage.check_open()
        self._storage.reusable = False
        engine = None if on is None else engine_of(on)
        if engine is not None and self._storage.home not in (None, engine):
            raise not_at_home(self._storage, engine)
        return Accessor(self, mode, engine, placement, self._check_cpu_access)

    def __getitem__(self, key: Any) -> Any:
        """One element, read on the host; or a view, which moves nothing."""
        operand, is_element = views.select(self.__hetmem__, key)
        if is_element:
            self._check_cpu_access("read")
            return copying.read(operand)
        return self._view_of(operand)

    def _view_of(self, operand: Operand) -> Self:
        view, base = _new(type(self)), self if self._base is None else self._base
        view.__dict__ = {**self.__dict__, "__hetmem__": operand, "_base": base}
        return view

    @property
    def T(self) -> Self:
        return self.transpose()

    def transpose(self, *axes: Any) -> Self:
        """A view with the axes in this order, or with none given reversed."""
        if _is_called_by_numpy():
            return np.asarray(self).transpose(*axes)  # type: ignore[return-value]
        return self._view_of(views.transpose(self.__hetmem__, axes))

    def reshape(self, *shape: Any, order: Literal["C", "F", "A"] = "C") -> Self:
        """A view of another shape. Raises `ValueError` where NumPy would copy."""
        if _is_called_by_numpy():
            return np.asarray(self).reshape(*shape, order=order)  # type: ignore[return-value]
        return self._view_of(views.reshape(self.__hetmem__, shape, order))

    def ravel(self, order: Literal["C", "F", "A", "K"] = "C") -> Self:
        """A contiguous view with one axis. Raises `ValueError` where NumPy would copy."""
        return self._view_of(views.ravel(self.__hetmem__, order))

    def view(self, dtype: DTypeLike | None = None) -> Self:
        """The same bytes as another dtype. One of another size changes the last axis."""
        return self._view_of(views.retype(self.__hetmem__, self.dtype if dtype is None else dtype))

    def __bool__(self) -> bool:
        """The truth of the only element, or else whether the first axis has any length."""
        return bool(self._only_element() if self.size == 1 else len(self))

    def __eq__(self, other: object) -> Any:
        return self._compare(operator.eq, other)

    def __ne__(self, other: object) -> Any:
        return self._compare(operator.ne, other)

    def __lt__(self, other: object) -> Any:
        return self._compare(operator.lt, other)

    def __le__(self, other: object) -> Any:
        return self._compare(operator.le, other)

    def __gt__(self, other: object) -> Any:
        return self._compare(operator.gt, other)

    def __ge__(self, other: object) -> Any:
        return self._compare(operator.ge, other)

    __hash__ = object.__hash__

    def _compare(self, relation: Callable[[Any, Any], Any], other: object) -> Any:
        if isinstance(other, Number | np.bool_) and self.size == 1:
            return relation(self._only_element(), other)
        return NotImplemented

    def _only_element(self) -> np.ndarray[Any, Any]:
        """As an array of this shape. It is read as an element is, so that the data stays put."""
        return np.full(self.shape, self[(0,) * self.ndim], self.dtype)

    def __setitem__(self, key: Any, value: Any) -> None:
        view, _ = views.select(self.__hetmem__, key)
        self._check_cpu_access("write")
        view.check_writable("this buffer")
        # Whatever can fail does so before the old contents are given up.
        value = np.array(value) if isinstance(value, View) else value
        if isinstance(value, np.ndarray):
            access.make_current(plain(value))
        if not (type(value) is np.ndarray and value.dtype == view.dtype):
            converted = np.zeros(np.shape(np.asarray(value, view.dtype)), view.dtype)
            converted[...] = value
            value = converted
        while value.ndim > len(view.shape) and len(value) == 1:
            value = value[0, ...]
        value = np.broadcast_to(value, view.shape)
        mode: Mode = "discard_write" if view.dtype.names is None else "write"
        access.use(view, mode, lambda array: array.__setitem__(..., value))

    def __array__(
        self, dtype: DTypeLike | None = None, copy: bool | None = None
    ) -> np.ndarray[Any, Any]:
        converts = dtype is not None and np.dtype(dtype) != self.dtype
        if copy is False and converts:
            raise ValueError(f"converting {self.dtype} to {dtype} needs a copy")
        if not (copy or converts):
            return self._as_array()
        self._check_cpu_access("read")
        result: np.ndarray[Any, Any] = access.use(
            self.__hetmem__, "read", lambda array: np.array(array, dtype)
        )
        return result

    def _as_array(self) -> np.ndarray[Any, Any]:
        raise NotImplementedError

    def _describe(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def _is_called_by_numpy() -> bool:
    """`np.reshape` and `np.transpose` call the methods of those names, and are to give ndarrays."""
    caller: str = sys._getframe(2).f_globals.get("__name__", "")  # noqa: SLF001
    return caller.startswith("numpy.")
