"""The multicore backend: kernels are compiled for the host's cores, with a C compiler."""

import os
from collections.abc import Sequence

from hetmem.backend import Backend, Device, hookimpl


def _discover() -> Sequence[Device]:
    from hetmem_multicore._compiler import find_compiler
    from hetmem_multicore._device import MulticoreDevice

    return [MulticoreDevice(find_compiler())]


@hookimpl
def hetmem_backend() -> Backend:
    # The reference's priority is -10. Only it makes all of checked mode's reports.
    checked = os.environ.get("HETMEM_CHECK", "") not in ("", "0")
    return Backend(interface=1, discover=_discover, priority=-11 if checked else -9)
