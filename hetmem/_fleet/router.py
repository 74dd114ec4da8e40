"""Where a queue's work goes: to its one engine, or to whichever of a fleet's is cheapest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hetmem._execute.engine import Engine
from hetmem._fleet.fleet import fleet_of
from hetmem._fleet.launches import Launcher
from hetmem._memory.tasks import Backlog


class Router:
    """A queue's inner counterpart. The `reserves` get only work that the `chosen` cannot run."""

    def __init__(
        self, chosen: tuple[Engine, ...], reserves: tuple[Engine, ...], in_order: bool
    ) -> None:
        self.backlog = Backlog(in_order)
        self.ids = [engine.id for engine in chosen]
        self.engines = (*chosen, *reserves)
        """Where its work may run, best first."""
        self.where: Engine | Launcher = chosen[0]
        if len(self.engines) > 1:
            self.where = Launcher(fleet_of(chosen, reserves), self.backlog)

    def engine_for(self, *arrays: Any) -> Engine:
        """Where a copy or a fill of these runs."""
        where = self.where
        return where if isinstance(where, Engine) else where.engine_for(*arrays)

    def latest(self) -> Engine:
        """Where its next work on buffers will most likely run."""
        where = self.where
        return where if isinstance(where, Engine) else where.latest

    def likeliest(self, arrays: Sequence[Any]) -> Engine:
        """Where light work on these arrays will most likely run."""
        where = self.where
        return where if isinstance(where, Engine) else where.holder_of(arrays) or where.fleet.host

    def pinning(self) -> Engine:
        """For which its results on the host are pinned. No GPU is started for that."""
        where = self.where
        if isinstance(where, Engine):
            return where
        return where.gpu if where.gpu is not None and where.gpu.started else where.fleet.host
