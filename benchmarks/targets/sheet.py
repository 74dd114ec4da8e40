"""A target's findings: each figure beside what it should be."""

import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from hetmem import _units  # Not its names: asv takes any `time_*` here for a benchmark.
from hetmem._bench.timing import Contest, Timing

Times = dict[str, float | None]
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
        self, label: str, figure: float | None, relation: str, target: float, unit="x", applies=True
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

    def record(self, case: str, timings: Mapping[str, Timing], per: float = 1) -> Times:
        """Keep a race's samples, and print and give its medians. A wrong result misses a target."""
        if [entry.get("rival") for entry in self.measurements[-len(timings) :]] != list(timings):
            print_row("", *timings)
        for name, t in timings.items():
            entry = {"case": case, "rival": name, "seconds": t.seconds, "status": t.status}
            self.measurements.append(entry | {"reason": t.reason, "samples": t.samples})
            if t.status == "skipped":
                self.note(f"{name} skipped: {t.reason}")
            elif t.status != "ok":
                self.fault(f"{name}, {case}", t.reason)
        times = {name: ratio(timing.seconds, per) for name, timing in timings.items()}
        print_row(case, *map(shown, times.values()))
        return times

    def race(
        self, case: str, prepare: Callable, names: Collection[str], budget: float, per: float = 1
    ) -> Times:
        """Time one cell of a scenario, and record it."""
        return self.record(case, Contest(prepare).once(list(names), budget), per)

    def contest(self, case: str, makers: Mapping[str, Callable], budget: float, per=1) -> Times:
        """`race`, for rivals that each have a function of the `ExitStack` to set them up."""
        return self.race(case, lambda stack: lambda name: makers[name](stack), makers, budget, per)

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


def print_row(label: str, *cells: str) -> None:
    """Print at once, so that a run that is cut short still leaves its figures."""
    print(f"{label:30}" + "".join(f" {cell:>10}" for cell in cells), flush=True)
