"""From a call of `parallel_for` to its launch: the signature, the recipe, and the frame."""

from __future__ import annotations

import weakref
from typing import Any, Final

import numpy as np

from hetmem._errors import is_interrupt
from hetmem._execute import copying, lifetime
from hetmem._execute.arrays import FOREIGN_TYPES, foreign, operand_of, unowned
from hetmem._execute.engine import Engine
from hetmem._execute.executor import Operation, submit
from hetmem._execute.filling import FillingLaunch
from hetmem._execute.launch import Launch
from hetmem._kernel.binding import is_compound
from hetmem._kernel.forms import Binder
from hetmem._locks import gate
from hetmem._memory.operand import Operand
from hetmem._memory.process import LOCK
from hetmem._memory.storage import Storage
from hetmem._memory.tasks import Backlog, Task
from hetmem._options import AUTO, as_shape
from hetmem._plan.frame import WEAK, LocalArray
from hetmem._plan.recipe import make_recipe
from hetmem._plan.records import Recipe

_MOST_SIGNATURES: Final = 256
_MOST_RECIPES: Final = 32
_SCALARS: Final[set[object]] = {*WEAK, *(np.dtype(code).type for code in "?bhilqBHILQefdgFDG")}
_VIEWS: Final[set[object]] = set()
"""The types that have been seen to describe themselves."""
_NDARRAY: Final[Any] = np.ndarray
_NUMBERS: Final[Any] = (*WEAK, np.generic)


def launch(
    where: Any,
    backlog: Backlog,
    extent: object,
    kernel: Any,
    args: Any,
    named: Any,
    group: object,
    placement: object,
    after: Any,
) -> Task:
    """`where` is an engine, or else has a `call` that chooses one."""
    with gate():
        lengths = lengths_of(extent, "extent")
        group = None if group is None else lengths_of(group, "group")
        try:
            flat: tuple[int, Any, Any, bool] | None = kernel.__hetmem__.flat
        except AttributeError:
            flat = None
        fits = flat is not None and not named and len(args) == flat[0]
        if flat is not None and fits and not (flat[3] and not is_current(flat[1])):
            job: Task | None = (
                call(where, backlog, lengths, flat[1], flat[2], args, group, placement, after)
                if isinstance(where, Engine)
                else where.call(lengths, flat[1], flat[2], args, group, placement, after)
            )
            if job is not None:
                return job

        form, args = bind(kernel, args, named, group, placement, after)
        args = (*args, *form.hidden_arguments())
        try:
            job = (
                call(where, backlog, lengths, form, None, args, group, placement, after)
                if isinstance(where, Engine)
                else where.call(lengths, form, None, args, group, placement, after)
            )
        finally:
            if form.prints:  # its log is a plain array, so the launch has ended
                print(form.printed(len(lengths), *args[-2:]), end="", flush=True)
        assert job is not None
        return job


def is_current(form: Any) -> bool:
    """`form.is_current()`. Compiled, it runs no Python while the names hold what they did."""
    glances: list[tuple[Any, Any, Any]] = form.glances
    try:
        for holder, name, seen in glances:
            if name is None:
                now = holder.cell_contents
            else:
                scope: dict[object, object] = holder
                now = scope.get(name, scope)
            if now is not seen:
                break
        else:
            return True
    except ValueError as error:  # the cell is empty
        if is_interrupt(error):
            raise
    return bool(form.is_current())


def bind(
    kernel: Any, args: Any, named: Any, group: object, placement: object, after: object
) -> tuple[Any, Any]:
    """The form, and its arguments but for the hidden ones."""
    binder = getattr(kernel, "__hetmem__", None)
    if not isinstance(binder, Binder):
        raise TypeError(f"{kernel!r} is not a kernel. Decorate the function with @hm.kernel.")
    own = ["group"] if group is not None else []
    own += ["placement"] if placement is not AUTO else []
    own += ["after"] if after else []
    return binder.bind(args, named, own)


