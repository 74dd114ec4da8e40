"""hetmem's own benchmarks: the asv suite, and the performance targets. See docs/benchmarks.md."""

import runpy
from pathlib import Path

# asv installs each commit in turn. This checkout's harness measures them all, however old.
for _overlay in Path(__file__).parents[1].glob("hetmem/_bench/overlay.py"):
    runpy.run_path(str(_overlay))
