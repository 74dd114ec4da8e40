"""Rules for sequences of launches, which a device offers through `bind_sequence`."""

from __future__ import annotations

from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np

import hetmem as hm
from hetmem._kernel.emit.c_textures import SCALES
from hetmem._memory.series import REPLAYED_FROM
from hetmem.backend import LocalBytes, Span, Texture, Triple, UnsupportedError
from hetmem.testing import _kernels
from hetmem.testing._probe_kernels import TABLE_WORDS, locations, probe_source
from hetmem.testing._rule import NotApplicable, equal, rule
from hetmem.testing._subject import Subject, noise, values

_ONE = (1, 1, 1)


def _words(s: Subject, count: int) -> list[Span]:
    return [Span(s.put(np.zeros(16, np.uint32))) for _ in range(count)]


def _first_words(s: Subject, *spans: Span) -> list[Any]:
    return [s.get(span.memory, 1, np.uint32)[0] for span in spans]


def _needs_sequences(s: Subject) -> None:
    word = Span(s.allocate(64))
    try:
        s.device.bind_sequence([s.add(word, word, 1), s.add(word, word, 1)])
    except UnsupportedError:
        raise NotApplicable("`bind_sequence` joins no launches") from None


@rule("replay.order")
def order(s: Subject) -> None:
    """`bind_sequence` runs nothing. Its result runs each launch after the one before, and keeps
    its place among a stream's commands."""
    _needs_sequences(s)
    a, b, c, d = _words(s, 4)
    sequence = s.device.bind_sequence([s.add(a, b, 10, rounds=s.slow), s.add(b, c, 100)])
    equal("[b, c] when a sequence is only bound", _first_words(s, b, c), 0)
    s.stream.launch(s.add(a, a, 1, rounds=2 * s.slow))
    s.stream.launch(sequence)
    s.stream.copy(c, d, 4)
    what = "[a, b, c, d] after a += 1, a sequence of b = a + 10 and c = b + 100, and d = c"
    equal(what, _first_words(s, a, b, c, d), [1, 11, 111, 111])


@rule("replay.reusable")
def reusable(s: Subject) -> None:
    """A sequence keeps its own launches, which may repeat, and can be launched again and on any
    stream. So can the bindings that it was made from."""
    _needs_sequences(s)
    a, b = _words(s, 2)
    one, ten = s.add(a, a, 1), s.add(b, b, 10)
    short, long = s.device.bind_sequence([one, ten]), s.device.bind_sequence([one] * 300)
    for stream in (s.stream, s.device.create_stream()):
        for bound in (short, long, one, short, short, one):
            stream.launch(bound)
        stream.fence().wait()
    equal("two words after 610 launches that add 1, and 6 of 10", _first_words(s, a, b), [610, 60])


@rule("replay.groups")
def groups(s: Subject) -> None:
    """Each launch of a sequence has its own program, groups and group."""
    _needs_sequences(s)
    program, widest = s.program("locate"), s.info.max_group or (4, 3, 2)
    x, y, z = map(min, widest, (4, 3, 2)) if program.max_group_size >= 24 else _ONE
    nx, ny, nz = map(min, s.info.max_groups, (5, 2, 3))
    shapes: list[tuple[Triple, Triple]] = [((nx, ny, nz), (x, y, z)), ((nx, 1, 1), _ONE)]
    models = [locations(*shape) for shape in shapes]
    blocks = [s.put(np.zeros_like(model)) for model in models]
    launches = []
    for shape, model, block in zip(shapes, models, blocks, strict=True):
        launches.append(program.bind(*shape, [Span(block), values(*model.shape[2::-1])]))
        launches.append(s.add(Span(block), Span(block), 1, model.size))
    s.stream.launch(s.device.bind_sequence(launches))
    for shape, model, block in zip(shapes, models, blocks, strict=True):
        found = s.get(block, model.size, np.uint32).reshape(model.shape)
        equal("the ids, plus 1, of {} groups of {}".format(*shape), found, model + 1)


@rule("replay.current")
def current(s: Subject) -> None:
    """Each run of a sequence sees the bytes that its constant arguments and textures hold then.
    `bind_sequence` may refuse such launches."""
    _needs_sequences(s)
    size = min(4, s.program("reverse").max_group_size, (s.info.max_group or (4,))[0])
    block, table = s.put(data := noise(size, np.uint32)), s.put(np.zeros(TABLE_WORDS, np.uint32))
    arguments: Any = Span(block), Span(table), LocalBytes(4 * size), values(size)
    reverse = s.program("reverse").bind(_ONE, (size, 1, 1), arguments)
    with suppress(UnsupportedError):
        sequence = s.device.bind_sequence([s.add(Span(table), Span(table), 1, size), reverse])
        for _ in range(2):
            s.stream.launch(sequence)
        what = "words that were twice reversed, and added to constants of 1 and then 2"
        equal(what, s.get(block, size, np.uint32), data + 3)

    offered = [each for each in product(SCALES, range(1, 5)) if all(s.device.texture_limit(*each))]
    for (dtype, channels), columns in product(offered[:1], (7, 256)):
        (origin, out), start = _words(s, 2), Span(s.allocate(32 * columns))
        arguments = origin, Texture(start, 2, columns, channels, dtype), out, values(1)
        sample = s.program("sample").bind(_ONE, _ONE, arguments)
        with suppress(UnsupportedError):
            sequence = s.device.bind_sequence([sample, sample])
            for value in (50, 200):
                pixels = np.full(2 * columns * channels, value, dtype)
                s.stream.copy(s.address(pixels), start, pixels.nbytes)
                s.stream.launch(sequence)
                found = s.get(out.memory, 1, "f4") * SCALES[dtype]
                equal(f"a texture {columns} pixels wide", found, value, tolerance=0.02)


@rule("replay.dropped")
def dropped(s: Subject) -> None:
    """A sequence outlasts the bindings and programs that it was made from, and runs to its end
    though it is dropped meanwhile."""
    _needs_sequences(s)
    (a, b), slow, source = _words(s, 2), s.slow, probe_source(s.info.dialect, "add")
    binary = s.program("add").binary
    program = s.device.compile(source, binary)
    slowly, quickly = values(1, slow), values(1)
    sequence = s.device.bind_sequence(
        [program.bind(_ONE, _ONE, [a, a, each]) for each in (slowly, quickly)]
    )
    del program
    s.device.compile(source, binary)
    for _ in range(2):
        s.stream.launch(sequence)
    del sequence
    s.stream.launch(s.device.bind_sequence([s.add(a, b, 10), s.add(b, b, 10)]))
    s.device.compile(source, binary)
    what = "[a, b] after two runs of a += 2, and another sequence for b = a + 20"
    equal(what, _first_words(s, a, b), [4, 24])


@rule("replay.graph")
def graph(s: Subject) -> None:
    """An `hm.Graph` that is run again and again works on its buffers' present contents."""
    _needs_sequences(s)
    model = np.arange(64, dtype="f4")
    with hm.Buffer(model.copy()) as x, hm.Buffer(model.copy()) as y:
        recorded = hm.Graph(s.queue)
        recorded.parallel_for(64, _kernels.affine, x, y, placement="copy")
        recorded.parallel_for(32, _kernels.affine, y[32:], x[:32], placement="copy")
        for run in range(2 * REPLAYED_FROM):
            s.queue.fill(x[32:], run)
            recorded.run().wait()
        equal("a buffer after a graph's last run", np.array(x[:32]), 4 * run + 3)
