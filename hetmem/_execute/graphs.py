"""Recording a graph's calls, and running them."""

from __future__ import annotations

from typing import Any

from hetmem._execute import copying, lifetime
from hetmem._execute.arrays import operand_of
from hetmem._execute.engine import Engine
from hetmem._execute.executor import Operation, submit
from hetmem._execute.submit import _Given, _launch, describe, lengths_of
from hetmem._kernel.forms import Binder
from hetmem._locks import gate
from hetmem._memory.operand import Operand, whole_of
from hetmem._memory.storage import Storage
from hetmem._memory.tasks import Backlog, Task
from hetmem._options import AUTO
from hetmem._plan import nodes
from hetmem._plan.nodes import FIRST_TEMPORARY, Node
from hetmem._plan.recipe import make_recipe


class _Join(Operation):
    reads_spoilt = True


class Recording:
    def __init__(self, engine: Engine, backlog: Backlog) -> None:
        self.engine, self.backlog = engine, backlog
        self.calls: list[Node] = []
        self.temporaries: dict[Storage, None] = {}
        self._free = FIRST_TEMPORARY

    def temporary(self, shape: Any, dtype: Any) -> Operand:
        storage = nodes.temporary_storage(self._free, shape, dtype)
        self._free += (storage.nbytes // 4096 + 2) * 4096
        self.temporaries[storage] = None
        return whole_of(storage)

    def launch(
        self, extent: Any, kernel: Any, args: Any, named: Any, group: Any, placement: Any
    ) -> None:
        engine, lengths = self.engine, lengths_of(extent, "extent")
        group = None if group is None else lengths_of(group, "group")
        binder = getattr(kernel, "__hetmem__", None)
        if not isinstance(binder, Binder):
            raise TypeError(f"{kernel!r} is not a kernel. Decorate the function with @hm.kernel.")
        own = ["group"] * (group is not None) + ["placement"] * (placement is not AUTO)
        form, args = binder.bind(args, named, own)
        args = (*args, *form.hidden_arguments())
        values = [describe(v, engine, label) for v, label in zip(args, form.labels, strict=True)]
        recipe = make_recipe(engine.target, engine.profile, form, lengths, group, placement, values)
        frame = recipe.frame(lengths, values)
        assert frame is not None
        self.calls.append(nodes.launch_node(form, placement, recipe, frame, None))

    def copy(self, src: Any, dst: Any) -> None:
        source, target = operand_of(src, self.engine, "src"), operand_of(dst, self.engine, "dst")
        self.calls.append(nodes.copy_node(source, target))

    def fill(self, dst: Any, value: Any) -> None:
        target = operand_of(dst, self.engine, "dst")
        self.calls.append(nodes.fill_node(target, value))

    def explain(self) -> str:
        return "\n".join(node.name for node in self.calls)

    def run(self, after: Any, progress: bool) -> Task:
        made = {
            old: lifetime.new_storage(old.shape, old.dtype, "follows") for old in self.temporaries
        }
        lease: set[None] = set()
        for storage in made.values():
            lifetime.open_storage(storage, lease)

        def real(value: Any) -> Any:
            if not isinstance(value, Operand):
                return _Given(value) if isinstance(value, tuple) else value
            if (old := value.storage) is not None and old in made:
                address = value.address - old.address + made[old].address
                value = Operand(address, value.shape, value.strides, value.dtype, made[old])
            elif old is None:
                value = value.but(None, "auto")
            return _Given(value)

        engine, backlog, tasks = self.engine, self.backlog, []
        with gate():
            try:
                for node in self.calls:
                    args = tuple(map(real, node.values))
                    if node.kind == nodes.COPY:
                        tasks.append(copying.copy(engine, backlog, args[0], args[1], after))
                    elif node.kind == nodes.FILL:
                        tasks.append(copying.fill(engine, backlog, args[0], args[1], after))
                    else:
                        call = (node.extent, node.form, None, args, node.group, node.placement)
                        tasks.append(_launch(engine, backlog, *call, after))
            finally:
                lifetime.close_all(list(made.values()))
            job = _Join([], [])
            job.sources = tasks
            submit(job, backlog, [*tasks, *(after or ())])
        return job
