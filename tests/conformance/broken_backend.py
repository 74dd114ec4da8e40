"""A plugin whose devices are the reference or the example backend, each with one planted fault.

`FAULTS` gives the rule that should catch each. `Sound` and `SoundC` have no fault.
"""

import ctypes
import os
import shutil
import threading
import time
import weakref
from dataclasses import replace
from functools import partial

import numpy as np
from hetmem_cpu._device import ReferenceDevice

from examples.hetmem_c import hetmem_c
from hetmem import backend as hb
from hetmem.testing._subject import in_threads

FAULTS = {}


def caught_by(rule):
    return lambda device: FAULTS.update({device: rule}) or device


class Patched:
    """`inner`, with some of its methods replaced."""

    def __init__(self, inner, **replacements):
        self.inner = inner
        vars(self).update(replacements)

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Sound(ReferenceDevice):
    """The reference, with the methods of its streams, fences and programs here to override."""

    def __init__(self):
        super().__init__(shares=True)
        self.info = replace(self.info, name=type(self).__name__)
        self.pinned = {}

    def allocate(self, nbytes, kind, write_combined):
        block = super().allocate(nbytes, kind, write_combined)
        if kind == "host":
            self.pinned[block.address] = nbytes
        return block

    def free(self, memory):
        self.pinned.pop(memory.address, None)
        super().free(memory)

    def find_pinned(self, address, nbytes):
        for start, size in list(self.pinned.items()):
            if start <= address <= start + size - nbytes:
                return ReferenceDevice.share(self, address, nbytes, True)
        return None

    def create_stream(self):
        stream = super().create_stream()
        return Patched(
            stream,
            copy=lambda *a: self.copy(stream, *a),
            copy_rectangle=lambda *a: self.copy_rectangle(stream, *a),
            launch=lambda bound: self.launch(stream, bound),
            wait_for=lambda fence: self.wait_for(stream, fence.inner),
            follow=lambda foreign: self.follow(stream, foreign),
            fence=lambda: Patched(
                fence := stream.fence(),
                done=lambda: self.done(fence),
                wait=lambda: self.wait(fence),
            ),
        )

    def compile(self, source, binary):
        program = super().compile(source, binary)
        return Patched(program, bind=lambda *a: self.bind(program, *a))

    def import_array(self, foreign):
        if not isinstance(foreign, np.ndarray):
            return None
        array = hb.array_at(
            foreign.ctypes.data, foreign.shape, foreign.strides, foreign.dtype, owner=foreign
        )
        block = ReferenceDevice.share(self, array.identity, array.start.memory.nbytes, True)
        return replace(array, start=hb.Span(block, array.start.offset))

    def copy(self, stream, source, target, nbytes):
        stream.copy(source, target, nbytes)

    def copy_rectangle(self, stream, *arguments):
        stream.copy_rectangle(*arguments)

    def launch(self, stream, bound):
        stream.launch(bound)

    def wait_for(self, stream, fence):
        stream.wait_for(fence)

    def follow(self, stream, foreign):
        return True  # Its exports are NumPy's, whose work is never queued.

    def done(self, fence):
        return fence.done()

    def wait(self, fence):
        fence.wait()

    def bind(self, program, groups, group, arguments):
        return program.bind(groups, group, arguments)

    def bind_sequence(self, launches):
        launches = tuple(launches)
        return lambda: [launch() for launch in launches]


def at_start(location):
    return hb.Span(location.memory) if isinstance(location, hb.Span) else location


@caught_by("info.complete")
class ImpossibleLimits(Sound):
    def __init__(self):
        super().__init__()
        limits = replace(self.info.limits, memory=1 << 30, max_allocation=1 << 31)
        self.info = replace(self.info, limits=limits)


@caught_by("allocate.block")
class MisalignedBlock(Sound):
    def allocate(self, nbytes, kind, write_combined):
        block = super().allocate(nbytes + 8, kind, write_combined)
        block.handle.data = block.handle.data[8:]
        return hb.Memory(block.handle, nbytes, block.address and block.address + 8)


