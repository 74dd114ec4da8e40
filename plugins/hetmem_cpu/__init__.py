"""The reference backend: kernels run in NumPy, on the host."""

from collections.abc import Sequence

from hetmem.backend import Backend, Device, hookimpl


def _discover() -> Sequence[Device]:
    from hetmem_cpu._device import ReferenceDevice

    return [ReferenceDevice(shares=True), ReferenceDevice(shares=False)]


@hookimpl
def hetmem_backend() -> Backend:
    return Backend(interface=1, discover=_discover, priority=-10)
