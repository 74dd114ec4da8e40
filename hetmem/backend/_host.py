"""Host memory as NumPy sees it."""

from __future__ import annotations

from typing import Any

import numpy as np


class _Window:
    __slots__ = ("__array_interface__", "owner")

    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__ = interface
        self.owner = owner


def host_bytes(
    address: int, nbytes: int, *, owner: object = None, writable: bool = True
) -> np.ndarray[Any, np.dtype[np.uint8]]:
    """View host memory as bytes. The view, and every array made from it, holds `owner`."""
    interface = {
        "version": 3,
        "shape": (nbytes,),
        "typestr": "|u1",
        "data": (address, not writable),
    }
    return np.asarray(_Window(interface, owner))