@caught_by("allocate.too-large")
class WrongErrorWhenFull(Sound):
    def allocate(self, nbytes, kind, write_combined):
        if nbytes > self.info.limits.max_allocation:
            raise RuntimeError("error -4")
        return super().allocate(nbytes, kind, write_combined)


@caught_by("copy.length")
class ShortCopy(Sound):
    def copy(self, stream, source, target, nbytes):
        stream.copy(source, target, nbytes - nbytes % 4 or nbytes)


@caught_by("copy.length")
class LongCopy(Sound):
    def copy(self, stream, source, target, nbytes):
        stream.copy(source, target, 8 if nbytes == 7 else nbytes)


@caught_by("copy.offset")
class IgnoredCopyOffset(Sound):
    def copy(self, stream, source, target, nbytes):
        stream.copy(source, at_start(target), nbytes)


@caught_by("copy.between-blocks")
class ReversedCopyBetweenBlocks(Sound):
    def copy(self, stream, source, target, nbytes):
        if isinstance(source, hb.Span) and isinstance(target, hb.Span):
            source, target = target, source
        stream.copy(source, target, nbytes)


@caught_by("copy.rectangle")
class IgnoredPitch(Sound):
    def copy_rectangle(self, stream, source, source_pitch, target, target_pitch, width, rows):
        stream.copy_rectangle(source, width, target, target_pitch, width, rows)


@caught_by("copy.rectangle")
class ClaimedRectangles(Sound):
    def copy_rectangle(self, stream, *arguments):
        hb.Stream.copy_rectangle(stream, *arguments)


@caught_by("allocate.distinct")
class BlockGivenOutTwice(Sound):
    """It recycles a freed block, and forgets to take it off its list."""

    spare = None

    def allocate(self, nbytes, kind, write_combined):
        if kind == "device" and self.spare and self.spare.nbytes == nbytes:
            return self.spare
        return super().allocate(nbytes, kind, write_combined)

    def free(self, memory):
        if memory.address is None and memory.nbytes == 1000:
            self.spare = memory
        else:
            super().free(memory)


@caught_by("free.releases")
class Leak(Sound):
    def free(self, memory):
        pass


@caught_by("launch.arguments")
class DroppedLastGroup(Sound):
    def bind(self, program, groups, group, arguments):
        return program.bind((max(groups[0] - 1, 1), *groups[1:]), group, arguments)


@caught_by("launch.offset")
class IgnoredArgumentOffset(Sound):
    def bind(self, program, groups, group, arguments):
        return program.bind(groups, group, [at_start(a) for a in arguments])


@caught_by("launch.dimensions")
class SwappedDimensions(Sound):
    def bind(self, program, groups, group, arguments):
        if groups[1:] + group[1:] != (1, 1, 1, 1):
            groups, group = groups[::-1], group[::-1]
        return program.bind(groups, group, arguments)


@caught_by("launch.many-groups")
class SixteenBitGrid(Sound):
    def bind(self, program, groups, group, arguments):
        return program.bind((groups[0] & 0xFFFF, *groups[1:]), group, arguments)


@caught_by("bind.reusable")
class BindingUsedUp(Sound):
    def bind(self, program, groups, group, arguments):
        once = [program.bind(groups, group, arguments)]
        return lambda: once and once.pop()()


@caught_by("fence.wait")
class WaitThatDoesNot(Sound):
    def wait(self, fence):
        pass


@caught_by("fence.wait")
class OnlyOneWaiterWaits(Sound):
    def wait(self, fence):
        if vars(fence).setdefault("waiter", threading.get_ident()) == threading.get_ident():
            fence.wait()


@caught_by("fence.done")
class DoneEarly(Sound):
    def done(self, fence):
        return True


