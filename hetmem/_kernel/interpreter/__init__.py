"""Runs a kernel with NumPy, many work-items in lockstep. This defines what a kernel means."""

from hetmem._kernel.interpreter.code import generate

__all__ = ["generate"]
