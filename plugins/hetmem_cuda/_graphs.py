"""A sequence of launches as a CUDA graph, which one driver call starts.

It is built node by node. Capturing a stream would break if any thread waited for the context.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cu

from hetmem.backend import UnsupportedError
from hetmem_cuda._driver import Context, checked, failure
from hetmem_cuda._handles import Handle, Handles
from hetmem_cuda._packing import LaunchBuffer, shape_of

_MOST_GRAPHS = 512
"""One of ten launches takes 120 KiB of an H100's memory, which no `memory_limit` counts."""


def bind_graph(context: Context, graphs: Handles, launches: Sequence[Any]) -> Any:
    """A binding with no packed launch, whose function is the executable graph."""
    if any(inputs is not None for _, _, inputs, _ in launches):
        raise UnsupportedError("a launch must first copy to constant memory or to a texture")
    graphs.collect()  # The driver lets one that is running end first.
    if len(graphs) >= _MOST_GRAPHS:
        raise UnsupportedError(f"the device has {_MOST_GRAPHS} CUDA graphs already")
    executable = Handle(context.direct.destroy_executable)
    owner = graphs.add(executable, tuple(launches))
    context.attempt(_instantiate, context, executable, launches)
    return executable.value, None, None, owner


def _instantiate(context: Context, executable: Handle, launches: Sequence[Any]) -> None:
    direct, buffer, node = context.direct, LaunchBuffer(), cu.CUDA_KERNEL_NODE_PARAMS()
    node.extra = buffer.extra
    graph = Handle(direct.destroy_graph)
    try:
        if status := direct.create_graph(graph.place, 0):
            raise failure(status)
        whole, last = cu.CUgraph(graph.value), list[Any]()
        for function, packed, _, _ in launches:
            buffer.bytes.raw, node.func = packed, function
            groups, group, node.sharedMemBytes = shape_of(packed)
            node.gridDimX, node.gridDimY, node.gridDimZ = groups
            node.blockDimX, node.blockDimY, node.blockDimZ = group
            last = [checked(cu.cuGraphAddKernelNode(whole, last, len(last), node))]
        if status := direct.instantiate(executable.place, graph.value, 0):
            raise failure(status)
    finally:
        if graph.pointer:
            direct.destroy_graph(graph.pointer.value)
