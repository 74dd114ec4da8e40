"""An array that kernels sample between its pixels."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from hetmem._errors import KernelError
from hetmem._execute.host_arrays import host_array, is_on_a_device
from hetmem._kernel.intrinsics import Sampled
from hetmem._memory.operand import Operand

_FILTERS = ("linear", "nearest")
_ADDRESSES = ("clamp", "wrap", "mirror", "zero")
_LONGEST_SIDE = 1 << 24
"""Beyond it, a float32 cannot name each pixel."""


class Image(Sampled):
    """A read-only argument over a 2-D array, or a 3-D one with 1 to 4 channels last.

    It copies nothing: a launch sees the array or buffer as it is then. `filter` is "linear" or
    "nearest". `address` says what lies beyond the edge: "clamp", "wrap", "mirror" or "zero".
    `exact=False` lets a device's texture unit do the linear filter, with coarser weights.
    """

    def __init__(
        self,
        data: Any,
        filter: Literal["linear", "nearest"] = "linear",
        address: Literal["clamp", "wrap", "mirror", "zero"] = "clamp",
        exact: bool = True,
    ) -> None:
        self._filter = _one_of(_FILTERS, filter, "filter")
        self._address = _one_of(_ADDRESSES, address, "address")
        if not isinstance(exact, int | np.bool_) or exact not in (True, False):
            raise TypeError(f"exact is True or False, not {exact!r}")
        self._precision = "exact" if exact else "approximate"
        seen = getattr(data, "__hetmem__", None)
        if not isinstance(seen, Operand):
            seen = data = data if is_on_a_device(data) else host_array(data, "an image's data")
        self._data, self._shape = data, tuple(seen.shape)
        _check_shape(self._shape)
        # Another library's own kind of dtype is checked at launch.
        if isinstance(seen.dtype, np.dtype) and seen.dtype.kind not in "biuf":
            raise TypeError(
                f"an image holds real numbers, not {seen.dtype}. Pass one part or field of it."
            )

    def sample(self, row: Any, column: Any) -> Any:
        """In a kernel: the float32 at this point, or a tuple of them for 3-D data.

        Whole coordinates are the centres of pixels.
        """
        raise KernelError("image.sample has a meaning only inside a kernel that a queue launches")

    def __reduce__(self) -> tuple[Any, ...]:
        return Image, (self._data, self._filter, self._address, self._precision == "exact")

    def __repr__(self) -> str:
        settings = f"{self._filter}, {self._address}, {self._precision}"
        return f"<hetmem.Image {list(self._shape)}, {settings}>"


Image.__module__ = "hetmem"  # so that pickles hold only the public name


def _one_of(choices: tuple[str, ...], value: object, name: str) -> str:
    if not (isinstance(value, str) and value in choices):
        raise ValueError(f"{name} is one of {', '.join(map(repr, choices))}, not {value!r}")
    return choices[choices.index(value)]


def _check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2 and not (len(shape) == 3 and 1 <= shape[2] <= 4):
        raise ValueError(
            f"an image is (rows, columns) or (rows, columns, 1 to 4 channels), not {shape}. "
            "Pass a view of that shape, as from np.moveaxis(a, 0, -1) or a[None, :]."
        )
    if not all(1 <= side <= _LONGEST_SIDE for side in shape[:2]):
        raise ValueError(
            f"an image has from 1 to {_LONGEST_SIDE:,} rows and columns, and this one is {shape}"
        )
