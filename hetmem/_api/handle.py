"""What the classes that are given an accelerator know of it."""

from __future__ import annotations

from hetmem._execute.engine import Engine


class Handle:
    """The base of `Accelerator`.

    A public object shows its inner counterpart to the rest of hetmem as `__hetmem__`.
    """

    __hetmem__: Engine


def engine_of(accelerator: object) -> Engine:
    engine = getattr(accelerator, "__hetmem__", None)
    if not isinstance(engine, Engine):
        raise TypeError(f"expected an Accelerator, as from hm.accelerator(), not {accelerator!r}")
    return engine
