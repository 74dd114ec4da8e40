"""Programs as people write them: loops in which something changes at each step, and a solver."""

from __future__ import annotations

from .harness.grid import LOOPS, grid
from .harness.table import Scenario, Table, tracks

_GRID = grid()


class _Program(Scenario):
    def left_out(self, accelerator: str) -> dict[str, str]:
        if accelerator.startswith("cuda:"):
            return {}
        return {"cupy": "CuPy is timed beside the cuda backend"}


class Everyday(_Program):
    """One step of a loop whose views, lengths, scalars or buffers change."""

    scenario = "everyday"
    version = "1"
    params = (_GRID.accelerators, ("hetmem", "cupy"), tuple(LOOPS))
    param_names = ("accelerator", "library", "loop")

    def setup_cache(self) -> Table:
        return self.measure()

    @tracks("seconds")
    def track_step(self, table: Table, *key: str) -> object:
        return table[key].seconds(per=LOOPS[key[-1]])


class ConjugateGradient(_Program):
    """A Poisson problem of 16,384 unknowns, from NumPy arrays to a NumPy array."""

    scenario = "cg"
    version = "1"
    params = (_GRID.accelerators, ("hetmem", "cupy", "scipy"))
    param_names = ("accelerator", "library")

    def setup_cache(self) -> Table:
        return self.measure()

    @tracks("seconds")
    def track_time(self, table: Table, *key: str) -> object:
        return table[key].seconds()