def call(
    engine: Engine,
    backlog: Backlog | None,
    lengths: Any,
    form: Any,
    guessed: Any,
    args: tuple[Any, ...],
    group: object,
    placement: object,
    after: Any,
    temporaries: Any = (),
) -> Task | None:
    """Check a call, find its recipe, and submit it. With no `backlog`, only give its `Launch`.

    `guessed` is the form's recipes if only the number of arguments chose it. It may be wrong, and
    the result is then None. A graph passes the storages of its `temporaries`.
    """
    first: int = lengths[0] if lengths else 0
    signature: list[object] = [engine, group, placement, len(lengths), first.bit_length()]
    values: list[Any] = []
    arrays: list[Any] | None = None
    fills = False
    for value in args:
        kind: object = type(value)
        ours = getattr(value, "__hetmem__", None) if kind in _VIEWS else None
        if ours is not None or kind not in _SCALARS:
            ours = foreign(value, engine) if ours is None and kind in FOREIGN_TYPES else ours
            if kind is _NDARRAY and (ours := unowned(value)) is not None:
                arrays = _with(arrays, value)
            if ours is not None:
                value = ours
            elif guessed is not None and is_compound(value):
                return None
            else:
                value = describe(value, engine, form.labels[len(values)])
            if isinstance(value, Operand):
                kind = value.kind
                if value.storage is None and value.owner is not None:
                    arrays = _with(arrays, value.owner)
                    value.owner = None  # a frame outlasts its call, and must not keep them
                if value.home is not None and value.home is not engine:
                    raise _elsewhere(value, engine, form.labels[len(values)])
                storage = value.storage
                if storage is not None:
                    fills = fills or storage.pending is not None
                    if storage.closed and storage not in temporaries:
                        storage.check_open()
            else:
                kind = value if isinstance(value, LocalArray) else type(value)
        signature.append(kind)
        values.append(value)

    key: object = tuple(signature)
    known: dict[object, list[Recipe]] = form.recipes if guessed is None else guessed
    try:
        recipes = known.get(key)
    except TypeError as error:  # what cannot be hashed is no placement, as the recipe will say
        if is_interrupt(error):
            raise
        recipes = None
    frame, k = None, 0
    while frame is None and recipes is not None and k < len(recipes):
        recipe, k = recipes[k], k + 1
        frame = recipe.frame(lengths, values)
    if frame is None:
        arguments: Any = (form, lengths, group, placement, values)
        recipe = make_recipe(engine.target, engine.profile, *arguments)
        remember(engine, form, key, recipe)
        frame = recipe.frame(lengths, values)
        assert frame is not None

    if backlog is not None and recipe.empty:
        nothing = Operation([], [])
        nothing.blocking = recipe.blocking
        submit(nothing, backlog, after)
        return nothing
    if backlog is not None and recipe.stale:
        described = (lengths, form, values, group, placement, arrays)
        return _with_snapshots(engine, backlog, recipe, described, after)
    if fills:
        job: Launch = FillingLaunch(engine, recipe, frame, arrays)
    else:
        job = Launch(engine, recipe, frame, arrays)
    return job if backlog is None else start(job, backlog, after)


def start(job: Launch, backlog: Backlog, after: Any) -> Task:
    job.blocking = job.blocking or job.recipe.blocking
    try:
        submit(job, backlog, after)
    finally:
        if job.shares:
            job.engine.pool.collect()  # the driver is to let go of the user's arrays at once
    return job


def prepare(
    engine: Engine,
    lengths: Any,
    form: Any,
    args: Any,
    group: object,
    placement: object,
    temporaries: Any,
) -> Launch:
    """A checked launch, which is not submitted."""
    job = call(engine, None, lengths, form, None, args, group, placement, None, temporaries)
    assert isinstance(job, Launch)
    return job


def _with(arrays: list[Any] | None, owner: object) -> list[Any]:
    """Most launches have no owners to hold, and are spared the list."""
    if arrays is None:
        return [owner]
    arrays.append(owner)
    return arrays


