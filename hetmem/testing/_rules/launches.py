"""Rules for compiling, binding and launching."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from hetmem.backend import KernelError, LocalBytes, Span, Triple
from hetmem.testing._probe_kernels import TABLE_WORDS, locations, probe_source
from hetmem.testing._rule import equal, expect, needs, raises, rule
from hetmem.testing._subject import Subject, noise, values


@rule("launch.arguments")
def launch_arguments(s: Subject) -> None:
    """A launch runs each work-item once, with its blocks and the bytes of its values."""
    data = noise(400, np.uint32)
    block, other = s.put(data), s.put(data)
    s.stream.launch(s.add(Span(block), Span(block), 0x01020304, 333))
    s.stream.launch(s.add(Span(block), Span(other), 1, 1))
    model = np.concatenate([data[:333] + 0x01020304, data[333:]])
    equal("400 words, of which 333 were added to", s.get(block, 400, np.uint32), model)
    equal("the word that one work-item wrote", s.get(other, 2, np.uint32), [model[0] + 1, data[1]])


@rule("launch.offset")
def launch_offset(s: Subject) -> None:
    """A span that is an argument points at its offset, a multiple of `info.alignment`."""
    step = max(s.info.alignment, 4) // 4
    data = noise(3 * step + 16, np.uint32)
    source, target = s.put(data), s.put(model := np.zeros_like(data))
    s.stream.launch(s.add(Span(source, 4 * step), Span(target, 12 * step), 1, 8))
    model[3 * step :][:8] = data[step:][:8] + 1
    what = f"8 words read at offset {4 * step} and written at offset {12 * step}"
    equal(what, s.get(target, data.size, np.uint32), model)


@rule("launch.dimensions")
def launch_dimensions(s: Subject) -> None:
    """`groups` and `group` are given fastest axis first, as are the dialect's three ids."""
    program = s.program("locate")
    widest = s.info.max_group or (4, 3, 2)
    group: Triple = (min(4, widest[0]), min(3, widest[1]), min(2, widest[2]))
    if program.max_group_size < 24:
        group = (min(group[0], program.max_group_size), 1, 1)
    most = s.info.max_groups
    groups = (min(5, most[0]), min(2, most[1]), min(3, most[2]))
    model = locations(groups, group)
    block = s.put(np.full_like(model, 0xFFFFFFFF))
    s.stream.launch(program.bind(groups, group, [Span(block), values(*model.shape[2::-1])]))
    found = s.get(block, model.size, np.uint32).reshape(model.shape)
    for part, name in enumerate(("group", "local")):
        what = f"{name} ids, as x + 256y + 65536z at [z, y, x], for {groups} groups of {group}"
        equal(what, found[..., part], model[..., part])


@rule("launch.many-groups")
def launch_many_groups(s: Subject) -> None:
    """A launch may have more than 65,535 groups if `info.max_groups` says so."""
    count = min(70_000, s.info.max_groups[0])
    block = s.put(data := noise(count, np.uint32))
    s.stream.launch(s.add(Span(block), Span(block), 1, count))
    equal(f"a word from each of {count} groups", s.get(block, count, np.uint32), data + 1)


@rule("launch.group")
def launch_group(s: Subject) -> None:
    """A group of `max_group_size` work-items runs, with its own local memory, a barrier that
    holds all of them, and the constant argument of its own launch."""
    program, limit = s.program("reverse"), s.info.limits.group_size
    size = program.max_group_size
    expect(1 <= size <= limit, "max_group_size", f"from 1 to limits.group_size, {limit}", size)
    size = min(size, (s.info.max_group or (size,))[0], s.info.limits.local_memory // 8)
    data = noise(5 * size, np.uint32)
    tables = [noise(TABLE_WORDS, np.uint32, seed) for seed in (1, 2)]
    blocks = [(s.put(data), s.put(table)) for table in tables]
    for block, constants in blocks:
        arguments = (Span(block), Span(constants), LocalBytes(4 * size), values(size))
        s.stream.launch(program.bind((5, 1, 1), (size, 1, 1), arguments))
    for (block, _), table in zip(blocks, tables, strict=True):
        equal(
            f"5 groups of {size} words, each reversed in local memory and added to constants",
            s.get(block, data.size, np.uint32).reshape(5, size),
            data.reshape(5, size)[:, ::-1] + np.resize(table, size),
        )


@rule("bind.reusable")
def bind_reusable(s: Subject) -> None:
    """A binding keeps its own arguments, and can be launched again and on any stream."""
    first, second = s.put(np.zeros(4, np.uint32)), s.put(np.zeros(4, np.uint32))
    ones, tens = s.add(Span(first), Span(first), 1, 4), s.add(Span(second), Span(second), 10, 4)
    for stream in (s.stream, s.device.create_stream()):
        for bound in (ones, tens, ones, ones, tens):
            stream.launch(bound)
        stream.fence().wait()
    equal("a block after 6 launches that add 1", s.get(first, 4, np.uint32), 6)
    equal("a block after 4 launches that add 10", s.get(second, 4, np.uint32), 40)


@rule("compile.binary")
def compile_binary(s: Subject) -> None:
    """`compile` gives a working program from an earlier binary."""
    binary = s.program("add").binary or b""
    needs(binary, "programs offer no binary")
    program = s.device.compile(probe_source(s.info.dialect, "add"), binary)
    block = s.put(data := noise(4, np.uint32))
    s.stream.launch(program.bind((4, 1, 1), (1, 1, 1), [Span(block), Span(block), values(3)]))
    equal("a kernel built with its binary", s.get(block, 4, np.uint32), data + 3)


@rule("compile.error")
def compile_error(s: Subject) -> None:
    """Source that does not build, or lacks the entry point, raises `KernelError`."""
    needs(s.info.dialect, "the device takes Python callables")
    source = probe_source(s.info.dialect, "add")
    with raises("compiling a syntax error", KernelError):
        s.device.compile(replace(source, text=f"{source.text!s}\nnot C at all"), None)
    with raises("compiling a source without the named kernel", KernelError):
        s.device.compile(replace(source, name="hm_absent"), None)