@caught_by("fence.releases-gil")
class WaitHoldsTheGil(Sound):
    def bind(self, program, groups, group, arguments):
        bound = program.bind(groups, group, arguments)
        rounds = int(np.frombuffer(arguments[-1], np.uint32)[1])
        if rounds < 1 << 24:
            return bound
        return lambda: (ctypes.PyDLL(None).usleep(100_000), bound())


@caught_by("stream.order")
class UploadsJumpTheQueue(Sound):
    def copy(self, stream, source, target, nbytes):
        if isinstance(source, int) and nbytes == 4:
            target.memory.handle.data[target.offset :][:4] = hb.host_bytes(source, 4)
        else:
            stream.copy(source, target, nbytes)


@caught_by("stream.wait-for")
class IgnoredDependency(Sound):
    def wait_for(self, stream, fence):
        pass


@caught_by("fence.failure")
class SwallowedError(Sound):
    def wait(self, fence):
        fence.arrive()


@caught_by("device.threads")
class ArgumentsSharedByThreads(Sound):
    """It sets a program's arguments, then queues it, with no lock across the two."""

    def launch(self, stream, bound):
        self.loaded = bound
        time.sleep(0.001)
        stream.launch(self.loaded)


@caught_by("stream.forgets")
class HoardedFences(Sound):
    def create_stream(self):
        stream, hoard = super().create_stream(), []
        return Patched(stream, fence=lambda: hoard.append(stream.fence()) or hoard[-1])


class Shadowing(Sound):
    """Around each launch it copies host blocks in and out, so every result is right."""

    def bind(self, program, groups, group, arguments):
        def run():
            blocks = {a.memory for a in arguments if isinstance(a, hb.Span)}
            real = {b: b.handle.data for b in blocks if getattr(b.handle, "shadowed", False)}
            for block, data in real.items():
                block.handle.data = data.copy()
            program.bind(groups, group, arguments)()
            for block, data in real.items():
                if data.flags.writeable:
                    data[:] = block.handle.data
                block.handle.data = data

        return run


@caught_by("zero-copy.allocated")
class HostMemoryThatCopies(Shadowing):
    def allocate(self, nbytes, kind, write_combined):
        block = super().allocate(nbytes, kind, write_combined)
        block.handle.shadowed = kind == "host"
        return block


@caught_by("zero-copy.shared")
class ShareThatCopiesOnce(Sound):
    def share(self, address, nbytes, writable):
        block = super().share(address, nbytes, writable)
        block.handle.data = block.handle.data.copy()
        return block


@caught_by("zero-copy.shared")
class ShareThatCopiesEachLaunch(Shadowing):
    def share(self, address, nbytes, writable):
        block = super().share(address, nbytes, writable)
        block.handle.shadowed = True
        return block


@caught_by("zero-copy.ragged")
class ShareThatCopiesRaggedRanges(Shadowing):
    def share(self, address, nbytes, writable):
        block = super().share(address, nbytes, writable)
        block.handle.shadowed = bool(address % 4096 or nbytes % 64)
        return block


@caught_by("share.overlap")
class ShareThatRefusesRepeats(Sound):
    def __init__(self):
        super().__init__()
        self.shared = {}

    def share(self, address, nbytes, writable):
        if address in self.shared.values():
            raise hb.DeviceError("the range is already registered")
        self.shared[block := super().share(address, nbytes, writable)] = address
        return block

    def free(self, memory):
        self.shared.pop(memory, None)
        super().free(memory)


@caught_by("find-pinned.ordinary")
class SharedPagesCalledPinned(Sound):
    def share(self, address, nbytes, writable):
        self.pinned[address] = nbytes
        return super().share(address, nbytes, writable)


@caught_by("find-pinned.in-place")
class PinnedPartAtTheStartOfItsBlock(Sound):
    def find_pinned(self, address, nbytes):
        if super().find_pinned(address, nbytes) is None:
            return None
        start = max(start for start in self.pinned if start <= address)
        return replace(super().find_pinned(start, nbytes), address=address)


