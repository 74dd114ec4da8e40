"""Recording what moved and why."""

from __future__ import annotations

import json
import os
import threading
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from hetmem._errors import AccessError
from hetmem._units import size_text

if TYPE_CHECKING:
    import pandas

FORMAT_VERSION = 1


class _Moment(NamedTuple):
    start: float
    stop: float
    thread: int


@dataclass(frozen=True)
class Transfer:
    """Bytes that moved. `source` and `target` are "host" or an accelerator's id."""

    source: str
    target: str
    nbytes: int
    reason: str
    _moment: _Moment = field(repr=False, compare=False)


@dataclass(frozen=True)
class Decision:
    """Where one argument of a launch was placed."""

    argument: str
    placement: str
    reason: str
    _moment: _Moment = field(repr=False, compare=False)
    accelerator: str = ""
    """The id of the one that ran the launch, or that share of it."""


class Trace:
    """The transfers and decisions of all work submitted while its `with` block is open."""

    def __init__(self, forbid_copies: bool = False) -> None:
        self.transfers: list[Transfer] = []
        self.decisions: list[Decision] = []
        self._forbids = forbid_copies
        self._began = 0.0

    def __enter__(self) -> Self:
        self._began = self._began or perf_counter()
        active.append((self, threading.get_ident() if self._forbids else 0))
        return self

    def __exit__(self, *_: object) -> None:
        active.remove(next(entry for entry in active if entry[0] is self))

    @property
    def bytes_to_device(self) -> int:
        return sum(t.nbytes for t in self.transfers if t.source == "host" != t.target)

    @property
    def bytes_to_host(self) -> int:
        return sum(t.nbytes for t in self.transfers if t.target == "host" != t.source)

    def to_frame(self) -> pandas.DataFrame:
        """One row for each transfer and decision, in order of time."""
        import pandas

        columns = ["time", "kind", "source", "target", "nbytes", "argument", "placement", "reason"]
        columns.append("accelerator")
        rows = [
            {"time": moment.start - self._began, "kind": kind, "nbytes": 0, **values}
            for kind, moment, values in self._records()
        ]
        return pandas.DataFrame(rows, columns=columns).astype({"nbytes": "int64"})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write Chrome trace JSON, which Perfetto and chrome://tracing open."""
        events = [
            {
                "name": (
                    "{source} to {target}" if kind == "transfer" else "{argument}: {placement}"
                ).format(**values),
                "cat": kind,
                "ph": "X",
                "ts": (moment.start - self._began) * 1e6,
                "dur": (moment.stop - moment.start) * 1e6,
                "pid": os.getpid(),
                "tid": moment.thread,
                "args": values,
            }
            for kind, moment, values in self._records()
        ]
        document = {"otherData": {"hetmem_trace": FORMAT_VERSION}, "traceEvents": events}
        Path(path).write_text(json.dumps(document, indent=1), encoding="utf-8")

    def _records(self) -> list[tuple[str, _Moment, dict[str, Any]]]:
        records = []
        for kind, items in (("decision", self.decisions), ("transfer", self.transfers)):
            for item in items:
                values = dict(vars(item))
                records.append((kind, values.pop("_moment"), values))
        return sorted(records, key=lambda record: record[1].start)

    def __repr__(self) -> str:
        return (
            f"<hetmem trace: {size_text(self.bytes_to_device)} to device, "
            f"{size_text(self.bytes_to_host)} to host, {len(self.decisions)} decisions>"
        )


active: list[tuple[Trace, int]] = []
"""The open traces, each with the thread that it forbids to copy, or 0."""


def trace(forbid_copies: bool = False) -> Trace:
    """Record transfers and placement decisions: `with hm.trace() as t:`.

    With `forbid_copies`, an implicit copy that this thread's work needs raises `AccessError`.
    """
    return Trace(forbid_copies)


class Observer:
    """The traces that were open when a piece of work was submitted."""

    def __init__(self) -> None:
        self.traces = [each for each, _ in active]
        self.forbids = any(thread == threading.get_ident() for _, thread in active)

    def permit(self, source: str, target: str, nbytes: int, reason: str) -> None:
        """Ask before an implicit copy."""
        if self.forbids:
            raise AccessError(
                f"copies are forbidden here, but {size_text(nbytes)} would go from {source} to "
                f"{target}: {reason}. Use memory that the accelerator can reach in place, or "
                "move the data beforehand."
            )

    def moved(self, source: str, target: str, nbytes: int, reason: str, since: float) -> None:
        for recorder in self.traces:
            recorder.transfers.append(Transfer(source, target, nbytes, reason, _moment(since)))

    def decided(self, argument: str, placement: str, reason: str, accelerator: str) -> None:
        for recorder in self.traces:
            decision = Decision(argument, placement, reason, _moment(None), accelerator)
            recorder.decisions.append(decision)


def _moment(since: float | None) -> _Moment:
    now = perf_counter()
    return _Moment(since or now, now, threading.get_native_id())
