"""Scripts that hold hetmem to its performance targets. Run `python -m benchmarks.targets -h`."""
