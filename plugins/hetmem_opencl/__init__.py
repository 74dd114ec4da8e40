"""The OpenCL backend, through PyOpenCL."""

from collections.abc import Sequence

from hetmem.backend import AcceleratorNotFoundError, Backend, Device, hookimpl


@hookimpl
def hetmem_backend() -> Backend:
    notes: list[str] = []

    def discover() -> Sequence[Device]:
        try:
            from hetmem_opencl._discovery import find_devices
        except ImportError as error:
            raise AcceleratorNotFoundError(
                f"PyOpenCL does not import ({error}). "
                'In a clone of hetmem, run: pip install ".[opencl]"'
            ) from error
        return find_devices(notes)

    return Backend(interface=1, discover=discover, notes=lambda: notes, priority=0)
