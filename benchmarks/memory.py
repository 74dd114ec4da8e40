"""The parts of the memory model: transfers, allocation, alignment and the kernel's own spaces."""

from __future__ import annotations

from .harness.grid import KINDS, grid, nbytes
from .harness.table import Scenario, Table, tracks

_GRID = grid()
_LARGEST = _GRID.sizes[-1:]
_ARRAYS = tuple(data for data in _GRID.data if data != "resident") or ("pageable",)


class Transfer(Scenario):
    """`Queue.copy` between an ndarray and an allocation of each kind."""

    scenario = "transfer"
    version = "1"
    params = (_GRID.accelerators, ("upload", "download"), KINDS, _ARRAYS, _LARGEST)
    param_names = ("accelerator", "direction", "kind", "data", "size")

    def setup_cache(self) -> Table:
        return self.measure()

    @tracks("seconds/GB")
    def track_time_per_gb(self, table: Table, *key: str) -> object:
        return table[key].seconds(per=nbytes(key[-1]) / 1e9)


class Allocation(Scenario):
    """One allocation, from the pool or, with the pool emptied, from the driver."""

    scenario = "allocation"
    version = "1"
    params = (_GRID.accelerators, ("pool", "driver"), KINDS, ("1MiB",))
    param_names = ("accelerator", "source", "kind", "size")

    def setup_cache(self) -> Table:
        return self.measure()

    @tracks("seconds")
    def track_time(self, table: Table, *key: str) -> object:
        return table[key].seconds()


class Alignment(Scenario):
    """y = 2x + 1 on pageable arrays that start on a page, or four bytes after one."""

    scenario = "alignment"
    version = "1"
    params = (_GRID.accelerators, ("aligned", "unaligned"), ("copy", "zero_copy"), _LARGEST)
    param_names = ("accelerator", "pointer", "placement", "size")

    def setup_cache(self) -> Table:
        return self.measure()

    @tracks("seconds")
    def track_time(self, table: Table, *key: str) -> object:
        return table[key].seconds()


class Space(Scenario):
    """One filter, all in global memory, with its taps in constant, or its window in local."""

    scenario = "spaces"
    version = "1"
    params = (_GRID.accelerators, ("global", "constant", "local"), _GRID.sizes)
    param_names = ("accelerator", "space", "size")

    def setup_cache(self) -> Table:
        return self.measure()

    @tracks("seconds")
    def track_time(self, table: Table, *key: str) -> object:
        return table[key].seconds()
