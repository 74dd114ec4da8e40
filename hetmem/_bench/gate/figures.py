"""What the gate measures in a project. These functions run in a worker, which has the build."""

import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

from hetmem._bench.gate.verdict import Verdict
from hetmem._bench.grid import identifier, listed, narrowed, survey
from hetmem._bench.overlay import import_from
from hetmem._bench.remote import Address, Cell
from hetmem._bench.tracking import Scenario


@dataclass
class Figure:
    """One rival of one cell."""

    label: str
    cell: Cell
    name: str
    ratios: list[float] = field(default_factory=list)
    fault: str = ""
    """What is worse, other than time."""
    absent: str = ""
    """Why there is nothing to compare."""
    timing: Verdict = "open"

    @property
    def open(self) -> bool:
        return self.timing == "open" and not self.fault and not self.absent


def _scenarios(module: str) -> Iterator[type[Scenario]]:
    members = dict(vars(import_module(module)))
    kinds = (v for name, v in members.items() if isinstance(v, type) and not name.startswith("_"))
    yield from (kind for kind in kinds if issubclass(kind, Scenario))
    for inner in pkgutil.iter_modules(members.get("__path__", ()), f"{module}."):
        yield from _scenarios(inner.name)


def every_figure(benchmarks: Path, build: Path) -> list[Figure]:
    """A plugin is measured on its own backends, and with hetmem's suite if it has no benchmarks."""
    points = [p for dist in metadata.distributions(path=[str(build)]) for p in dist.entry_points]
    backends = [point.name for point in points if point.group == "hetmem"]
    import_from(benchmarks.parent, benchmarks.name)
    for module in [benchmarks.name] * benchmarks.is_dir() + ["hetmem.bench.suite"] * bool(backends):
        if kinds := list(_scenarios(module)):
            break
    else:
        raise LookupError(
            f"{benchmarks} has nothing that the gate can measure. In a file there, write "
            "`Name = hetmem.bench.asv_class(workload)`."
        )
    selectors = listed("HETMEM_BENCH_ACCELERATORS")
    if not selectors and not (build / "hetmem").is_dir() and backends:
        from hetmem._api.discovery import select

        selectors = [acc.id for acc in select(",".join(backends), whole_backends=True)]
    found, figures = narrowed(survey(selectors), "gate"), []
    for kind in (type(k()) for k in dict.fromkeys(kinds) if k._gated):  # noqa: SLF001
        for values, cell in kind._cells(found):  # noqa: SLF001
            for name in cell.rivals:
                label = " ".join((kind.__name__, identifier(cell.accelerator), name, *values))
                figures.append(Figure(label, cell, name))
    return sorted(figures, key=lambda figure: found.accelerators.index(figure.cell.accelerator))


def stray(build: Path, scenario: Address) -> str | None:
    """A module of the build that Python takes from elsewhere, once the benchmarks are imported."""
    scenario.load()
    for name in (module.name for module in pkgutil.iter_modules([str(build)])):
        if name != "__main__" and not (name == scenario.module.partition(".")[0] != "hetmem"):
            spec = find_spec(name)
            if spec and spec.origin and not Path(spec.origin).is_relative_to(build):
                return spec.origin
    return None
