"""Works out which elements a launch reads and writes, and the bounds of its integers."""

from hetmem._kernel.analysis.usage import analyse

__all__ = ["analyse"]
