"""`hetmem.bench.compare`, and what it returns."""

from __future__ import annotations

import json
import os
from base64 import b64encode
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import hetmem as hm
from hetmem._bench import charts, display, verdicts
from hetmem._bench.case import PLACEMENTS
from hetmem._bench.internals import calibrate
from hetmem._bench.own import Arguments
from hetmem._bench.results import Result, document, results_of
from hetmem._bench.timing import Contest
from hetmem._terminal import progress

if TYPE_CHECKING:
    import pandas

Selector = str | hm.Accelerator


class Comparison:
    """The time of each placement on each accelerator. Print it, or show it in a notebook."""

    def __init__(self, cells: dict[hm.Accelerator, list[Result]], checked: str) -> None:
        self._cells = cells
        self._results = [result for cell in cells.values() for result in cell]
        self._document = document(list(cells), self._results)
        self._blocks = [b for acc, cell in cells.items() for b in verdicts.accelerator(acc, [cell])]
        self._blocks += verdicts.summary(self._results, checked)

    def to_frame(self) -> pandas.DataFrame:
        """A row for each placement on each accelerator, with the fields of `compare --json`."""
        import pandas

        return pandas.DataFrame(map(asdict, self._results))

    def plot(self) -> Any:
        """Bars of the times, in a new figure of pyplot's."""
        if find_spec("matplotlib") is None:
            raise ModuleNotFoundError("plot() needs matplotlib. Run: pip install matplotlib")
        from matplotlib import pyplot

        return charts.bars(self._cells, pyplot.figure)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the JSON of `hetmem compare --json`, which `hetmem report` reads."""
        Path(path).write_text(json.dumps(self._document, indent=1) + "\n", encoding="utf-8")

    def __repr__(self) -> str:
        return display.text(self._blocks)

    def _repr_html_(self) -> str:
        if find_spec("matplotlib") is None:
            return display.html([*self._blocks, display.Line("A plot needs matplotlib.", 0, "dim")])
        from matplotlib.figure import Figure

        image = b64encode(charts.render(charts.bars(self._cells, Figure), "png", 90)).decode()
        return f'{display.html(self._blocks)}<img alt="Times" src="data:image/png;base64,{image}">'


def compare(
    run: Callable[..., object],
    *args: Any,
    accelerators: Selector | Iterable[Selector] | None = None,
    expected: Callable[..., object] | None = None,
) -> Comparison:
    """Time `run(queue, *args)` under each placement on each accelerator, and check its results.

    The queue forces the placement on every launch. The arrays among `args` are put back before
    each run, and at the end. They are checked against `expected(*args)`, which gets copies to
    update in place, or else against the first placement's. A run that raises or differs has no
    time: the result names its placement, and the error or the first differing element.

    `accelerators` takes accelerators and selectors, such as "gpu,cpu:0". The default is all.
    """
    arguments = Arguments(run, args, expected)
    chosen, cells = _selected(accelerators), {}
    case = getattr(run, "__name__", "run").strip("<>"), None, arguments.nbytes, "pageable"
    try:
        with progress(len(chosen), silent_in_logs=True) as show:
            for done, acc in enumerate(chosen):
                tell = partial(show, done, acc.id)
                tell("calibrating")
                calibrate(acc)
                timings = Contest(arguments.rivals, acc).once(PLACEMENTS, 0.3, PLACEMENTS, {}, tell)
                cells[acc] = results_of((acc.id, *case), timings)
    finally:
        arguments.restore()
    checked = verdicts.basis(expected) if arguments.changed else "are unchecked: no array changed"
    return Comparison(cells, checked)


def _selected(given: Selector | Iterable[Selector] | None) -> Sequence[hm.Accelerator]:
    from hetmem._api.discovery import select

    chosen = []
    for item in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
        if not isinstance(item, Selector | None):
            raise TypeError(f'accelerators takes accelerators or selectors like "gpu": {item!r}')
        chosen += [item] if isinstance(item, hm.Accelerator) else select(item or "all")
    if not chosen:
        raise ValueError("accelerators is empty. Name some, or leave it out to compare on all.")
    return list(dict.fromkeys(chosen))
