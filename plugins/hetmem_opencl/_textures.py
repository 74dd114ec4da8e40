"""Textures: an OpenCL image over a buffer where the driver allows one, or else a copy of it."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import pyopencl as cl

from hetmem.backend import Texture

_ORDERS = {1: "R", 2: "RG", 4: "RGBA"}
_TYPES = {
    "uint8": "UNORM_INT8",
    "uint16": "UNORM_INT16",
    "float16": "HALF_FLOAT",
    "float32": "FLOAT",
}
_MOST_KEPT = 8
"""Images for one block."""


def _format(dtype: Any, channels: int) -> Any:
    order, kind = _ORDERS[channels], _TYPES[dtype.name]
    return cl.ImageFormat(getattr(cl.channel_order, order), getattr(cl.channel_type, kind))


def limit(context: Any, device: Any, dtype: Any, channels: int) -> tuple[int, int]:
    if not device.image_support or channels not in _ORDERS:
        return 0, 0
    if dtype.name == "float16" and "Portable Computing Language" in device.platform.name:
        return 0, 0  # PoCL 3.1 lists these formats, and gives a constant for one of them.
    flags, plane = cl.mem_flags.READ_ONLY, cl.mem_object_type.IMAGE2D
    if _format(dtype, channels) not in cl.get_supported_image_formats(context, flags, plane):
        return 0, 0
    return device.image2d_max_height, device.image2d_max_width


class BoundTexture:
    """Its images belong to the block, so that a kept binding does not keep freed memory."""

    def __init__(self, texture: Texture) -> None:
        (memory, self._offset), rows, columns, channels, dtype = texture
        self._block, self._shape = memory.handle, (columns, rows)
        self._format, self._pixel = _format(dtype, channels), channels * dtype.itemsize
        self._key = self._offset, self._shape, channels, dtype

    def image_on(self, queue: Any) -> Any:
        """An image that holds the pixels for this queue's next command."""
        # Each queue has its own, since another's kernel may still be reading the last copy.
        images, key = self._block.images, (queue.int_ptr, self._key)
        found = images.get(key)
        if found is None:
            if len(images) >= _MOST_KEPT:
                images.clear()  # The driver keeps those that queued commands use.
            found = images[key] = self._make(queue)
        image, under = found
        if under is None:
            source, whole = self._block.buffer, {"origin": (0, 0), "region": self._shape}
            cl.enqueue_copy(queue, image, source, offset=self._offset, **whole)
        return image

    def _make(self, queue: Any) -> tuple[Any, Any]:
        """An image, and the buffer whose memory it uses, if it has none of its own."""
        device, (columns, rows) = queue.device, self._shape
        what = queue.context, cl.mem_flags.READ_ONLY, self._format, self._shape
        # A PyOpenCL that was built for OpenCL 1.2, as on Windows, cannot ask for the alignment.
        can_ask = hasattr(cl.Device, "image_pitch_alignment")
        if can_ask and "cl_khr_image2d_from_buffer" in device.extensions.split():
            with suppress(cl.Error):  # It refuses a start that is not aligned.
                if columns % (device.image_pitch_alignment or 1) == 0:
                    pitch = columns * self._pixel
                    under = self._block.buffer.get_sub_region(self._offset, rows * pitch)
                    return cl.create_image(*what, pitches=(pitch,), buffer=under), under
        return cl.create_image(*what), None