@caught_by("find-pinned.whole-range")
class PinnedByItsFirstByte(Sound):
    def find_pinned(self, address, nbytes):
        block = super().find_pinned(address, 1)
        return block and replace(block, nbytes=nbytes)


@caught_by("export.layout")
class ExportThatDropsReadOnly(Sound):
    def export_array(self, array):
        return super().export_array(replace(array, readonly=False))


@caught_by("export.in-place")
class ExportThatCopies(Sound):
    def export_array(self, array):
        exported = super().export_array(array)
        return exported.copy() if exported.ndim == 1 else exported


@caught_by("export.owner")
class ExportThatDropsItsOwner(Sound):
    def export_array(self, array):
        return super().export_array(replace(array, owner=None))


@caught_by("import.unknown")
class ImportThatRaisesForStrangers(Sound):
    def import_array(self, foreign):
        return foreign.__cuda_array_interface__


@caught_by("import.in-place")
class ImportThatHidesOverlaps(Sound):
    def import_array(self, foreign):
        array = super().import_array(foreign)
        return array and replace(array, identity=0)


class Queued:
    """An array of a library whose `+=` runs on a stream of its own."""

    def __init__(self, array, stream):
        self.array, self.stream = array, stream

    def __iadd__(self, amount):
        self.stream.submit(lambda: (time.sleep(0.05), np.add(self.array, amount, out=self.array)))
        return self


@caught_by("stream.follow")
class FollowThatDoesNotWait(Sound):
    def export_array(self, array):
        return Queued(super().export_array(array), self.create_stream())


@caught_by("stream.follow-all")
class FollowThatWaitsForOneArray(Sound):
    """It says that it has waited for every array, but each export has a stream of its own."""

    def export_array(self, array):
        return Queued(super().export_array(array), self.create_stream())

    def follow(self, stream, foreign):
        foreign.stream.fence().wait()
        return True


@caught_by("allocate.write-combined")
class WriteCombinedBlockWithAnotherAddress(Sound):
    def allocate(self, nbytes, kind, write_combined):
        block = super().allocate(nbytes, kind, write_combined)
        if write_combined and kind == "host":
            block.handle.mapped, block.handle.data = block.handle.data, np.zeros(nbytes, "u1")
        return block


@caught_by("free.releases")
class BindingThatKeepsItsMemory(Sound):
    def bind(self, program, groups, group, arguments):
        bound = program.bind(groups, group, arguments)
        bound.kept = [a.memory.handle.data for a in arguments if isinstance(a, hb.Span)]
        return bound


@caught_by("limit.group-widths")
class ShallowGroups(Sound):
    def bind(self, program, groups, group, arguments):
        return program.bind(groups, (*group[:2], min(group[2], 64)), arguments)


@caught_by("limit.groups")
class SixteenBitSecondAxis(Sound):
    def bind(self, program, groups, group, arguments):
        return program.bind((groups[0], groups[1] & 0xFFFF, groups[2]), group, arguments)


@caught_by("limit.allocation")
class SmallerLargestBlock(Sound):
    def allocate(self, nbytes, kind, write_combined):
        if nbytes > 512 << 20:
            raise hb.OutOfMemoryError("too large")
        return super().allocate(nbytes, kind, write_combined)


@caught_by("limit.allocation")
class OffsetsThatWrap(Sound):
    def bind(self, program, groups, group, arguments):
        spans = [a._replace(offset=a.offset % 2**29) for a in arguments[:-1]]
        return program.bind(groups, group, [*spans, arguments[-1]])


@caught_by("kernel.extent")
class CompiledKernelsSkipped(Sound):
    """Only hetmem's own kernels are affected, so the rules on top must notice."""

    def compile(self, source, binary):
        program = super().compile(source, binary)
        if source.name.startswith("hm_"):
            return program
        return Patched(program, bind=lambda *launch: lambda: None)


