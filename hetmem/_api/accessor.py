"""A declared use of a buffer or an allocation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from hetmem._errors import AccessError
from hetmem._execute.access import Hold
from hetmem._execute.engine import Engine
from hetmem._memory.operand import Operand
from hetmem._options import Mode, Placement


class Accessor:
    """Made by `access`. Open it with `with`, or pass it to `parallel_for`."""

    def __init__(
        self,
        view: Any,
        mode: Mode,
        engine: Engine | None,
        placement: Placement,
        check_cpu_access: Callable[[Mode], None],
    ) -> None:
        self._view = view
        self._mode = mode
        self._engine = engine
        self._placement = placement
        self._check_cpu_access = check_cpu_access
        self._hold: Hold | None = None
        self.__hetmem__: Operand = view.__hetmem__.but(mode, placement)
        self.__hetmem__.home = engine or self.__hetmem__.home

    def __enter__(self) -> Any:
        if self._hold is not None and self._hold.is_open:
            raise AccessError("this accessor is already open. Call access() again for another.")
        if self._engine is None:
            self._check_cpu_access(self._mode)
        if self._mode != "read":
            self.__hetmem__.check_writable("this buffer")
        self._hold = Hold(self.__hetmem__, self._mode, self._engine, self._placement)
        try:
            return self._hold.open(self)
        except BaseException:
            self._hold.abandon()
            raise

    def __exit__(self, *_: object) -> None:
        if self._hold is not None:
            try:
                self._hold.close()
            except BaseException:
                self._hold.abandon()
                raise

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Accessor cannot be pickled. Pass its Buffer, and call access() there.")

    def __repr__(self) -> str:
        where = "the host" if self._engine is None else self._engine.id
        return f"<hetmem.Accessor {self._mode} on {where} of {self._view!r}>"
