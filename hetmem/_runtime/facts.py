"""What placement needs to know of a launch."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from hetmem._kernel.contract import Call, Usage
from hetmem._kernel.recipe import Recipe
from hetmem._memory import regions, validity
from hetmem._memory.layout import Layout, Shape, footprint, is_c_contiguous, locate
from hetmem._memory.pool import recognise
from hetmem._memory.validity import HOST
from hetmem._options import Placement
from hetmem._placement import model
from hetmem._placement.model import Array, Problem, Route
from hetmem._ring import LARGEST_RING
from hetmem._runtime import residency
from hetmem._runtime.engine import Engine
from hetmem._runtime.history import HABIT, PLANNING, Tenant, expected_uses
from hetmem._runtime.operands import Operand
from hetmem._runtime.plan import Plan
from hetmem._runtime.storage import Replica
from hetmem._transfer.schedule import row_bytes, stored_bytes

_WORTH_CALIBRATING = 1 << 20


@dataclass(slots=True)
class Argument:
    """An array of a launch."""

    name: str
    operand: Operand
    usage: Usage
    placement: Placement
    note: str = ""


class Facts:
    def __init__(
        self, engine: Engine, recipe: Recipe, call: Call, movable: dict[int, Argument]
    ) -> None:
        self.engine = engine
        self.recipe = recipe
        self.call = call
        self.movable = movable
        self.refusals: dict[int, str] = {}
        """Why the driver would not use an array in place, where it has been asked."""

    def _misfit(self, argument: Argument, offset: int, strides: tuple[int, ...]) -> str | None:
        """Why the kernel cannot use an array that lies so."""
        _, shape, _, dtype = argument.operand.layout
        if self.recipe.needs_c_order:
            if not is_c_contiguous(shape, strides, dtype.itemsize):
                return "native code needs it C-contiguous"
        elif not argument.usage.atomic:
            return None
        if any(step % dtype.alignment for step in (offset, *strides)):
            return "it is not aligned for its dtype"
        return None

    def keeps(self, argument: Argument) -> bool:
        """Whether a copy of the array is a replica, rather than temporary."""
        storage, layout = argument.operand.storage, argument.operand.layout
        if storage is None or storage.residence == "in_place" or storage.live_views:
            return False
        if not (self.recipe.needs_c_order or argument.usage.atomic):
            return True
        alignment = self.engine.info.alignment if self.recipe.needs_c_order else 1
        found = locate(layout, storage.box)
        return found is not None and not found[0] % alignment and not self._misfit(argument, *found)

    def replica(self, argument: Argument) -> Replica | None:
        storage = argument.operand.storage
        assert storage is not None
        return residency.existing_replica(storage, self.engine, argument.operand.layout)

    def problem(self, room: int, forbids: bool, lazily: bool = False) -> Problem:
        engine, call = self.engine, self.call
        arrays = tuple(self._array(p, forbids, lazily) for p in self.movable)
        all_fit = sum(array.device_bytes for array in arrays) <= room
        if all_fit and any(a.has_paid or (a.stays and not a.off_device) for a in arrays):
            # Likely a loop on the device, whose next launch would move this one's outputs there.
            saved = PLANNING / 2
            arrays = tuple(self._priced(a, -saved * a.writes) if a.setup else a for a in arrays)
        return Problem(
            kernel=self.recipe.name,
            where=engine.id,
            arrays=arrays,
            rows=call.extent[0],
            row_multiple=call.group[0] if call.group else 1,
            operations=self.recipe.operations,
            room=room,
            max_allocation=engine.info.limits.max_allocation,
            unified=engine.unified,
            stages_in_place=engine.staging == "host",
            keeps_bindings=engine.info.dialect is not None,
        )

    def _array(self, position: int, forbids: bool, lazily: bool) -> Array:
        """`lazily` leaves out where the data is now, which is not known until the launch's turn."""
        engine, argument = self.engine, self.movable[position]
        operand, usage, placement = argument.operand, argument.usage, argument.placement
        layout, storage, region = operand.layout, operand.storage, operand.region
        start, stop, nbytes = region[0][0], region[-1][1], stored_bytes(layout)
        refusal = self.refusals.get(position) or self._misfit(
            argument, layout.address, layout.strides
        )
        to_share, known = 0, recognise(start, stop)
        if not engine.uses_in_place(known):
            if not engine.info.shares_host_memory:
                way_out = "; hm.empty() gives some that it can" if engine.reaches_host else ""
                refusal = f"the device cannot use this host memory without a copy{way_out}"
            elif storage is None:
                to_share = stop - start
            elif engine not in storage.shares:
                to_share = storage.box.stop - storage.box.start

        keeps = self.keeps(argument)
        replica = self.replica(argument) if keeps else None
        off_device, off_host, rent, stays, settled = nbytes, 0, 0.0, keeps, False
        expected = 0
        if operand.tracked and not lazily:
            off_host = regions.size(validity.missing(region, HOST))
            off_device = regions.size(validity.missing(region, replica)) if keeps else nbytes
        if storage is not None and storage.residence != "follows":
            placement = "zero_copy" if storage.residence == "in_place" and not refusal else "copy"
        elif storage is not None and not lazily:
            past = storage.history
            streak = past.next_streak(usage.writes)
            if keeps and not (past.uses or engine.unified or replica):
                expected = expected_uses(engine.forebears(self.recipe, position))
            stays &= streak < HABIT
            settled = keeps and not streak and expected != 1
            rent = past.rent.get(engine, 0.0) if off_device and settled else 0.0
        if forbids and placement == "auto":
            resident = keeps and (usage.overwrites or not off_device)
            placement = "copy" if refusal or (resident and (off_host or replica)) else "zero_copy"
        fixed = storage is not None and storage.residence == "device" and keeps
        array = Array(
            name=argument.name,
            nbytes=nbytes,
            itemsize=layout.dtype.itemsize,
            reads=usage.reads,
            writes=usage.writes,
            atomic=usage.atomic,
            overwrites=usage.overwrites,
            touches=usage.touches,
            sequential=usage.sequential and _runs_along_last_axis(layout.shape, layout.strides),
            placement=placement,
            row_bytes=row_bytes(layout, usage, self.call.extent[0]),
            halo_rows=usage.halo[1] - usage.halo[0] if usage.halo else 0,
            direct=engine.mover.is_direct(known) and not footprint(layout).axes,
            not_in_place=refusal,
            to_share=to_share,
            stays=stays,
            off_device=off_device,
            off_host=off_host,
            device_bytes=0 if fixed else nbytes,
            rent=rent,
            expected=expected,
        )
        if settled and off_device and placement == "auto" and not (refusal or engine.unified):
            assert storage is not None
            return self._priced(array, 0.0 if to_share else storage.history.setup(engine))
        return array

    def _priced(self, array: Array, setup: float) -> Array:
        profile = self.engine.profile
        owed = array.rent + model.rent(array, False, profile) * max(array.expected, 1)
        return array._replace(setup=setup, has_paid=owed >= model.price(array, profile) + setup)

    def plan_for(self, problem: Problem) -> Plan:
        movable, engine = self.movable, self.engine
        layouts = {p: Layout(0, *a.operand.layout[1:]) for p, a in movable.items()}
        usages = {p: a.usage for p, a in movable.items()}
        replicated = frozenset(p for p, a in movable.items() if self.keeps(a))
        # Of rent, only whether it is paid matters, so that plans need not be made for each sum.
        arrays = tuple(
            a._replace(rent=0.0, expected=0) if a.rent or a.expected else a for a in problem.arrays
        )
        need = sum(array.device_bytes for array in arrays)
        # So it is with room: any that is ample will do.
        room = problem.room if problem.room < 2 * need + LARGEST_RING else engine.pool.limit
        problem = problem._replace(arrays=arrays, room=room)
        shelf = engine.plans(self.recipe, problem, engine.profile, replicated, *layouts.values())
        if not shelf:
            shelf.append(Plan(engine, self.recipe, problem, layouts, usages, replicated))
        plan: Plan = shelf[0]
        return plan

    def charge(
        self, problem: Problem, routes: dict[int, Route], measured: float | None
    ) -> list[Tenant]:
        """Enter a launch in the history of its buffers and allocations."""
        found, profile = [], self.engine.profile
        for (position, argument), array in zip(self.movable.items(), problem.arrays, strict=True):
            if argument.operand.storage is not None:
                pays = routes[position] == "zero_copy" and array.placement == "auto"
                rent = model.rent(array, problem.unified, profile) if pays else 0.0
                history = argument.operand.storage.history
                price = model.price(array, profile) if rent else 0.0
                if not history.uses:
                    self.engine.forebears(self.recipe, position).append(history)
                found.append(Tenant(history, array.writes, array.touches is None, rent, price))
                found[-1].charge(self.engine, measured)
        return found


@lru_cache(maxsize=4096)
def _runs_along_last_axis(shape: Shape, strides: Shape) -> bool:
    """Whether neighbours on the last axis share cache lines, as they are or once packed."""
    steps = [
        abs(stride) for count, stride in zip(shape, strides, strict=True) if count > 1 and stride
    ]
    return not steps or steps[-1] == min(steps)


def is_weighty(problem: Problem) -> bool:
    """Whether a measured profile could change the choice by more than it costs to get."""
    open_choices = [a for a in problem.arrays if a.placement in ("auto", "stream")]
    if problem.unified and all(a.placement == "auto" and not a.not_in_place for a in open_choices):
        return False
    return (
        sum(a.off_device for a in open_choices if a.row_bytes or not a.not_in_place)
        >= _WORTH_CALIBRATING
    )
