"""A launch that first writes the `fill` of a reused buffer, as part of its own commands."""

from __future__ import annotations

from typing import Any, Final

from hetmem._execute.launch import Launch
from hetmem._execute.mover import bind, evaluate
from hetmem._execute.reports import Report
from hetmem._memory import tracker
from hetmem._memory.operand import Operand
from hetmem._memory.pool import Site
from hetmem._memory.process import LOCK
from hetmem._memory.series import Series
from hetmem._plan.records import Commands, Frame, Slot

_NONE_DUE: Final[dict[Operand, bytes]] = {}


class FillingLaunch(Launch):
    """Some of its storages have a `pending` fill, and a replica that is ready to take it.

    If all its other operands are settled, it treats those as settled too. A fill that only a
    reduction's combiner needs then goes just before that, so the long kernel is not held up.
    Otherwise the fills go to the validity map, and it is a launch like any other.
    """

    fills = True
    _due: dict[Operand, bytes] = _NONE_DUE
    """The element of each operand that it is to fill."""
    _commands: Commands | None = None
    _is_filled: bool = False

    def run(self) -> None:
        self._due = {}
        with LOCK:
            for k, slot in enumerate(self.recipe.slots):
                operand = self.operands[k]
                storage = operand.storage
                if storage is None or storage.pending is None:
                    continue
                site = storage.resident
                here = site is not None and site.pool is self.engine.pool and not self.recipe.splits
                # Other readers would not wait for a fill that a reader made.
                usable = slot.movable and slot.settles_on_device and slot.writes
                if here and usable and operand.whole and operand.order == "C":
                    self._due[operand] = storage.pending
                else:
                    tracker.add_storage(storage)
        super().run()

    def _settled(self, slot: Slot, operand: Operand) -> Site | None:
        storage = operand.storage
        if storage is not None and storage.pending is not None:
            return storage.resident
        if operand in self._due:  # another thread has entered the fill in the map
            del self._due[operand]
        return super()._settled(slot, operand)

    def _place(self, commands: Commands, room: int) -> Frame:
        assert self.sites is not None
        with LOCK:
            for k, operand in enumerate(self.operands):
                if operand in self._due and operand.storage is not None:
                    tracker.add_storage(operand.storage)
                    self.sites[k] = None
        self._due = _NONE_DUE
        return super()._place(commands, room)

    def _queue(self, commands: Commands, frame: Frame, report: Report | None) -> None:
        self._commands = commands
        super()._queue(commands, frame, report)

    def launch(self, bound: object) -> None:
        if not self._due:
            super().launch(bound)
            return
        self.atomic, steps = False, self.frame.steps
        if isinstance(bound, Series) and steps is not None:
            kept = steps.with_fills
            if kept is None or kept[0] is not bound or kept[1] != self._elements():
                kept = steps.with_fills = bound, self._elements(), self._series()
            super().launch(kept[2])
        else:
            for fill in self._fills():
                super().launch(bind(fill))
            super().launch(bound)
        self._is_filled = True

    def _elements(self) -> list[bytes | None]:
        return [self._due.get(operand) for operand in self.operands]

    def _fills(self) -> list[Any]:
        assert self.sites is not None
        found = []
        for k, element in enumerate(self._elements()):
            site = self.sites[k]
            if element is not None and site is not None:
                found.append(self.engine.mover.whole_fill(site, self.operands[k].nbytes, element))
        return found

    def _series(self) -> Series:
        """The launches of a reduction, with the fills among them."""
        assert self._commands is not None and self.sites is not None
        frame, report = self.frame, self.reports[0] if self.reports else None
        given = evaluate(self._commands.whole, frame.extent, frame.values, [*self.sites, report])
        main, nbytes, before, after = given[:4], given[4], given[5], given[6]
        slots = [s for k, s in enumerate(self.recipe.slots) if self.operands[k] in self._due]
        if all(slot.first in main[0][1].left_to_combiner for slot in slots):
            return Series([*before, main, *self._fills(), *after], nbytes)
        return Series([*self._fills(), *before, main, *after], nbytes)

    def on_commit(self) -> None:
        if self._due and not self._is_filled:  # it has issued nothing
            return
        for k, operand in enumerate(self.operands):
            if operand in self._due and self.sites is not None:
                tracker.note_filled(operand, self.sites[k])
        super().on_commit()

    def finish(self) -> None:
        super().finish()
        self._due, self._commands = _NONE_DUE, None
