"""The asv suite. docs/benchmarks.md says how to run it.

The modules here name the benchmarks and their parameters, `scenarios` holds the work that is
timed, and `harness` runs that work in a process of its own. asv imports a module once for each
combination of parameters, so those here import neither hetmem nor a driver.
"""
