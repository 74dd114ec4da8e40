"""The CUDA backend, through cuda-bindings and NVRTC."""

from collections.abc import Sequence

from hetmem.backend import AcceleratorNotFoundError, Backend, Device, hookimpl


@hookimpl
def hetmem_backend() -> Backend:
    notes: list[str] = []

    def discover() -> Sequence[Device]:
        try:
            from hetmem_cuda._discovery import find_devices
        except ImportError as error:
            raise AcceleratorNotFoundError(
                f"cuda-bindings does not import ({error}). "
                'In a clone of hetmem, run: pip install ".[cuda]", or ".[cuda12]" for a CUDA 12 '
                "driver or a GPU before Turing."
            ) from error
        return find_devices(notes)

    return Backend(interface=1, discover=discover, notes=lambda: notes, priority=10)
