"""hetmem's asv benchmarks, on every accelerator that is installed, a plugin's included.

Put `from hetmem.bench.suite import *` in one file of your benchmark folder. The benchmarks have
the same names in every repository. Importing this starts no driver.
"""

import os
from operator import attrgetter

import numpy as np

import hetmem as hm
from hetmem._bench import kernels, tracking
from hetmem._bench.grid import Grid, Params, grid, identifier, nbytes
from hetmem._bench.scenarios import cg, choice, everyday, parts, peers

__all__ = ["Alignment", "Allocation", "ConjugateGradient", "Everyday", "Footprint", "Import"]
__all__ += ["DefaultQueue", "Launch", "Placement", "RoundTrip", "Space", "Transfer"]

_KINDS = ("device", "host", "shared")
_SLOW_TO_IMPORT = ("numba", "dpnp", "torch", "torch_pinned", "torch_streams")
_sizes = attrgetter("sizes")
_TIME = {"track_time": tracking.Figure()}


def _largest(found: Grid) -> tuple[str, ...]:
    return found.sizes[-1:]


def _arrays(found: Grid) -> list[str]:
    return [data for data in found.data if data != "resident"] or ["pageable"]


def _only_on_cuda(accelerator: str) -> dict[str, str]:
    return {} if accelerator.startswith("cuda:") else {"cupy": "it is timed beside cuda only"}


def _once_for_each_device(accelerator: str) -> dict[str, str]:
    hardware = accelerator.partition(" ")[2]
    first = next(a for a in grid().accelerators if a.partition(" ")[2] == hardware)
    reason = f"timed beside {first}, which is the same hardware"
    return {} if first == accelerator else dict.fromkeys(_SLOW_TO_IMPORT, reason)


class Placement(tracking.Placements, topic="placement"):
    """Copy against zero-copy against streaming, on the workloads of `hetmem compare`."""


class RoundTrip(tracking.Scenario, topic="peers"):
    """y = 2x + 1 through hetmem, through other libraries, and at the limit."""

    _prepare, _figures = peers.round_trip, _TIME
    _axes = dict(library=lambda found: ("hetmem", "hetmem_pinned", *found.peers), size=_sizes)
    _left_out, _gated = _once_for_each_device, False


class DefaultQueue(tracking.Scenario, topic="placement"):
    """The workloads of `hetmem compare` on ordinary arrays, wherever the default queue runs them.

    It is timed once for the machine, beside the first accelerator's own queue and plain NumPy.
    """

    _prepare, _figures, _gated = choice.prepare, _TIME, False
    _axes = dict(queue=("default", "accelerator", "numpy"), size=_sizes)
    _axes |= dict(workload=attrgetter("workloads"))

    @classmethod
    def _values(cls, found: Grid) -> tracking.Axes:
        return super()._values(found) | {"accelerator": found.accelerators[:1]}


class Transfer(tracking.Scenario, topic="memory"):
    """`Queue.copy` between an ndarray and an allocation of each kind."""

    _prepare = parts.transfer
    _figures = dict(track_time_per_gb=tracking.Figure("seconds/GB", lambda s: nbytes(s) / 1e9))
    _axes = dict(direction=("upload", "download"), kind=_KINDS, data=_arrays, size=_largest)


class Allocation(tracking.Scenario, topic="memory"):
    """One allocation, from the pool or, with the pool emptied, from the driver."""

    _prepare, _figures = parts.allocation, _TIME
    _axes = dict(source=("pool", "driver"), kind=_KINDS, size=("1MiB",))


class Alignment(tracking.Scenario, topic="memory"):
    """y = 2x + 1 on pageable arrays that start on a page, or four bytes after one."""

    _prepare, _figures = parts.alignment, _TIME
    _axes = dict(pointer=("aligned", "unaligned"), placement=("copy", "zero_copy"), size=_largest)


class Space(tracking.Scenario, topic="memory"):
    """One filter, all in global memory, with its taps in constant, or its window in local."""

    _prepare, _figures = parts.spaces, _TIME
    _axes = dict(space=("global", "constant", "local"), size=_sizes)


class Launch(tracking.Scenario, topic="overhead"):
    """A tiny launch: on buffers with one wait for many or a wait for each, and on ndarrays."""

    _prepare = parts.launch
    _figures = dict(track_latency=tracking.Figure(per=lambda _: parts.LAUNCHES))
    _axes = dict(pattern=("queued", "waited", "ndarrays"))


class Everyday(tracking.Scenario, topic="programs"):
    """One step of a loop whose views, lengths, scalars or buffers change."""

    _prepare, _left_out, _gated = everyday.prepare, _only_on_cuda, False
    _figures = dict(track_step=tracking.Figure(per=lambda loop: everyday.LOOPS[loop][1]))
    _axes = dict(library=("hetmem", "cupy"), loop=tuple(everyday.LOOPS))


class ConjugateGradient(tracking.Scenario, topic="programs"):
    """A Poisson problem of 16,384 unknowns, from NumPy arrays to a NumPy array."""

    _prepare, _figures, _left_out, _gated = cg.prepare, _TIME, _only_on_cuda, False
    _axes = dict(library=("hetmem", "cupy", "scipy"))


class Import:
    """`import hetmem`, after NumPy."""

    version, rounds, repeat = "1", 1, 5

    def timeraw_import(self) -> tuple[str, str]:
        return "import hetmem", "import numpy"

    vars(timeraw_import)["benchmark_name"] = "overhead.Import.timeraw_import"


class Footprint:
    """The peak resident memory of a process that makes one round trip. The driver's counts."""

    version, timeout, setup_cache = "1", 300, tracking.Scenario.setup_cache
    params, param_names = Params(lambda g: [g.accelerators, _largest(g)]), ("accelerator", "size")

    def setup(self, folder: str, accelerator: str, size: str) -> None:
        """Another process compiles and calibrates, so that this one's peak has neither."""
        with tracking.worker_in(folder) as worker:
            worker.call(_round_trip, accelerator, size)
        os.environ["HETMEM_CACHE_DIR"] = folder

    def peakmem_round_trip(self, folder: str, accelerator: str, size: str) -> None:
        _round_trip(accelerator, size)

    vars(peakmem_round_trip)["benchmark_name"] = "overhead.Footprint.peakmem_round_trip"


def _round_trip(accelerator: str, size: str) -> None:
    x = np.ones(nbytes(size) // 4, np.float32)
    y = np.zeros_like(x)
    hm.accelerator(identifier(accelerator)).queue.parallel_for(x.shape, kernels.affine, x, y)
    if not y.min() == y.max() == 3:
        raise RuntimeError("the result is wrong")
