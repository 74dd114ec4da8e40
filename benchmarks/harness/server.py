"""The worker process: the only one that starts a driver. It answers JSON lines on its stdin."""

from __future__ import annotations

import gc
import json
import os
import sys
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from time import perf_counter
from typing import Any

import hetmem as hm
from hetmem._bench.peers import PEERS
from hetmem._bench.timing import Rival, Timing, race, recording_failure
from hetmem._bench.workloads import WORKLOADS
from hetmem._execute.calibration import ensure_profile


class Server:
    def __init__(self) -> None:
        self._open = ExitStack()
        self._rivals: dict[str, Rival] = {}

    def survey(self, selectors: list[str], expected: list[str]) -> dict[str, Any]:
        """What there is to measure. A selector that finds nothing raises, with the cause."""
        for selector in expected:
            hm.accelerator(selector)
        found = dict.fromkeys(map(hm.accelerator, selectors)) or hm.accelerators()
        return {
            "accelerators": {acc.id: acc.name for acc in found},
            "workloads": list(WORKLOADS),
            "peers": [name for name in PEERS if name == "limit" or find_spec(name.split("_")[0])],
        }

    def origin(self) -> str:
        return hm.__file__

    def calibrate(self, accelerator: str) -> None:
        ensure_profile(hm.accelerator(accelerator).__hetmem__)

    def race(
        self,
        scenario: str,
        accelerator: str,
        cell: dict[str, Any],
        names: list[str],
        budget: float,
        traced: bool,
    ) -> dict[str, dict[str, Any]]:
        """Set a cell up, and time and check its rivals. It stays set up for `turn`."""
        self.close()
        self.calibrate(accelerator)
        prepare = import_module(f"benchmarks.scenarios.{scenario}").prepare
        whole = Timing()
        timings = dict.fromkeys(names, whole)
        with recording_failure(whole):
            rival_named = prepare(self._open, hm.accelerator(accelerator), **cell)
            for name in names:
                timings[name] = Timing()
                with recording_failure(timings[name]):
                    self._rivals[name] = rival_named(name)
            timings |= race(self._rivals, budget)
        moved = {}
        for name, rival in self._rivals.items():
            # One sample of a rival that fell far behind may be noise, and a forecast rests on it.
            if len(samples := timings[name].samples) == 1 and samples[0] < budget:
                with recording_failure(timings[name]):
                    samples += self.turn(name, 0)
            if traced and timings[name].status == "ok":
                with recording_failure(timings[name]):
                    rival.reset()
                    with hm.trace() as trace:
                        rival.run()
                    moved[name] = sum(transfer.nbytes for transfer in trace.transfers)
        return {name: vars(timing) | {"moved": moved.get(name)} for name, timing in timings.items()}

    def turn(self, name: str, seconds: float) -> list[float]:
        """More samples of one rival. The first run only wakes the threads and warms the caches."""
        rival, samples = self._rivals[name], list[float]()
        deadline = perf_counter() + seconds
        gc.disable()
        try:
            while len(samples) < 2 or perf_counter() < deadline:
                rival.reset()
                start = perf_counter()
                rival.run()
                samples.append(perf_counter() - start)
        finally:
            gc.enable()
        return samples[1:]

    def close(self) -> None:
        self._rivals = {}
        self._open.close()


def main() -> None:
    # Drivers print, so the replies get a descriptor of their own.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    server = Server()
    for line in sys.stdin:
        method, arguments = json.loads(line)
        try:
            reply = [None, getattr(server, method)(**arguments)]
        except Exception as error:
            reply = [f"{type(error).__name__}: {error}", None]
        print(json.dumps(reply), file=replies, flush=True)
    server.close()
