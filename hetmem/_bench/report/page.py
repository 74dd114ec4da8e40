"""The report as one HTML page, which runs no script and fetches nothing."""

from base64 import b64encode
from collections.abc import Iterable
from html import escape

from matplotlib.figure import Figure

from hetmem._bench import charts
from hetmem._bench.display import Table, grid
from hetmem._bench.report import plots, tables
from hetmem._bench.report.findings import Report

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_OPEN_ROWS = 12  # A longer table of changes starts folded.
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: #f4f5f7; margin: 0 }
main { max-width: 1060px; margin: auto; padding: 1.5rem 1rem; overflow-wrap: anywhere }
section { background: #fff; border: 1px solid #dde1e6; border-radius: 8px; margin: 1.2rem 0;
  padding: .4rem 1.4rem 1.2rem }
h1 { margin: 0 } h2 { margin: .9rem 0 .4rem } h3 { font-size: 1rem; margin: 1.4rem 0 .3rem }
h2 span, dt span, .quiet, .note, small { color: #59636e; font-weight: 400 }
.note { font-size: 13px; margin: .4rem 0; max-width: 52rem }
a { color: #0b62ac } dt { font-weight: 600; margin-top: .7rem } dd { margin-left: 1.2rem }
img { max-width: 100%; display: block } summary { cursor: pointer; margin-top: 1rem }
.scroll { overflow-x: auto } .side { display: flex; flex-wrap: wrap; gap: 0 2.2rem }
.side > div { max-width: 100% }
table { border-collapse: collapse; font-size: 13.5px; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .7rem; text-align: right; border-bottom: 1px solid #e8eaed;
  white-space: nowrap; line-height: 1.3 }
th { border-color: #aab1b9 } .label { text-align: left } small { display: block; font-size: 11.5px }
td.good small, td.good:not(:has(small)) { color: #116329 }
td.bad small, td.bad:not(:has(small)), .kind { color: #b3261e; font-weight: 600 }
.map td:nth-child(n+3) { text-align: center; border: 2px solid #fff; min-width: 8.5rem }
.map th:nth-child(n+3) { text-align: center } .map .label { min-width: 5.5rem }
.map small { color: #30363d }
.tie { background: #eceef1 }
""" + "".join(f".{name} {{ background: {c}77 }}\n" for name, c in charts.COLOURS.items())


def page(report: Report) -> str:
    with plots.style():
        sections = [_overview(report), _changes(report)]
        sections += [_accelerator(at, *part) for at, part in enumerate(report.parts())]
    if general := _side_by_side(tables.details(report.on("", ""))):
        sections.append(f"<section><h2>Without an accelerator</h2>{general}</section>")
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>hetmem on {escape(report.results.machine)}</title>
<link rel="icon" href="data:,">
<style>{_STYLE}</style>
</head>
<body><main>
<h1>hetmem benchmarks</h1>
<p class="quiet">{escape(tables.heading(report))}</p>
{"".join(sections)}
</main></body>
</html>
"""


def _overview(report: Report) -> str:
    entries = "".join(
        f'<dt><a href="#accelerator-{at}">{escape(acc[0])}</a> <span>{escape(acc[1])}</span></dt>'
        + "".join(f"<dd>{escape(line)}</dd>" for line in tables.headlines(part))
        for at, (*acc, part) in enumerate(report.parts())
    )
    problems = "".join(
        f'<li><b class="kind">{p.kind}</b> <b>{escape(p.subject)}</b>: {escape(p.detail)}</li>'
        for p in report.problems
    )
    left_out = f"<ul>{problems}</ul>" if problems else "<p>Nothing: all results were usable.</p>"
    return (
        f'<section id="summary"><h2>Summary</h2><dl>{entries}</dl></section>\n'
        f'<section id="problems"><h2>Left out</h2>{left_out}</section>\n'
    )


def _changes(report: Report) -> str:
    parts = [f"<p>{escape(tables.change_summary(report))}</p>"]
    for worse in (True, False):
        for table in tables.changes(report, worse):
            state = " open" if worse and len(table.body) <= _OPEN_ROWS else ""
            summary = f"<summary>{escape(table.title)} ({len(table.body)})</summary>"
            parts.append(f"<details{state}>{summary}{grid(table)}{_note(table.note)}</details>")
    return f'<section id="changes"><h2>Changes</h2>{"".join(parts)}</section>\n'


def _accelerator(at: int, accelerator: str, device: str, part: Report) -> str:
    maps = list(tables.winner_maps(part))
    parts = [
        f"<h2>{escape(accelerator)} <span>{escape(device)}</span></h2>",
        _side_by_side(maps, "map"),
        _note(maps[0].note) if maps else "",
        _image("Crossover", plots.crossover(part), "It needs two sizes, or two counts of passes."),
        _image("The limit and the peers", plots.limit_and_peers(part), "No peer was timed here."),
        *(grid(table) + _note(table.note) for table in tables.round_trip(part)),
        _image("History", plots.history(part), "It needs two runs in one environment."),
    ]
    if more := _side_by_side(tables.details(part)):
        parts.append(f"<details><summary>Copies, launches and the rest</summary>{more}</details>")
    return f'<section id="accelerator-{at}">{"".join(parts)}</section>\n'


def _image(title: str, figure: Figure | None, absence: str) -> str:
    if figure is None:
        return f"<h3>{title}</h3>{_note(f'No plot. {absence}')}"
    data = b64encode(charts.render(figure, "svg")).decode()
    return f'<h3>{title}</h3><img alt="{title}" src="data:image/svg+xml;base64,{data}">'


def _note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'


def _side_by_side(some: Iterable[Table], kind: str = "") -> str:
    parts = "".join(f"<div><h3>{escape(t.title)}</h3>{grid(t)}</div>" for t in some)
    return parts and f'<div class="side {kind}">{parts}</div>'
