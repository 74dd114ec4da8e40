"""The regression gate. Run `python -m benchmarks.gate -h`."""
