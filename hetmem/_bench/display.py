"""Lines and tables of plain text, shown in a terminal, as HTML or as Markdown."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from hetmem._terminal import console, indented, printable, table

_STYLES = {"copy": "yellow", "zero_copy": "cyan", "stream": "green", "quiet": "dim"}
_STYLES |= {"good": "green", "bad": "red"}
_CSS = {"bold": "font-weight: bold", "dim": "opacity: .65", "red": "color: #d1242f"}


@dataclass(frozen=True)
class Line:
    text: str = ""
    depth: int = 0
    style: str = ""
    """Nothing, "bold", "dim" or "red"."""


@dataclass(frozen=True)
class Cell:
    text: str
    note: str = ""
    tone: str = ""
    """A placement, "tie", "good", "bad" or "quiet"."""


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    body: Sequence[Sequence[Cell]]
    note: str = ""
    labels: Sequence[int] = (0,)
    """The columns that hold words and not figures."""


Block = Line | Table


def show(blocks: Iterable[Block], out: Any = None) -> None:
    from rich.padding import Padding
    from rich.text import Text

    def shown(cell: Cell) -> Text:
        note = cell.note and f"\n{printable(cell.note)}"
        return Text.assemble((printable(cell.text), _STYLES.get(cell.tone, "")), (note, "dim"))

    out = out or console()
    for block in blocks:
        if isinstance(block, Line):
            whole = Text("\n".join(map(printable, block.text.split("\n"))), block.style)
            line = indented(block.text, block.depth, block.style) if block.depth else whole
            out.print(line, soft_wrap=not block.depth)
            continue
        grid = table()
        for at, name in enumerate(block.header):
            side: Any = "left" if at in block.labels else "right"
            grid.add_column(Text(printable(name)), justify=side, overflow="fold")
        for cells in block.body:
            grid.add_row(*map(shown, cells))
        if block.title:
            out.print(Text("\n") + indented(block.title, style="italic"))
        out.print(Padding(grid, (0, 0, 0, 2), expand=False) if block.title else grid)


def text(blocks: Iterable[Block]) -> str:
    out = console(color_system=None, force_jupyter=False)
    with out.capture() as captured:
        show(blocks, out)
    return "\n".join(map(str.rstrip, captured.get().splitlines()))


def html(blocks: Iterable[Block]) -> str:
    def line(b: Line) -> str:
        style = f"margin: .2em 0 .2em {b.depth}ch; white-space: pre-wrap; {_CSS.get(b.style, '')}"
        return f'<p style="{style}">{escape(b.text)}</p>'

    inner = "".join(line(b) if isinstance(b, Line) else grid(b) for b in blocks)
    return f'<div class="tex2jax_ignore mathjax_ignore">{inner}</div>'  # Dollars stay dollars.


def grid(table: Table) -> str:
    def row(tag: str, cells: Iterable[Cell]) -> Iterable[str]:
        for at, cell in enumerate(cells):
            classes = escape(f"{'label' * (at in table.labels)} {cell.tone}".strip())
            note = cell.note and f"<small>{escape(cell.note)}</small>"
            yield f'<{tag} class="{classes}">{escape(cell.text)}{note}</{tag}>'

    rows = [row("th", map(Cell, table.header)), *(row("td", cells) for cells in table.body)]
    body = "".join(f"<tr>{''.join(cells)}</tr>" for cells in rows)
    return f'<div class="scroll"><table>{body}</table></div>'


def markdown(blocks: Iterable[Block]) -> str:
    """For GitHub. A bold line is a heading, and an indented one is an item of a list."""

    def row(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    parts = []
    for b in blocks:
        if isinstance(b, Table):
            sides = ("---" if at in b.labels else "---:" for at in range(len(b.header)))
            rows = [row(map(_literal, b.header)), row(sides)]
            rows += [row(_literal(c.text + (c.note and f" ({c.note})")) for c in r) for r in b.body]
            parts += [b.title and f"**{_literal(b.title)}**", "\n".join(rows)]
        else:
            parts.append(("### " if b.style == "bold" else "- " * bool(b.depth)) + _literal(b.text))
    return "\n\n".join(filter(None, parts)) + "\n"


def _literal(text: str) -> str:
    """Text that makes no markup, link, mention or emoji. An underscore in a word is none."""
    text = "".join(c if c.isprintable() else " " for c in text).strip()
    text = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|^[-+=]", r"\\\g<0>", escape(text, False))
    mentions = r"[@#]|:(?=//|(?!\d:)[\w+-]+:)|(?<=www)\."
    return re.sub(mentions, "\\\\\\g<0>&#8203;", text, flags=re.IGNORECASE)
