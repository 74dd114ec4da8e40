"""A target's findings: each figure beside what it should be."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import hetmem as hm
from hetmem import _units  # Not its names: asv takes any `time_*` here for a benchmark.
from hetmem._bench.timing import Rival, Timing, race

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30

_RELATIONS = {">=": operator.ge, "<=": operator.le, "<": operator.lt, "==": operator.eq}


@dataclass
class Line:
    label: str
    figure: float | None
    unit: str
    target: str
    verdict: str


@dataclass
class Sheet:
    name: str
    accelerator: str = ""
    device: str = ""
    lines: list[Line] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    measurements: list[dict[str, Any]] = field(default_factory=list)
    error: str | None = None
    seconds: float = 0.0

    @property
    def passed(self) -> bool:
        return not self.error and all(line.verdict != "MISSED" for line in self.lines)

    def judge(
        self,
        label: str,
        figure: float | None,
        relation: str,
        target: float,
        unit: str = "x",
        *,
        applies: bool = True,
    ) -> None:
        """Add a line. `applies` is False on hardware for which the target was not set."""
        if figure is None:
            verdict = "not measured"
        elif not applies:
            verdict = "not judged here"
        else:
            verdict = "met" if _RELATIONS[relation](figure, target) else "MISSED"
        self.lines.append(Line(label, figure, unit, f"{relation} {target:g}{unit}", verdict))

    def state(self, label: str, figure: float | None, unit: str = "x") -> None:
        """Add a line that has no target."""
        self.lines.append(Line(label, figure, unit, "", "no target"))

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def record(self, case: str, timings: Mapping[str, Timing]) -> dict[str, float | None]:
        """Keep a race's samples, and give its medians. A wrong result is a missed target."""
        for name, timing in timings.items():
            entry = {"case": case, "rival": name, "seconds": timing.seconds}
            self.measurements.append(entry | asdict(timing))
            if timing.status == "skipped":
                self.note(f"{name} skipped: {timing.reason}")
            elif timing.status != "ok":
                self.fault(f"{name}, {case}", timing.reason)
        return {name: timing.seconds for name, timing in timings.items()}

    def contest(
        self, case: str, makers: Mapping[str, Callable[[], Rival]], budget: float
    ) -> dict[str, float | None]:
        """Set rivals up, race them and record it. One that fails does not cost the others."""
        rivals, timings = {}, {}
        for name, make in makers.items():
            try:
                rival = make()
                rival.poison()
                rival.run()
                rival.check()
                rivals[name] = rival
            except hm.UnsupportedError as error:
                timings[name] = Timing("skipped", str(error))
            except Exception as error:
                timings[name] = Timing("failed", repr(error))
        try:
            timings |= race(rivals, budget)
        except Exception as error:
            timings |= dict.fromkeys(rivals, Timing("failed", repr(error)))
        return self.record(case, timings)

    def fault(self, label: str, reason: str) -> None:
        self.lines.append(Line(label, None, "", "a right result", "MISSED"))
        self.note(f"{label}: {reason}")

    def show(self) -> None:
        width = max((len(line.label) for line in self.lines), default=0)
        for line in self.lines:
            figure = "-" if line.figure is None else f"{line.figure:.4g}{line.unit}"
            print(f"{line.label:{width}}  {figure:>10}  {line.target:12}  {line.verdict}")
        for note in self.notes:
            print(f"  {note}")
        if self.error:
            print(f"{self.name} FAILED\n{self.error}")
        print(f"({self.seconds:.1f} s)\n", flush=True)


def ratio(top: float | None, bottom: float | None) -> float | None:
    return None if top is None or bottom is None else top / bottom


def shown(seconds: float | None) -> str:
    return "-" if seconds is None else _units.time_text(seconds)


def times_text(figure: float | None) -> str:
    return "-" if figure is None else f"{figure:.2f}x"


def print_row(label: str, *cells: str, width: int = 9) -> None:
    """Print at once, so that a run that is cut short still leaves its figures."""
    print(f"{label:{width}}" + "".join(f" {cell:>9}" for cell in cells), flush=True)
