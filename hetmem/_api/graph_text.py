"""`graph.explain`: a graph's plan, in words."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby

from hetmem._execute.graphs import Schedule, Work
from hetmem._plan.fusing import Group
from hetmem._plan.nodes import Node
from hetmem._plan.records import Slot
from hetmem._plan.slots import why_whole


def explain(schedule: Schedule, where: str) -> str:
    calls, works = sum(len(work.calls) for work in schedule.works), schedule.works
    lines = [f"graph of {_count(calls, 'call')} on {where}, in {_count(len(works), 'stage')}"]
    for number, work in enumerate(works, 1):
        lines += ["", f"Stage {number}: {_manner(work)}"]
        lines += [f"  {line}" for line in _details(schedule, work)]
    return "\n".join(lines)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _manner(work: Work) -> str:
    recipe, kernels = work.stage.recipe, _count(len(work.stage.members), "kernel")
    if recipe is None:
        return kernels if work.node.transfer is None else "a transfer"
    if recipe.steps[0].items is None:
        return f"{kernels} run whole, with each array placed once"
    return f"{kernels} stream together, over {_count(work.stage.extent[0], 'row')}"


def _kernel(group: Group, node: Node) -> str:
    if group.form is None:
        return node.name
    held = "a temporary" if group.registers == 1 else f"{group.registers} temporaries"
    registers = f", with {held} in registers" if group.registers else ""
    return f"{node.name}, fused from {len(group.members)} calls{registers}"


def _details(schedule: Schedule, work: Work) -> Iterator[str]:
    members = work.stage.members
    for line, alike in groupby(_kernel(schedule.groups[k], schedule.kernels[k]) for k in members):
        times = len(list(alike))
        yield line if times == 1 else f"{line}, {times} times"
    for apart in dict.fromkeys(schedule.groups[k].apart for k in members):
        if apart is not None and apart != work.stage.ended:
            yield f"not fused: {apart}"
    recipe = work.node.recipe
    if work.node.transfer is None and recipe.steps[0].items is not None:
        yield from map(_array, recipe.slots)
    if work.stage.ended is not None:
        yield f"ends: {work.stage.ended}"


def _array(slot: Slot) -> str:
    name = f"`{slot.name}` of {slot.user}" if slot.user else f"`{slot.name}`"
    if slot.window is None:
        why = why_whole(slot)
        return f"{name} is placed whole{f': it {why}' if why else ''}"
    what = "exists a chunk at a time" if slot.fixed else "can be cut into chunks"
    halo = slot.facts.halo_rows
    return f"{name} {what}" + f", with a halo of {_count(halo, 'row')}" * bool(halo)
