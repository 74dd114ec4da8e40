"""The SYCL backend, through dpctl."""

from collections.abc import Sequence

from hetmem.backend import AcceleratorNotFoundError, Backend, Device, hookimpl


@hookimpl
def hetmem_backend() -> Backend:
    notes: list[str] = []

    def discover() -> Sequence[Device]:
        try:
            from hetmem_sycl._discovery import find_devices
        except ImportError as error:
            raise AcceleratorNotFoundError(
                f'dpctl does not import ({error}). In a clone of hetmem, run: pip install ".[sycl]"'
            ) from error
        return find_devices(notes)

    return Backend(interface=1, discover=discover, notes=lambda: notes, priority=10)
