"""OpenCL loaders: adding the pip-installed Intel runtime, and finding broken entries."""

from __future__ import annotations

import ctypes
import os
import sys
import threading

from hetmem._errors import is_interrupt

_VARIABLE = "OCL_ICD_FILENAMES"
_lock = threading.Lock()  # Guards the edit of the variable, which two backends may make at once.


def expose_intel_runtime() -> str | None:
    """Add the runtime in the `intel-opencl-rt` wheel to the drivers that OpenCL loaders find.

    Call it before the first enumeration, which is when a loader reads its settings. The
    system's drivers stay visible. Returns the library's path, or None without the wheel.
    """
    from importlib import metadata
    from pathlib import Path

    try:
        files = metadata.files("intel-opencl-rt") or []
    except metadata.PackageNotFoundError:
        return None
    name = "intelocl64.dll" if sys.platform == "win32" else "libintelocl.so"
    found = (Path(str(file.locate())).resolve() for file in files if file.name == name)
    library = next((str(path) for path in found if path.exists()), None)
    if library is not None:
        with _lock:
            listed = [path for path in os.environ.get(_VARIABLE, "").split(os.pathsep) if path]
            if library not in listed:
                os.environ[_VARIABLE] = os.pathsep.join([*listed, library])
    return library


def opencl_loader_faults() -> list[str]:
    """Describe each OpenCL driver that is registered but cannot be loaded, with the fix."""
    from pathlib import Path

    faults = [
        f"{_VARIABLE} names {path}, which {fault}. Correct or unset the variable."
        for path in os.environ.get(_VARIABLE, "").split(os.pathsep)
        if path and (fault := _fault(path))
    ]
    vendors = Path(os.environ.get("OCL_ICD_VENDORS") or "/etc/OpenCL/vendors")
    for file in [vendors] if vendors.suffix == ".icd" else sorted(vendors.glob("*.icd")):
        try:
            library = file.read_text(errors="replace").strip()
        except OSError as error:
            if is_interrupt(error):
                raise
            faults.append(f"The loader file {file} cannot be read: {error.strerror}.")
            continue
        if fault := _fault(library):
            faults.append(
                f"The loader file {file} points to {library or 'nothing'}, which {fault}. "
                "Reinstall that driver, or remove the file."
            )
    return faults


def _fault(library: str) -> str | None:
    if not library or (os.path.isabs(library) and not os.path.exists(library)):
        return "does not exist"
    try:
        ctypes.CDLL(library)
    except (OSError, ValueError) as error:
        if is_interrupt(error):
            raise
        return f"does not load ({error})"
    return None
