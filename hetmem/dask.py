"""Kernels on Dask arrays, for data beyond one machine."""
