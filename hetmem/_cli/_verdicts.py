"""Telling a person which placement won, by how much, and why."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.text import Text

import hetmem as hm
from hetmem._bench.case import PLACEMENTS
from hetmem._bench.results import Result, ranking, tied
from hetmem._cli._output import console, indented, printable, table
from hetmem._units import size_text, time_text


def show_accelerator(acc: hm.Accelerator, cells: Sequence[Sequence[Result]]) -> None:
    out = console()
    out.print(Text(printable(f"{acc.id}  {acc.name}"), "bold"))
    rows = table()
    rows.add_column("workload", no_wrap=True)
    for heading in ("size", *PLACEMENTS):
        rows.add_column(heading, justify="right", no_wrap=True)
    rows.add_column("winner")
    for cell in cells:
        ranked = ranking(cell)
        times = [_time(result, bool(ranked) and result is ranked[0][1]) for result in cell]
        rows.add_row(cell[0].workload, size_text(cell[0].nbytes), *times, _winner(ranked))
    out.print(rows)
    skips: dict[str, list[Result]] = {}
    for cell in cells:
        if why := _why(cell):
            out.print(indented(f"{cell[0].workload}: {why}"))
        for line in _choices(cell):
            out.print(indented(line, 4, "dim"))
        for result in cell:
            if result.status == "skipped":
                skips.setdefault(result.reason, []).append(result)
    for reason, skipped in skips.items():
        placement = ", ".join(dict.fromkeys(result.placement for result in skipped))
        names = dict.fromkeys(result.workload for result in skipped)
        scope = "" if len(names) == len(cells) else f" for {', '.join(names)}"
        out.print(indented(f"{placement} skipped{scope}: {reason}", style="dim"))
    out.print()


def show_summary(results: Sequence[Result], nbytes: int) -> None:
    out = console()
    faults = [result for result in results if result.status in ("wrong", "failed")]
    for r in faults:
        where = f"{r.accelerator}, {r.workload}, {size_text(r.nbytes)}, {r.placement}"
        out.print(indented(f"{r.status.upper()}: {where}: {r.reason}", 0, "red"))
    right = sum(result.status == "ok" for result in results)
    if faults:
        out.print(f"{len(faults)} of {right + len(faults)} results are wrong or failed.")
    elif right:
        out.print(f"All {right} results match NumPy. Times are medians, and include every copy.")
    else:
        out.print("Nothing could be run.")
    pairs = {(r.accelerator, r.workload) for r in results}
    if pairs != {(r.accelerator, r.workload) for r in results if r.nbytes == nbytes}:
        out.print(f"Slow rows stop short of {size_text(nbytes)}; --size makes them go on.")


def _time(result: Result, wins: bool) -> Text:
    if result.seconds is not None:
        return Text(time_text(result.seconds), "bold green" if wins else "")
    return Text("-") if result.status == "skipped" else Text(result.status.upper(), "bold red")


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
    return (
        f"{first.placement} {moves[0]} at once; cutting that into chunks costs more than it saves."
    )


def _choices(cell: Sequence[Result]) -> Iterator[str]:
    """What auto chose, with its reason for the first array that it placed each way."""
    chosen: dict[str, dict[str, str]] = {}
    for decision in (d for result in cell if result.placement == "auto" for d in result.decisions):
        chosen.setdefault(decision.placement, {}).setdefault(decision.argument, decision.reason)
    for placement, reasons in chosen.items():
        first, reason = next(iter(reasons.items()))
        yield f"auto chose {placement} for {', '.join(reasons)} ({first}: {reason})"
