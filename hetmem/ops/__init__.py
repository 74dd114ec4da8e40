"""Reductions, running sums, selection and counting, with NumPy's meanings, on any accelerator."""

from hetmem.ops._counting import bincount
from hetmem.ops._extremes import argmax, argmin, max, min
from hetmem.ops._scan import cumsum
from hetmem.ops._selection import compress, flatnonzero
from hetmem.ops._sums import all, any, dot, mean, prod, sum

__all__ = [
    "all",
    "any",
    "argmax",
    "argmin",
    "bincount",
    "compress",
    "cumsum",
    "dot",
    "flatnonzero",
    "max",
    "mean",
    "min",
    "prod",
    "sum",
]
