"""Every conformance rule, from the device's methods up to the kernel language."""

from hetmem.testing._rule import Rule
from hetmem.testing._rules import (
    accessors,
    allocations,
    blocks,
    buffers,
    contention,
    exchange,
    functions,
    kernels,
    launches,
    limits,
    placement,
    queues,
    reductions,
    replay,
    sharing,
    streams,
    textures,
)

# In this order the first failure is the nearest to the cause.
_INTERFACE = (blocks, launches, streams, sharing, exchange)
_ON_TOP = (allocations, buffers, accessors, queues, placement, kernels, reductions)
_OPTIONAL = (textures, replay)
_IN_FULL = (functions, limits, contention)

RULES = {
    value.name: value
    for module in _INTERFACE + _ON_TOP + _OPTIONAL + _IN_FULL
    for value in vars(module).values()
    if isinstance(value, Rule)
}
