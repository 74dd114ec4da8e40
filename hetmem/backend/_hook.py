"""The pluggy hook through which a plugin announces its backend."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pluggy

from hetmem.backend._device import Device

INTERFACE_VERSION = 1

hookimpl = pluggy.HookimplMarker("hetmem")
hookspec = pluggy.HookspecMarker("hetmem")


@dataclass(frozen=True, kw_only=True)
class Backend:
    """A backend. Its name is that of its entry point in the group `hetmem`.

    Attributes:
        interface: The `INTERFACE_VERSION` that the plugin was written for, as a literal number.
        discover: Start the driver and list its devices, best first. Called at most once in a
            process. With none to offer, raise `AcceleratorNotFoundError` with the cause and the
            fix.
        notes: Advice for `hetmem doctor`, asked for after `discover`.
        priority: Among devices of one type, higher is listed first. Below zero is listed after all
            others, and there priority counts before type.
    """

    interface: int
    discover: Callable[[], Sequence[Device]]
    notes: Callable[[], Sequence[str]] = tuple
    priority: int = 0


@hookspec
def hetmem_backend() -> Backend:
    """Describe the plugin's backend, without importing or starting its driver."""
    raise NotImplementedError
