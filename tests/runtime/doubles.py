"""Devices that wrap a real one, to claim other abilities or to fail on demand."""

import gc
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import count

import hetmem as hm
from hetmem._execute import lifetime, spares
from hetmem.backend import Device, Fence, Program, Span, Stream

_numbers = count(100)
_programs = {}


class _Fence(Fence):
    def __init__(self, inner, error):
        self.inner, self.error = inner, error

    def done(self):
        return self.inner.done()

    def wait(self):
        self.inner.wait()
        if self.error is not None:
            raise self.error[0](self.error[1])


class _Program(Program):
    def __init__(self, device, inner):
        self.device, self.inner = device, inner
        self.max_group_size, self.binary = inner.max_group_size, inner.binary

    def bind(self, groups, group, arguments):
        memories = [a.memory for a in arguments if isinstance(a, Span)]
        if any(self.device.live.get(memory) == "pinned" for memory in memories):
            self.device.misuses.append("a kernel was given pinned memory")
        return [self.inner.bind(groups, group, arguments)], memories


class _Stream(Stream):
    def __init__(self, device):
        self.device, self.inner, self.error = device, device.inner.create_stream(), None

    def _runs(self, name, memories):
        if any(memory not in self.device.live for memory in memories):
            self.device.misuses.append(f"a {name} was given freed memory")
            return False
        error = self.device.meet(name, memories)
        if error is not None and not self.device.late:
            raise error[0](error[1])
        self.error = self.error or error
        return error is None

    def copy(self, source, target, nbytes):
        if self._runs("copy", [end.memory for end in (source, target) if isinstance(end, Span)]):
            self.inner.copy(source, target, nbytes)

    def copy_rectangle(self, source, source_pitch, target, *rest):
        if self._runs("copy", [end.memory for end in (source, target) if isinstance(end, Span)]):
            self.inner.copy_rectangle(source, source_pitch, target, *rest)

    def launch(self, bound):
        if self._runs("launch", bound[1]):
            for each in bound[0]:
                self.inner.launch(each)

    def fence(self):
        self.device.check("fence")
        error, self.error = self.error, None
        return _Fence(self.inner.fence(), error)

    def wait_for(self, fence):
        self.inner.wait_for(fence.inner)

    def follow(self, foreign):
        self.inner.follow(foreign)


class Wrapper(Device):
    """Passes all on to `inner`, but for the commands that `fails` picks, which do not run.

    `fails(name, number, memories)` returns None, or an exception type. With `late`, a copy's or
    a launch's error comes from the next fence. With `replays`, it binds sequences.
    """

    def __init__(self, inner, **claims):
        self.inner = inner
        limits = replace(inner.info.limits, **claims.pop("limits", {}))
        claims.setdefault("shares_all_memory", False)
        self.info = replace(inner.info, limits=limits, **claims)
        self.fails, self.late, self.replays = None, False, False
        self.calls = Counter()
        self.live = {}
        self.misuses = []
        self.most_on_host = 0
        self._lock = threading.Lock()

    def meet(self, name, memories=()):
        with self._lock:
            number = self.calls[name]
            self.calls[name] += 1
        kind = self.fails and self.fails(name, number, memories)
        return (kind, f"{name} {number} was made to fail") if kind else None

    def check(self, name):
        error = self.meet(name)
        if error is not None:
            raise error[0](error[1])

    def on_host(self):
        return sum(m.nbytes for m, kind in list(self.live.items()) if kind in ("host", "pinned"))

    def allocate(self, nbytes, kind, write_combined):
        if kind not in self.info.kinds or (
            kind == "device" and nbytes > self.info.limits.max_allocation
        ):
            self.misuses.append(f"{nbytes} bytes of {kind} memory were asked for")
        self.check("allocate")
        real = kind if kind in self.inner.info.kinds else "host"
        memory = self.inner.allocate(nbytes, real, write_combined)
        self.live[memory] = kind
        self.most_on_host = max(self.most_on_host, self.on_host())
        return memory

    def share(self, address, nbytes, writable):
        self.check("share")
        memory = self.inner.share(address, nbytes, writable)
        self.live[memory] = "share"
        return memory

    def free(self, memory):
        if self.live.pop(memory, None) is None:
            self.misuses.append("a block was freed twice")
        else:
            self.inner.free(memory)

    def compile(self, source, binary):
        self.check("compile")
        if source.function is not None:
            return _Program(self, self.inner.compile(source, binary))
        if (self.inner, source) not in _programs:
            _programs[self.inner, source] = self.inner.compile(source, binary)
        return _Program(self, _programs[self.inner, source])

    def bind_sequence(self, launches):
        if not self.replays:
            return super().bind_sequence(launches)
        self.check("sequence")
        return tuple([each for bound in launches for each in bound[k]] for k in (0, 1))

    def create_stream(self):
        return _Stream(self)

    def export_array(self, array):
        return self.inner.export_array(array)


def wrap(acc, **claims):
    """A new accelerator over the same hardware, with pools of its own; and its device."""
    device = acc._engine.device
    if isinstance(device, Wrapper):
        keys = ("type", "kinds", "shares_host_memory")
        claims = {key: getattr(device.info, key) for key in keys} | claims
        device = device.inner
    device = Wrapper(device, **claims)
    wrapped = hm.Accelerator(acc.backend, next(_numbers), device)
    wrapped._engine.calibrated = True  # so that its choices do not depend on this machine's speed
    return wrapped, device


@contextmanager
def no_other_spares():
    """Keeps other tests' dropped buffers, collected or not, from being reused meanwhile."""
    gc.disable()
    try:
        for engine in lifetime.engines:
            spares.release(engine)
        yield
    finally:
        gc.enable()


def _compiled():
    """A compiled accelerator with host memory, or the reference if none is."""
    found = [a for a in hm.accelerators() if a._engine.info.dialect and a._engine.unified]
    found = [a for a in found if "host" in a._engine.info.kinds]
    return found[0] if found else hm.accelerator("cpu:0")


_LIKE_CUDA = {"kinds": frozenset({"device", "host"})}
_LIKE_OPENCL = {"kinds": frozenset({"device", "pinned"}), "shares_host_memory": False}
DISCRETE = {
    "discrete-host": (lambda: hm.accelerator("cpu:0"), _LIKE_CUDA),
    "discrete-pinned": (lambda: hm.accelerator("cpu:0"), _LIKE_OPENCL),
    "discrete-compiled": (_compiled, _LIKE_CUDA),
}


@cache
def named(name):
    if name not in DISCRETE:
        return hm.accelerator(name)
    base, claims = DISCRETE[name]
    acc, device = wrap(base(), type="discrete_gpu", **claims)
    device.replays = claims is _LIKE_CUDA
    return acc
