"""Texture objects: over a block where its rows are aligned, or else over a padded copy."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any
from weakref import ref

import numpy as np
from cuda.bindings import driver as cu

from hetmem.backend import Memory, Texture
from hetmem_cuda._driver import Context
from hetmem_cuda._handles import Handle, Owner

_FORMATS: dict[object, Any] = {
    np.dtype("uint8"): cu.CUarray_format.CU_AD_FORMAT_UNSIGNED_INT8,
    np.dtype("uint16"): cu.CUarray_format.CU_AD_FORMAT_UNSIGNED_INT16,
    np.dtype("float16"): cu.CUarray_format.CU_AD_FORMAT_HALF,
    np.dtype("float32"): cu.CUarray_format.CU_AD_FORMAT_FLOAT,
}
_MOST_UNUSED = 8
"""For one block, how many that no binding holds are kept for the next."""

Rectangle = tuple[int, int, int, int, int, int]
"""The arguments of `Stream.copy_rectangle`."""


class TextureObject:
    """All streams share its copy. While one samples that, another can only write the same bytes."""

    def __init__(self, context: Context) -> None:
        self.handle = Handle(context.direct.destroy_texture)
        self.copy = Handle(context.direct.free)
        self.refresh: Rectangle | None = None
        """What brings the copy up to date, if it has one."""
        self.owner: Callable[[], Owner | None] = lambda: None

    def free(self) -> None:
        self.handle.free()
        self.copy.free()


class Textures:
    """A device's. They belong to their blocks, so that a kept binding keeps no freed memory."""

    def __init__(self, context: Context, attribute: Callable[[str], int]) -> None:
        self._context = context
        self._attribute = attribute
        self._lock = threading.Lock()  # Guards `_by_block`, and the objects' owners.
        self._by_block: dict[Memory, dict[object, TextureObject]] = {}
        self._retired: set[TextureObject] = set()
        """No binding holds these, but a queued launch may still use them."""

    def limit(self, dtype: Any, channels: int) -> tuple[int, int]:
        if channels == 3:
            return 0, 0
        rows, columns, pitch = (
            self._attribute(f"MAXIMUM_TEXTURE2D_LINEAR_{name}")
            for name in ("HEIGHT", "WIDTH", "PITCH")
        )
        return rows, min(columns, pitch // (channels * dtype.itemsize))

    def find(self, texture: Texture) -> tuple[TextureObject, Owner]:
        """The object lasts while the owner is held, or until its block is freed."""
        (memory, offset), *form = texture
        key = offset, *form
        with self._lock:
            known = self._by_block.setdefault(memory, {})
            if (found := known.get(key)) is None:
                self._retire_unused(known)
                found = known[key] = TextureObject(self._context)
            if (owner := found.owner()) is None:
                found.owner = ref(owner := Owner())
            if not found.handle.value:
                self._create(found, texture)
        if self._retired:
            self._free_retired()
        return found, owner

    def release(self, memory: Memory) -> None:
        """Free those of a block that no command is using. It is safe to call again."""
        if memory in self._by_block:
            for each in self._by_block[memory].values():
                self._context.attempt(each.free)
            del self._by_block[memory]
        if self._retired:
            self._free_retired()

    def _retire_unused(self, known: dict[object, TextureObject]) -> None:
        unused = [key for key, each in known.items() if each.owner() is None]
        if len(unused) >= _MOST_UNUSED:
            self._retired.update(map(known.pop, unused))

    def _free_retired(self) -> None:
        retired = list(self._retired)
        self._context.attempt(cu.cuCtxSynchronize)
        for each in retired:
            self._context.attempt(each.free)
            self._retired.discard(each)

    def _create(self, made: TextureObject, texture: Texture) -> None:
        (memory, offset), rows, columns, channels, dtype = texture
        context, start = self._context, memory.handle + offset
        width = columns * channels * dtype.itemsize
        pitch = width + -width % self._attribute("TEXTURE_PITCH_ALIGNMENT")
        alignment = self._attribute("TEXTURE_ALIGNMENT")
        if pitch != width or start % alignment:
            if not made.copy.value:
                nbytes = rows * pitch + alignment
                context.call_direct(context.direct.allocate, made.copy.place, nbytes)
            source, start = start, made.copy.value + -made.copy.value % alignment
            made.refresh = source, width, start, pitch, width, rows

        resource = cu.CUDA_RESOURCE_DESC()
        resource.resType = cu.CUresourcetype.CU_RESOURCE_TYPE_PITCH2D
        plane = resource.res.pitch2D
        plane.devPtr, plane.pitchInBytes, plane.height, plane.width = start, pitch, rows, columns
        plane.format, plane.numChannels = _FORMATS[dtype], channels
        sampler = cu.CUDA_TEXTURE_DESC()  # With no flags it is unnormalised, and scales integers.
        sampler.addressMode = [cu.CUaddress_mode.CU_TR_ADDRESS_MODE_CLAMP] * 3
        sampler.filterMode = cu.CUfilter_mode.CU_TR_FILTER_MODE_LINEAR
        create = context.direct.create_texture
        context.call_direct(create, made.handle.place, resource.getPtr(), sampler.getPtr(), 0)
