"""One device's compiled kernels, cached in memory and on disk."""

from __future__ import annotations

import hashlib
import threading
from concurrent.futures import Future

from hetmem._errors import DeviceError, HetmemError, typed
from hetmem._folders import cache_folder, store
from hetmem.backend import Device, Program, Source

_MAGIC = b"hetmem-kernel-1\n"
"""A cache file is this line, the SHA-256 of the binary, and the binary."""


def read_binary(stored: bytes) -> bytes | None:
    """The binary in a cache file, or None if the file is damaged or of another version."""
    binary = stored[len(_MAGIC) + 32 :]
    return binary if stored == wrap_binary(binary) else None


def wrap_binary(binary: bytes) -> bytes:
    return _MAGIC + hashlib.sha256(binary).digest() + binary


class Programs:
    def __init__(self, backend: str, device: Device) -> None:
        self.info = device.info
        self.compiled = 0
        self._identity = (backend, device.info.name, device.info.driver)
        self._device = device
        self._lock = threading.Lock()  # guards `_programs`
        self._programs: dict[Source, Future[Program]] = {}

    def get(self, source: Source) -> Program:
        if source.function is not None:
            return self._compile(source, None)
        mine: Future[Program] = Future()
        with self._lock:
            future = self._programs.setdefault(source, mine)
        if future is not mine:
            return self.get(source) if future.exception() else future.result()
        try:
            mine.set_result(self._load(source))
        except BaseException:
            with self._lock:
                del self._programs[source]
            mine.set_exception(DeviceError())
            raise
        return mine.result()

    def _load(self, source: Source) -> Program:
        self.compiled += 1
        key = hashlib.sha256(repr((self._identity, source)).encode()).hexdigest()
        path = cache_folder() / "kernels" / key
        try:
            binary = read_binary(path.read_bytes())
        except OSError:
            binary = None
        program = self._compile(source, binary)
        if binary is None and (binary := program.binary) is not None:
            store(path, wrap_binary(binary))
        return program

    def _compile(self, source: Source, binary: bytes | None) -> Program:
        try:
            return self._device.compile(source, binary)
        except HetmemError:
            raise
        except Exception as error:
            raise typed(error) from error
