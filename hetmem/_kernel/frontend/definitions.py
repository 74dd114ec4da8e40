"""A kernel, its helpers and the outside values that they name, as plain data.

That data is all that the compiler reads, and is what a pickle holds.
"""

from __future__ import annotations

from typing import Any, NamedTuple

Captured = tuple[str, Any]
"""A tag and its value:

| tag | value |
| --- | --- |
| `number`, `text` | itself |
| `none` | None |
| `scalar`, `time` | a dtype's name, and the number or the count of ticks |
| `dtype` | its name |
| `tuple` | more of these |
| `group` | the kind of a `values.Group`, its fields' names, and more of these |
| `builtin` | a key of `library.FUNCTIONS` |
| `helper` | the position of its definition |
| `array` | its position among the arrays that come from outside |
| `argument` | its position among the arrays and numbers of the launch |
| `ticks` | a dtype's name, and the position of the argument that counts its ticks |
| `default` | None: the parameter was not given |
| `unusable` | why, in words that follow the name |
"""


class Definition(NamedTuple):
    """One function. The kernel's own comes first, then those of its helpers."""

    name: str
    parameters: tuple[str, ...]
    file: str
    line: int
    text: str
    names: tuple[tuple[str, Captured], ...]
    """Each dotted name from outside, and the default of each parameter that has one."""


class Settings(NamedTuple):
    """The keywords of `@hm.kernel`."""

    check_bounds: bool = True
    fast_math: bool = False


class Template(NamedTuple):
    """All that a kernel's programs are built from, but for the types."""

    definitions: tuple[Definition, ...]
    arguments: tuple[Captured, ...]
    """What each parameter after the index is given."""
    names: tuple[str, ...]
    """Of the launch's arrays and numbers, then of the outside arrays, then of any log's two."""
    given: int
    """How many of those are the launch's."""
    prints: bool
    settings: Settings
