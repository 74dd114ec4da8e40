"""hetmem's own suite, on this backend."""

from hetmem.bench.suite import *  # noqa: F403
