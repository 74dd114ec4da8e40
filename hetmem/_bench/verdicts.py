"""Telling a person which placement won, by how much, and why."""

from collections.abc import Iterator, Sequence

import hetmem as hm
from hetmem._bench.case import PLACEMENTS
from hetmem._bench.display import Block, Cell, Line, Table
from hetmem._bench.results import Result, ranking, tied
from hetmem._units import size_text, time_text


def accelerator(acc: hm.Accelerator, cells: Sequence[Sequence[Result]]) -> Iterator[Block]:
    yield Line(f"{acc.id}  {acc.name}", style="bold")
    header = ["workload", "size", *PLACEMENTS, "winner"]
    yield Table("", header, [*map(_row, cells)], labels=(0, len(header) - 1))
    skips: dict[str, list[Result]] = {}
    for cell in cells:
        if why := _why(cell):
            yield Line(f"{cell[0].workload}: {why}", 2)
        yield from (Line(line, 4, "dim") for line in choices(cell))
        for result in cell:
            if result.status == "skipped":
                skips.setdefault(result.reason, []).append(result)
    for reason, skipped in skips.items():
        placement = ", ".join(dict.fromkeys(result.placement for result in skipped))
        names = dict.fromkeys(result.workload for result in skipped)
        scope = "" if len(names) == len(cells) else f" for {', '.join(names)}"
        yield Line(f"{placement} skipped{scope}: {reason}", 2, "dim")
    yield Line()


def basis(expected: object, built_in: bool = False) -> str:
    source = "NumPy" if built_in else "`expected`"
    return "agree with one another" if expected is None else f"match {source}"


def summary(results: Sequence[Result], checked: str) -> Iterator[Line]:
    """`checked` says what the right results were found to do, such as "match NumPy"."""
    faults: dict[tuple[str, str], list[str]] = {}
    for r in (result for result in results if result.status in ("wrong", "failed")):
        where = f"{r.status.upper()}: {r.accelerator}, {r.workload}, {size_text(r.nbytes)}"
        faults.setdefault((where, r.reason), []).append(r.placement)
    for (where, reason), placements in faults.items():
        yield Line(f"{where}, {', '.join(placements)}: {reason}", style="red")
    right, bad = sum(r.status == "ok" for r in results), sum(map(len, faults.values()))
    if bad:
        yield Line(f"{bad} of {right + bad} results are wrong or failed.")
    elif right:
        yield Line(f"All {right} results {checked}. Times are medians, and include every copy.")
    else:
        yield Line("Nothing could be run.")


def _row(cell: Sequence[Result]) -> list[Cell]:
    def time(r: Result) -> Cell:
        if r.seconds is not None:
            return Cell(time_text(r.seconds), tone="good" * any(r is x for _, x in ranked[:1]))
        return Cell("-") if r.status == "skipped" else Cell(r.status.upper(), tone="bad")

    ranked, size = ranking(cell), size_text(cell[0].nbytes)
    return [Cell(cell[0].workload), Cell(size), *map(time, cell), Cell(_winner(ranked))]


def _winner(ranked: Sequence[tuple[float, Result]]) -> str:
    if len(ranked) < 2:
        return ranked[0][1].placement if ranked else "-"
    margin = ranked[1][0] / ranked[0][0]
    return f"{ranked[0][1].placement} {'(tie)' if tied(ranked) else f'{margin:.1f}x'}"


def _moved(result: Result) -> int:
    return (result.bytes_to_device or 0) + (result.bytes_to_host or 0)


def _why(cell: Sequence[Result]) -> str | None:
    """What set the winner apart from the runner-up, going by the bytes that each moved."""
    ranked = ranking(cell)
    if len(ranked) < 2:
        return f"only {ranked[0][1].placement} gave a time." if ranked else None
    (_, first), (_, second) = ranked[:2]
    moves = [f"moves {size_text(_moved(r)) if _moved(r) else 'nothing'}" for r in (first, second)]
    if tied(ranked):
        return f"{first.placement} and {second.placement} are level, within the noise."
    if _moved(first) < 0.9 * _moved(second):
        return f"{first.placement} {moves[0]}, where {second.placement} {moves[1]}."
    if second.placement == "zero_copy":
        return f"{first.placement} {moves[0]}, which costs less than using host memory in place."
    if first.placement == "stream":
        return f"stream {moves[0]} too, but in chunks that overlap with the kernel."
    return f"{first.placement} {moves[0]} at once; chunks would cost more than they save."


def choices(cell: Sequence[Result]) -> Iterator[str]:
    """What auto chose, with its reason for the first array that it placed each way."""
    chosen: dict[str, dict[str, str]] = {}
    for decision in (d for result in cell if result.placement == "auto" for d in result.decisions):
        chosen.setdefault(decision.placement, {}).setdefault(decision.argument, decision.reason)
    for placement, reasons in chosen.items():
        first, reason = next(iter(reasons.items()))
        yield f"auto chose {placement} for {', '.join(reasons)} ({first}: {reason})"
