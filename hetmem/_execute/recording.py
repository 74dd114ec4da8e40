"""Checking and recording a graph's calls."""

from __future__ import annotations

from typing import Any, Final

import numpy as np

from hetmem._errors import OutOfMemoryError, UnsupportedError
from hetmem._execute import copying, lifetime
from hetmem._execute.arrays import operand_of, plain
from hetmem._execute.engine import Engine
from hetmem._execute.launch import Launch
from hetmem._execute.submit import Given, bind, call, given, lengths_of, prepare
from hetmem._memory.layout import as_ndarray
from hetmem._memory.operand import Operand, whole_of
from hetmem._memory.storage import Storage
from hetmem._memory.tracker import READS, WRITES
from hetmem._options import AUTO
from hetmem._plan import builtin
from hetmem._plan.frame import WEAK
from hetmem._plan.nodes import FIRST_TEMPORARY, Node
from hetmem._plan.slots import overlap
from hetmem._units import size_text

_LARGEST_TEMPORARY: Final = 1 << 52
_STEADY: Final[Any] = (np.ndarray, np.generic, *WEAK)


class Recording:
    """A call is *unsteady* if it names outside values, or has arguments that were converted.

    Each run checks those calls again, and so sees the present contents.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.calls: list[Node] = []
        self.version = 0
        """Changes whenever `calls` does."""
        self.temporaries: dict[Storage, None] = {}
        self._free = FIRST_TEMPORARY
        self._held: list[object] = []
        """The user's objects, so that no buffer is collected."""
        self._unsteady: list[tuple[int, Any, Any]] = []
        """The number of each, a function that checks it again, and that function's arguments."""
        self._copies: list[tuple[Any, Any, str]] = []

    def temporary(self, shape: Any, dtype: Any) -> Operand:
        storage = lifetime.new_storage(shape, dtype, "follows", (None, self._free))
        if storage.nbytes > _LARGEST_TEMPORARY:
            raise OutOfMemoryError(
                f"a temporary of shape {shape} would take {size_text(storage.nbytes)}, and the "
                f"most is {size_text(_LARGEST_TEMPORARY)}. Split the work."
            )
        storage.is_temporary = storage.closed = True
        self._free += (storage.nbytes // 4096 + 2) * 4096
        self.temporaries[storage] = None
        return whole_of(storage)

    def launch(
        self, extent: Any, kernel: Any, args: Any, named: Any, group: Any, placement: Any
    ) -> None:
        engine, lengths = self.engine, lengths_of(extent, "extent")
        group = None if group is None else lengths_of(group, "group")
        flat = None if named else getattr(getattr(kernel, "__hetmem__", None), "flat", None)
        node, leaves, own = None, args, self.temporaries
        if flat is not None and len(args) == flat[0] and not (flat[3] and not flat[1].is_current()):
            job = call(engine, None, lengths, flat[1], flat[2], args, group, placement, None, own)
            node = node_of(job, flat[1], placement) if isinstance(job, Launch) else None
        if node is None:
            form, leaves = bind(kernel, args, named, group, placement, None)
            node = self._launch(lengths, form, leaves, group, placement)
        if node.recipe.empty:
            return
        converts = node.arrays is not None and not _are_steady(leaves)
        if converts or node.form.hidden or node.form.watches:
            again = (kernel, args, named, leaves, converts)
            self._unsteady.append((len(self.calls), self._launch_again, again))
        self._add(node, leaves)

    def _launch(self, lengths: Any, form: Any, leaves: Any, group: Any, placement: Any) -> Node:
        args = (*leaves, *form.hidden_arguments())
        job = prepare(self.engine, lengths, form, args, group, placement, self.temporaries)
        node = node_of(job, form, placement)
        node.log = args[-2:] if form.prints else None
        return node

    def _launch_again(
        self, old: Node, kernel: Any, args: Any, named: Any, leaves: Any, converts: bool
    ) -> Node:
        form, group = old.form, old.recipe.kernel.group
        if not form.is_current():
            form, now = bind(kernel, args, named, group, old.placement, None)
            leaves = leaves if len(now) == len(leaves) else now  # scalars stay as they were
        elif not (converts or form.hidden):
            return old
        node = self._launch(old.frame.extent, form, leaves, group, old.placement)
        return old if node.frame is old.frame and not form.prints else node

    def copy(self, src: Any, dst: Any) -> None:
        self._add_transfer(self._copy, src, dst)

    def fill(self, dst: Any, value: Any) -> None:
        dtype = self._operand(dst, "dst").dtype
        element = np.frombuffer(copying.element_bytes(dtype, value), dtype)
        self._add_transfer(self._fill, element, dst)

    def _add_transfer(self, check: Any, source: Any, dst: Any) -> None:
        node = check(None, source, dst)
        if node.transfer[1].nbytes:
            if not _are_steady((source, dst)):
                self._unsteady.append((len(self.calls), check, (source, dst)))
            self._add(node, (source, dst))

    def _copy(self, _: Node | None, src: Any, dst: Any) -> Node:
        source, target = self._operand(src, "src"), self._operand(dst, "dst")
        copying.check_copy(source, target)
        ends = None if overlap(source, target) else self._as_numbers([source, target])
        node = self._builtin(builtin.copy_elements, ends) if ends else None
        node = node or Node([source, target], [READS, WRITES])
        node.transfer = source, target
        return node

    def _fill(self, _: Node | None, element: Any, dst: Any) -> Node:
        target = self._operand(dst, "dst")
        target.check_writable("dst")
        ends = self._as_numbers([target])
        values = ends and [*ends, element.view(ends[0].dtype)[0]]
        node = self._builtin(builtin.fill_elements, values) if values else None
        node = node or Node([target], [WRITES])
        node.transfer = element[0], target
        return node

    def _operand(self, value: Any, name: str) -> Operand:
        operand = operand_of(value, self.engine, name)
        if operand.storage is not None and operand.storage not in self.temporaries:
            operand.storage.check_open()
        return operand

    def _as_numbers(self, operands: list[Operand]) -> list[Any] | None:
        """Views through which a kernel here can move these arrays' very bytes, if there are any."""
        first, engine = operands[0], self.engine
        dtype, shape = first.dtype, first.shape
        if any(each.site is not None or each.home not in (None, engine) for each in operands):
            return None
        numeric = dtype.isnative and dtype.char in "bBhHiIlLqQefF" + "dD" * engine.info.doubles
        if not numeric and (dtype.names is not None or dtype.itemsize not in (1, 2, 4, 8)):
            return None
        flat = not 1 <= len(shape) <= 3
        if not first.nbytes or (flat and any(each.order != "C" for each in operands)):
            return None
        dtype = dtype if numeric else np.dtype(f"u{dtype.itemsize}")
        shape = (first.nbytes // dtype.itemsize,) if flat else shape
        found = []
        for each in operands:
            strides = (dtype.itemsize,) if flat else each.strides
            view = Operand(
                each.address,
                shape,
                strides,
                dtype,
                each.storage,
                each.owner,
                "plain",
                each.writable,
            )
            view.borrowed = each.borrowed
            found.append(view)
        return found

    def _builtin(self, kernel: Any, values: list[Any]) -> Node:
        form, leaves = bind(kernel, given(values), {}, None, AUTO, None)
        return self._launch(values[0].shape, form, leaves, None, AUTO)

    def adopt(self, node: Node) -> None:
        """Add a call of another recording, which may be for another engine, as it is now."""
        if node.engine is not self.engine:
            if any(operand.site is not None for operand in node.operands):
                raise UnsupportedError(f"{self.engine.id} cannot reach another library's array")
            node = self._launch_here(node) if node.transfer is None else self._transfer_here(node)
        self._add(node, None)

    def _launch_here(self, old: Node) -> Node:
        extent, args, group = old.frame.extent, given(old.frame.values), old.recipe.kernel.group
        job = prepare(self.engine, extent, old.form, args, group, old.placement, self.temporaries)
        node = node_of(job, old.form, old.placement)
        node.arrays, node.log = old.arrays, old.log
        return node

    def _transfer_here(self, old: Node) -> Node:
        source, target = old.transfer
        if isinstance(source, Operand):
            return self._copy(None, Given(source), Given(target))
        return self._fill(None, np.array([source], target.dtype), Given(target))

    def _add(self, node: Node, held: object) -> None:
        node.engine = self.engine
        self.calls.append(node)
        self._held.append(held)
        self.version += 1

    def follow(self, array: Any, convert: Any, name: str) -> None:
        """If `convert` gave this array as a copy, have each run bring the copy up to date."""
        if array.size and not np.may_share_memory(array, convert()):
            self._copies.append((as_ndarray(plain(array).layout, array), convert, name))

    def refresh(self) -> None:
        for array, convert, name in self._copies:
            now = convert()
            if (now.shape, now.dtype) != (array.shape, array.dtype):
                raise ValueError(
                    f"{name} was {array.dtype}{list(array.shape)} when the graph recorded it, and "
                    f"is now {now.dtype}{list(now.shape)}. Record a new graph."
                )
            array[...] = now
        for number, check, arguments in self._unsteady:
            self.engine = self.calls[number].engine
            node = check(self.calls[number], *arguments)
            if node is not self.calls[number]:
                node.engine = self.engine
                self.calls[number] = node
                self.version += 1


def node_of(job: Launch, form: Any, placement: object) -> Node:
    node = Node(job.operands, job.modes)
    node.form, node.placement, node.recipe = form, placement, job.recipe
    node.frame, node.arrays = job.frame, job.arrays
    return node


def _are_steady(values: Any) -> bool:
    for value in values:
        if not isinstance(value, _STEADY) and not hasattr(value, "__hetmem__"):
            return False
    return True