def lengths_of(value: Any, name: str) -> Any:
    if type(value) is int:
        if 0 <= value < 1 << 61:
            return (value,)
    elif type(value) is tuple:
        for length in value:
            if type(length) is not int or not 0 <= length < 1 << 61:
                break
        else:
            return value
    lengths = as_shape(value, name)
    if any(length >= 1 << 61 for length in lengths):
        if name == "extent" and 0 in lengths:
            return (0,) * len(lengths)
        raise ValueError(f"{name} {lengths} has more than 2**48 items. Use a smaller one.")
    return lengths


def describe(value: Any, engine: Engine, label: object) -> Any:
    """An argument as a frame holds it."""
    if type(value) is not _NDARRAY:
        ours = getattr(value, "__hetmem__", None)
        if isinstance(ours, (Operand, LocalArray)):
            _VIEWS.add(type(value))
            return ours
        if isinstance(value, _NUMBERS):
            if not isinstance(value, np.generic):
                return next(kind(value) for kind in WEAK if isinstance(value, kind))
            if value.dtype.kind in "biufc":
                return value.dtype.type(value)
    return operand_of(value, engine, label)


def _elsewhere(operand: Operand, engine: Engine, label: str) -> ValueError:
    if operand.storage is not None and operand.storage.home not in (None, engine):
        return not_at_home(operand.storage, engine)
    return ValueError(
        f"{label} is an accessor for another accelerator than {engine.id}. "
        "Leave out on=, or use that accelerator's queue."
    )


def not_at_home(storage: Storage, engine: Engine) -> ValueError:
    assert storage.home is not None
    return ValueError(
        f"this allocation is on {storage.home.id}, so {engine.id} cannot use it. "
        "Copy it with queue.copy, or use a Buffer."
    )


def remember(engine: Engine, form: Any, key: object, recipe: Recipe) -> None:
    """A kernel holds its own recipes, by signature and the newest first, so they go with it."""
    with LOCK:
        engine.forms.add(weakref.ref(form, engine.forms.discard))
        if key not in form.recipes and len(form.recipes) >= _MOST_SIGNATURES:
            del form.recipes[next(iter(form.recipes))]
        form.recipes[key] = [recipe, *form.recipes.get(key, ())][:_MOST_RECIPES]


class Given:
    """An argument that has been described already."""

    def __init__(self, described: object) -> None:
        self.__hetmem__ = described


def holding(value: Any, arrays: object) -> Any:
    """An argument that keeps the user's arrays alive, if it has no storage to do that."""
    if not isinstance(value, Operand) or value.storage is not None:
        return value
    twin = value.but(value.traits.mode, value.traits.placement)
    twin.owner = [value.owner, arrays]
    return twin


def given(values: list[Any]) -> tuple[Any, ...]:
    """A frame's values, as arguments again."""
    return tuple([Given(v) if isinstance(v, (Operand, LocalArray)) else v for v in values])


def _with_snapshots(
    engine: Engine, backlog: Backlog, recipe: Recipe, described: Any, after: Any
) -> Task:
    """Inputs that overlap an output are read from copies, as in NumPy."""
    _, _, values, _, _, arrays = described
    made: list[Any] = []
    try:
        for name, positions in recipe.stale:
            old = holding(values[positions[0]], arrays)
            why = f"`{name}` overlaps an output"
            snapshot = copying.snapshot(engine, backlog, after, old, why, False, made)
            for position in positions:
                traits = values[position].traits
                # Placement does not apply to an allocation, and so not to its snapshot.
                free = traits.source not in ("plain", "foreign", "follows")
                values[position] = snapshot.but(traits.mode, "any" if free else traits.placement)
        return call_again(engine, backlog, described, after)
    finally:
        lifetime.close_all(made)


def call_again(engine: Engine, backlog: Backlog, described: Any, after: Any) -> Task:
    """Submit a call whose arguments have been described already, and are as a frame holds them."""
    extent, form, values, group, placement, arrays = described
    args = given([holding(value, arrays) for value in values])
    task = call(engine, backlog, extent, form, None, args, group, placement, after)
    assert task is not None
    return task
