"""What a launch calls: a kernel with its outside values, and with its arguments laid flat."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any


class Form:
    """A kernel that takes a flat list of arrays and numbers. Its plans last as long as it does."""

    watches: Sequence[object] = ()
    """If there are any, `is_current` must be asked before each launch."""
    hidden: int = 0
    """How many arguments `hidden_arguments` adds."""
    prints: bool = False

    def __init__(self, labels: tuple[str, ...]) -> None:
        self.labels = labels
        """What messages call each argument."""
        self.recipes: dict[object, Any] = {}
        self.glances: list[tuple[Any, str | None, object]] = []
        """For each watch: a dict and a key, or a cell and None; and what that held. While they all
        still do, it is current."""

    def is_current(self) -> bool:
        return True

    def hidden_arguments(self) -> list[Any]:
        return []

    def printed(self, rank: int, count: Any, log: Any) -> str:
        """What a launch left in its last two hidden arguments, if it `prints`."""
        return ""


class Binder:
    """What `kernel.__hetmem__` is: it finds the form for a call's arguments."""

    name: str
    flat: tuple[int, Form, dict[object, Any], bool] | None = None
    """The latest form that took arrays and numbers by position, and has no hidden arguments.

    It is their count, the form, its recipes, and whether it has watches: all that a launch needs.
    """

    def bind(
        self, args: Sequence[Any], named: Mapping[str, Any], own: Sequence[str]
    ) -> tuple[Form, Sequence[Any]]:
        """The form, and its arguments but for the hidden ones. `own` are the call's keywords."""
        raise NotImplementedError
