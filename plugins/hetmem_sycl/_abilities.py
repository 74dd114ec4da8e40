"""What a device can do that dpctl does not tell, from whichever of its drivers will say."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from hetmem.backend import DeviceType
from hetmem_sycl import _level_zero, _opencl

_PROMISED_CONSTANT_BYTES = 64 << 10
_ATOMIC_ACCESS, _ROUNDS_CORRECTLY = 1 << 1, 1 << 7


@dataclass(frozen=True)
class Abilities:
    type: DeviceType
    constant_memory: int
    host_atomics: bool
    rounds: bool
    """Whether it can round float32 division and square root correctly."""
    float_atomics: tuple[int, int]
    """As `opencl_options` takes them. Level Zero and OpenCL use the same bits."""


def abilities_of(device: Any) -> Abilities:
    """What no driver confirms is not claimed."""
    ask = partial(_opencl.device_number, device.name)
    # On Arc, only the OpenCL driver says so. The two have one compiler.
    rounds = bool(ask(_opencl.SINGLE_FP_CONFIG, 0) & _ROUNDS_CORRECTLY)
    if _level_zero.drives(device):
        said = _level_zero.properties(device)
    else:
        single, double = (ask(key, 0) for key in _opencl.FLOAT_ATOMIC_CAPABILITIES)
        said = _level_zero.Properties(
            integrated=bool(ask(_opencl.HOST_UNIFIED_MEMORY, 0)),
            host_atomics=bool(ask(_opencl.HOST_MEMORY_CAPABILITIES, 0) & _ATOMIC_ACCESS),
            rounds=rounds,
            float_atomics=(single, double),
        )
    kind: DeviceType = "cpu" if device.is_cpu else "other"
    if device.is_gpu:
        kind = "integrated_gpu" if said.integrated else "discrete_gpu"
    return Abilities(
        type=kind,
        constant_memory=ask(_opencl.CONSTANT_BUFFER_SIZE, _PROMISED_CONSTANT_BYTES),
        host_atomics=said.host_atomics or kind == "cpu",
        rounds=said.rounds or rounds,
        float_atomics=said.float_atomics,
    )
