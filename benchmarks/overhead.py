"""What hetmem itself costs: a launch, the import, and the memory of a process."""

from __future__ import annotations

from .harness.grid import LAUNCHES, grid, identifier, nbytes
from .harness.table import Scenario, Table, tracks

_GRID = grid()


class Launch(Scenario):
    """A tiny launch: on buffers with one wait for many or a wait for each, and on ndarrays."""

    scenario = "launch"
    version = "1"
    params = (_GRID.accelerators, ("queued", "waited", "ndarrays"))
    param_names = ("accelerator", "pattern")

    def setup_cache(self) -> Table:
        return self.measure()

    @tracks("seconds")
    def track_latency(self, table: Table, *key: str) -> object:
        return table[key].seconds(per=LAUNCHES)


class Import:
    version = "1"
    rounds = 1
    repeat = 5

    def timeraw_import(self) -> tuple[str, str]:
        return "import hetmem", "import numpy"


class Footprint:
    """The peak resident memory of a process that makes one round trip. The driver's counts."""

    version = "1"
    timeout = 300
    params = (_GRID.accelerators, _GRID.sizes[-1:])
    param_names = ("accelerator", "size")

    def peakmem_round_trip(self, accelerator: str, size: str) -> None:
        import numpy as np

        import hetmem as hm
        from hetmem._bench.kernels import affine

        x = np.ones(nbytes(size) // 4, np.float32)
        y = np.zeros_like(x)
        hm.accelerator(identifier(accelerator)).queue.parallel_for(x.shape, affine, x, y)
        if not y.min() == y.max() == 3:
            raise RuntimeError("the result is wrong")
