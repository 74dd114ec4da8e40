"""Writes a kernel as C in a device's dialect, and lays its launches out as work-groups."""

from hetmem._kernel.emit.variants import generate

__all__ = ["generate"]