class SoundC(hetmem_c.CDevice):
    """The example backend, for faults in a dialect or a compiler."""

    def __init__(self):
        super().__init__("cc")
        self.info = replace(self.info, name=type(self).__name__)

    def respell(self, **spellings):
        self.info = replace(self.info, dialect=replace(self.info.dialect, **spellings))


@caught_by("launch.group")
class BarrierThatDoesNotWait(SoundC):
    def __init__(self):
        super().__init__()
        self.respell(barrier="(void)0")


@caught_by("launch.dimensions")
class SwappedLocalIds(SoundC):
    def __init__(self):
        super().__init__()
        self.respell(local_id=self.info.dialect.local_id[::-1])


@caught_by("compile.error")
class BuildErrorOfTheWrongType(SoundC):
    def compile(self, source, binary):
        try:
            return super().compile(source, binary)
        except hb.KernelError:
            raise RuntimeError("error -11") from None


@caught_by("kernel.atomics")
class ExchangeThatIsNotOne(SoundC):
    def __init__(self):
        super().__init__()
        prelude = self.info.dialect.prelude + "#define keep(pointer, old, new) (old)\n"
        self.respell(prelude=prelude, compare_exchange=("keep", "keep"))


@caught_by("kernel.wide-atomics")
class WideAdditionOfTheLowHalf(SoundC):
    def __init__(self):
        super().__init__()
        macro = "#define hm_atomic_add_global_int64(p, v) __sync_fetch_and_add((int *)(p), v)\n"
        self.respell(prelude=self.info.dialect.prelude + macro)


@caught_by("reduction.totals")
class EveryGroupIsTheFirst(SoundC):
    def __init__(self):
        super().__init__()
        self.respell(group_id=("0", "0", "0"))


@caught_by("replay.order")
class SequenceBackwards(Sound):
    def bind_sequence(self, launches):
        return super().bind_sequence(launches[::-1])


@caught_by("replay.order")
class SequenceSideBySide(Sound):
    """As a graph with no edges runs."""

    def bind_sequence(self, launches):
        return lambda: in_threads(len(launches), lambda k: launches[k]())


@caught_by("replay.order")
class SequenceRunAsItIsBound(Sound):
    def bind_sequence(self, launches):
        (sequence := super().bind_sequence(launches))()
        return sequence


@caught_by("replay.reusable")
class OneSequenceAtATime(Sound):
    def bind_sequence(self, launches):
        self.latest = super().bind_sequence(launches)
        return lambda: self.latest()


@caught_by("replay.groups")
class SequenceWithItsFirstGroups(Sound):
    def bind_sequence(self, launches):
        shape = launches[0].args[:2]
        return super().bind_sequence([partial(f.func, *shape, f.args[2]) for f in launches])


@caught_by("replay.current")
class SequenceWithOldConstants(Sound):
    def bind_sequence(self, launches):
        def frozen(launch):
            *shape, arguments = launch.args
            if len(arguments) != 4:
                return launch
            block, table, *rest = arguments
            old = table.memory.handle.data.tobytes()
            return partial(launch.func, *shape, (block, old, *rest))

        return super().bind_sequence([frozen(each) for each in launches])


@caught_by("replay.dropped")
class SequenceStoppedWhenDropped(Sound):
    def bind_sequence(self, launches):
        return Patched(None, launches=tuple(launches))

    def launch(self, stream, bound):
        if not isinstance(bound, Patched):
            return stream.launch(bound)
        alive = weakref.ref(bound)
        for launch in bound.launches:
            stream.launch(lambda launch=launch: alive() and launch())


class Hang(Sound):
    def wait(self, fence):
        time.sleep(1000)


class Crash(Sound):
    def copy(self, stream, source, target, nbytes):
        os._exit(7)


DEVICES = [Sound, Hang, Crash, SoundC, *FAULTS]
if not shutil.which("cc"):
    DEVICES = [device for device in DEVICES if not issubclass(device, SoundC)]


@hb.hookimpl
def hetmem_backend():
    return hb.Backend(interface=1, discover=lambda: [device() for device in DEVICES])
