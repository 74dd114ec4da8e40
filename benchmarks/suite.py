"""The asv suite, as any repository takes it."""

from hetmem.bench.suite import *  # noqa: F403
