"""Copy against zero-copy against streaming, on the workloads of `hetmem compare`."""

from __future__ import annotations

import math

from .harness.grid import PLACEMENTS, grid
from .harness.table import Scenario, Table, tracks

_GRID = grid()


class Placement(Scenario):
    scenario = "placement"
    version = "1"
    traced = True
    params = (_GRID.accelerators, PLACEMENTS, _GRID.sizes, _GRID.workloads, _GRID.data)
    param_names = ("accelerator", "placement", "size", "workload", "data")

    def setup_cache(self) -> Table:
        return self.measure()

    @tracks("seconds")
    def track_time(self, table: Table, *key: str) -> object:
        return table[key].seconds()

    @tracks("bytes", params=(*params[:2], _GRID.sizes[:1], *params[3:]))
    def track_bytes_moved(self, table: Table, *key: str) -> float:
        return table[key].bytes_moved()

    @tracks("ratio", params=(params[0], *params[2:]), param_names=("accelerator", *param_names[2:]))
    def track_auto_loss(self, table: Table, accelerator: str, *cell: str) -> float:
        """The time of `auto` over that of the fastest forced placement."""
        times = {name: table[accelerator, name, *cell].median() for name in PLACEMENTS}
        auto = times.pop("auto")
        return auto / min((t for t in times.values() if not math.isnan(t)), default=math.nan)
