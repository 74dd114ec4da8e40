"""The lifetime of CUDA's graphs and texture objects, against a model of the driver."""

from collections import Counter
from ctypes import c_uint64
from functools import partial
from itertools import count
from struct import pack

import numpy as np
import pytest

from hetmem.backend import Memory, Span, Texture, UnsupportedError
from tests.plugins.sweep import as_if_compiled, noticed, sweep

cu = pytest.importorskip("cuda.bindings.driver")

from hetmem_cuda import _driver, _graphs  # noqa: E402
from hetmem_cuda._handles import Handles  # noqa: E402
from hetmem_cuda._textures import Textures  # noqa: E402

OK = cu.CUresult.CUDA_SUCCESS
LAUNCH = (7, pack("=7I28xQ", 1, 1, 1, 1, 1, 1, 0, 0), None, None)
ALIGNMENTS = {"TEXTURE_PITCH_ALIGNMENT": 32, "TEXTURE_ALIGNMENT": 512}
PAIRS = {
    "graph": ("create_graph", "destroy_graph"),
    "executable": ("instantiate", "destroy_executable"),
    "texture": ("create_texture", "destroy_texture"),
    "copy": ("allocate", "free"),
}


class Driver:
    """An interrupt can land as one of its entry points returns, but not inside one."""

    def __init__(self):
        self.live, self.events, self._numbers = {}, [], count(1024, 1024)
        for kind, (create, destroy) in PAIRS.items():
            setattr(self, create, noticed(partial(self._create, kind)))
            setattr(self, destroy, noticed(partial(self._destroy, kind)))
        self.push_context = self.pop_context = {}.get

    @as_if_compiled
    def _create(self, kind, place, *_):
        c_uint64.from_address(place).value = number = next(self._numbers)
        self.live[number] = kind

    @as_if_compiled
    def _destroy(self, kind, number):
        assert self.live[number] == kind
        del self.live[number]
        self.events += [kind]

    def counts(self):
        return Counter(self.live.values())


@pytest.fixture
def context(monkeypatch):
    monkeypatch.setattr(_driver, "EntryPoints", Driver)
    context = _driver.Context(0)
    context.handle = 1
    monkeypatch.setattr(cu, "cuGraphAddKernelNode", lambda *_: (OK, cu.CUgraphNode(1)))
    monkeypatch.setattr(cu, "cuCtxSynchronize", lambda: context.direct.events.append("wait"))
    return context


def image(memory, offset=0, columns=8):
    return Texture(Span(memory, offset), 3, columns, 1, np.dtype("f4"))


def test_only_so_many_graphs_are_kept_and_a_dropped_one_makes_room(context, monkeypatch):
    monkeypatch.setattr(_graphs, "_MOST_GRAPHS", 3)
    graphs = Handles(context)
    kept = [_graphs.bind_graph(context, graphs, [LAUNCH] * 2) for _ in range(3)]
    with pytest.raises(UnsupportedError, match="3 CUDA graphs"):
        _graphs.bind_graph(context, graphs, [LAUNCH] * 2)
    del kept[0]
    kept.append(_graphs.bind_graph(context, graphs, [LAUNCH] * 2))
    assert context.direct.live == {bound[0]: "executable" for bound in kept}


@pytest.mark.parametrize(
    ("offset", "columns", "pitch"), [(512, 8, None), (32, 8, 32), (0, 7, 32), (0, 9, 64)]
)
def test_a_texture_is_copied_only_if_it_is_not_aligned(context, offset, columns, pitch):
    textures, memory = Textures(context, ALIGNMENTS.get), Memory(1 << 20, 4096)
    made, _ = textures.find(image(memory, offset, columns))
    assert textures.find(image(memory, offset, columns))[0] is made
    width = 4 * columns
    assert made.refresh == (pitch and (memory.handle + offset, width, 1024, pitch, width, 3))
    textures.release(memory)
    assert not context.direct.live


def test_unused_textures_are_freed_once_queued_work_has_ended(context):
    textures, memory = Textures(context, ALIGNMENTS.get), Memory(1 << 20, 1 << 20)
    held, _owner = textures.find(image(memory))
    for frame in range(1, 30):
        textures.find(image(memory, 512 * frame))
        assert context.direct.counts()["texture"] <= 9
    assert held.handle.value in context.direct.live
    assert context.direct.events == ["wait", *["texture"] * 8] * 3


def test_no_interrupt_leaks_an_object_or_frees_one_twice(context):
    graphs, memory = Handles(context), Memory(1 << 20, 1 << 20)
    textures = Textures(context, ALIGNMENTS.get)

    def prepare():
        for frame in range(8):
            textures.find(image(memory, 512 * frame))

    def free():
        graphs.collect()
        textures.release(memory)

    def action():
        _graphs.bind_graph(context, graphs, [LAUNCH] * 2)
        textures.find(image(memory, columns=7))
        free()

    def check():
        assert textures.find(image(memory, columns=7))[0].handle.value in context.direct.live
        free()
        assert not context.direct.live

    sweep(action, check, prepare)
