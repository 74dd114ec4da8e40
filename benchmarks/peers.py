"""The round trip of y = 2x + 1 through hetmem, through other libraries, and at the limit."""

from __future__ import annotations

from .harness.grid import grid
from .harness.table import Scenario, Table, tracks

_GRID = grid()
_SLOW_TO_IMPORT = ("numba", "dpnp", "torch", "torch_pinned", "torch_streams")


class RoundTrip(Scenario):
    scenario = "peers"
    version = "1"
    params = (_GRID.accelerators, ("hetmem", "hetmem_pinned", *_GRID.peers), _GRID.sizes)
    param_names = ("accelerator", "library", "size")

    def setup_cache(self) -> Table:
        return self.measure()

    def left_out(self, accelerator: str) -> dict[str, str]:
        hardware = accelerator.partition(" ")[2]
        first = next(a for a in _GRID.accelerators if a.partition(" ")[2] == hardware)
        reason = f"timed beside {first}, which is the same hardware"
        return {} if first == accelerator else dict.fromkeys(_SLOW_TO_IMPORT, reason)

    @tracks("seconds")
    def track_time(self, table: Table, *key: str) -> object:
        return table[key].seconds()
