"""Workloads, timing and reports, for the command line and for asv."""
