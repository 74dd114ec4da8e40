"""Benchmark results, from their files to tables, plots and a page."""
