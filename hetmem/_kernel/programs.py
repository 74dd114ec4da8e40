"""One device's compiled kernels, cached in memory and on disk."""

from __future__ import annotations

import hashlib
import threading
import weakref
from collections import deque

from hetmem._errors import typed
from hetmem._folders import cache_folder, fetch, store
from hetmem.backend import Device, Program, Source

_RECENT = 16
"""How many are kept besides, for a kernel that a function defines anew at each call."""
_MAGIC = b"hetmem-kernel-1\n"
"""A cache file is this line, the SHA-256 of the binary, and the binary."""

PLUGINS: dict[str, str] = {}
"""For each backend that has started, a hash of its plugin's version and source."""


def read_binary(stored: bytes) -> bytes | None:
    """The binary in a cache file, or None if the file is damaged or of another version."""
    binary = stored[len(_MAGIC) + 32 :]
    return binary if stored == wrap_binary(binary) else None


def wrap_binary(binary: bytes) -> bytes:
    return _MAGIC + hashlib.sha256(binary).digest() + binary


class Programs:
    """A program lasts while a kernel uses it. Kernels that come to one source share it."""

    def __init__(self, backend: str, device: Device) -> None:
        self.info = device.info
        self.compiled = 0
        self._identity = (backend, PLUGINS.get(backend), device.info.name, device.info.driver)
        self._device = device
        self._programs: dict[Source, weakref.ref[Program]] = {}
        self._recent: deque[Program] = deque(maxlen=_RECENT)
        self._locks: dict[Source, threading.RLock] = {}
        """Each is held while its source compiles. A signal handler may ask for the same source."""

    def get(self, source: Source) -> Program:
        """Only a finished program is recorded, so an error or an interrupt leaves no trace."""
        if source.function is not None:
            return self._compile(source, None)
        with self._locks.setdefault(source, threading.RLock()):
            held = self._programs.get(source)
            if held is None or (program := held()) is None:
                program = self._load(source)
                self._programs[source] = weakref.ref(program)
                self._forget_freed()
        if not any(program is other for other in list(self._recent)):
            self._recent.append(program)
        return program

    def _forget_freed(self) -> None:
        for source, held in list(self._programs.items()):
            if held() is None:
                self._programs.pop(source, None)
                self._locks.pop(source, None)

    def _load(self, source: Source) -> Program:
        self.compiled += 1
        key = hashlib.sha256(repr((self._identity, source)).encode()).hexdigest()
        path = cache_folder() / "kernels" / key
        binary = read_binary(fetch(path) or b"")
        program = self._compile(source, binary)
        if binary is None and (binary := program.binary) is not None:
            store(path, wrap_binary(binary))
        return program

    def _compile(self, source: Source, binary: bytes | None) -> Program:
        try:
            return self._device.compile(source, binary)
        except Exception as error:
            if (ours := typed(error)) is error:
                raise
            raise ours from error
