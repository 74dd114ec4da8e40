"""Benchmarking your own code: which placement wins, on which accelerator, and at each commit."""

from hetmem._bench.comparison import compare
from hetmem._bench.tracking import asv_class
from hetmem._bench.workloads import Workload

__all__ = ["Workload", "asv_class", "compare"]
