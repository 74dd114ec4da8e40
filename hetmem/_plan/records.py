"""The records of a planned launch. The executor reads them at every call."""

from __future__ import annotations

from collections import deque
from typing import Any, Final

from hetmem._memory.operand import Operand
from hetmem._memory.pool import Site
from hetmem._memory.timeline import Cost
from hetmem._options import Placement
from hetmem._placement.history import History
from hetmem._placement.tuner import Tuner

_MOST_FRAMES: Final = 4
_MOST_CONTESTS: Final = 32


class Slot:
    """One distinct array of a launch."""

    usage: Any = None
    """The kernel's `Usage`, for the call that was traced. `window` stands for its halo."""
    window: Any = None
    """The `Window` of rows that a chunk holds, for that call. None if it cannot be cut."""
    obstacle: Any = None
    """The `ir.Line` of a subscript that prevents a window."""
    user: str = ""
    """In a chain, the kernel whose `name` for it this is."""
    ways: Any = None
    """In a chain, the windows that go into a chunk and come out of it. Either may be None."""
    private: bool = False
    """Whether each chunk needs a copy of its own, since it changes rows that others use."""
    fixed: object = None
    """The situation of a temporary that exists only in this launch's scratch memory."""
    placement: Placement = "auto"
    note: str = ""
    """The reason for its placement, if that is always the same."""
    movable: bool = True
    misfit: str | None = None
    """Why the kernel cannot use its host memory as that lies."""
    alignment: int = 1
    """Of its offset in a block."""
    keeps: bool = False
    """Whether the kernel can use a replica of it."""
    settles_on_device: bool = False
    """Whether the launch takes it as it finds it there. So too for `settles_in_place`."""
    settles_in_place: bool = False
    facts: Any = None
    """For the cost model, but for where its data is."""
    rent: float = 0.0
    """What a launch loses by using a buffer in place, if it is free to move."""
    price: float = 0.0
    """The rent that pays for its transfers."""

    def __init__(
        self, first: int, position: int, name: str, writes: bool, earlier: deque[History]
    ) -> None:
        self.first = first
        """The position under which the kernel knows it."""
        self.position = position
        """The position of the argument that stands for it."""
        self.name = name
        self.writes = writes
        self.plain: list[object] = [None] * 3
        """The situation of a dense plain array that is pageable, pinned, or pinned and mapped."""
        self.earlier = earlier
        """The last buffers first used here. Their launch counts predict a new buffer's."""


class Commands:
    """One way to run a launch, as formulas in the frame's numbers. `chunks` has the details."""

    def __init__(
        self,
        slots: list[Slot],
        routes: list[Any],
        passing: list[Any],
        chunks: Any,
        chunked: bool,
        cost: Cost,
    ) -> None:
        self.routes = routes
        """For each slot. So too for `passing`."""
        self.passing = passing
        self.in_ring = [k for k, each in enumerate(passing) if each and not each.to_device]
        """The slots that kernels use in the ring. Those that are `relayed` go on to the device."""
        self.relayed = [k for k, each in enumerate(passing) if each and each.to_device]
        whole = [k for k, route in enumerate(routes) if route == "copy" and not passing[k]]
        self.kept = [k for k in whole if slots[k].fixed is None]
        """The slots that kernels use in a replica."""
        self.in_place = [k for k, route in enumerate(routes) if route == "zero_copy"]
        self.chunks = chunks
        self.whole = chunks.whole
        self.chunked = chunked
        """Whether it is carried a chunk at a time, or else is one `whole` launch."""
        self.cost = cost


class Plan:
    """The model's choices for a recipe whose data lies in one way, the best first."""

    def __init__(
        self, problem: Any, choices: list[Any], situations: Any, tuner: Tuner | None
    ) -> None:
        self.problem = problem
        self.choices = choices
        self.situations = situations
        self.tuner = tuner
        """None if there is one choice."""
        self.rows: int = problem.rows
        self.chunk_rows: list[int] = [choice.chunk_rows for choice in choices]
        self.commands: list[Commands | None] = [None] * len(choices)
        self.guesses = any(array.touches is None and array.off_device for array in problem.arrays)
        """Whether the data decides how much of an array on the host is touched."""


class Steps:
    """What the formulas of some commands gave for a frame whose arrays are at `sites`."""

    code: Any = None
    with_fills: Any = None
    """The last series that had fills put into it, their elements, and the result."""
    _bound: Any = None
    """For a whole launch, the driver's."""
    _by_report: dict[Site, Any] | None = None
    """If it makes checks, one for each report."""

    def __init__(
        self, commands: Commands, rows: int, scratch: Any, sites: list[Site | None]
    ) -> None:
        self.commands = commands
        self.rows = rows
        self.scratch = scratch
        self.spans: list[object] = []
        for site in sites:
            self.spans.append(None if site is None else site.span)
        self.launches: list[Any] = []
        """For each chunk, the driver's launch and its transfers."""

    def bound_for(self, report: Site | None) -> Any:
        if report is None:
            return self._bound
        return None if self._by_report is None else self._by_report.get(report)

    def keep(self, report: Site | None, bound: object) -> None:
        if report is None:
            self._bound = bound
        elif self._by_report is None:
            self._by_report = {report: bound}
        else:
            self._by_report[report] = bound

    def are_at(self, sites: list[Site | None]) -> bool:
        for k, site in enumerate(sites):
            if (None if site is None else site.span) is not self.spans[k]:
                return False
        return True


class Frame:
    """One call's numbers: its extent, its `values` as `frame` describes them, and its windows."""

    steps: Steps | None = None

    def __init__(self, extent: Any, values: list[Any], windows: Any) -> None:
        self.extent = extent
        self.values = values
        self.windows = windows

    def is_of(self, extent: Any, values: list[Any]) -> bool:
        """Whether a call of its signature has the same numbers, and the same storages."""
        for k, theirs in enumerate(values):
            ours = self.values[k]
            if ours is not theirs and not (
                isinstance(ours, Operand)
                and isinstance(theirs, Operand)
                and ours.address == theirs.address
                and ours.storage is theirs.storage
                and ours.site is theirs.site
                and ours.shape == theirs.shape
                and ours.strides == theirs.strides
            ):
                return False
        return extent is self.extent or bool(extent == self.extent)


class Recipe:
    """What a kernel does with its arguments, for all the calls of one signature that `fits` takes.

    `fits` gives the slots' windows where they vary, or None. A chain's values are its slots'
    operands, and then the frames of its kernels' calls.
    """

    fits: Any = None
    blocking: bool = False
    """Whether the call waits, since it is given a plain or a foreign array."""
    foreign: bool = False
    empty: bool = False
    fault: str | None = None
    """The message of a fault that is certain, so that nothing runs."""
    reports: int = 0
    """How many of its kernels make checks, and so need somewhere to report."""
    prints: bool = False
    brief: bool = False
    """Whether it is known to end so soon that an interrupt can wait for it."""
    splits: bool = False
    """Whether it has too many items for one driver launch."""
    ample: int = 0
    """With this much room, one plan serves all its calls. If 0, plans are for exact sizes."""
    items: int = 1
    operations: float | None = None
    steps: Any = ()
    """The `Step` of each of its kernels."""
    rework: float = 0.0
    """How many rows' worth of a chain's work both of two neighbouring chunks do."""
    is_share: bool = False
    """Whether it runs some rows of another launch. The last of its values is then a `Band`."""

    def __init__(self, kernel: Any, slots: list[Slot], modes: list[int], stale: list[Any]) -> None:
        self.kernel = kernel
        self.slots = slots
        self.modes = modes
        self.stale = stale
        """The name and the positions of each input that overlaps an output."""
        self.cost = Cost(False)
        """That of the commands that ran last."""
        self._frames: list[Frame] = []
        self._oldest = 0
        self.plans: dict[object, Plan] = {}
        self.commands: dict[object, Commands] = {}
        self.tuners: dict[object, Any] = {}
        self.shares: dict[object, Recipe] = {}
        self.share_frames: dict[object, tuple[Recipe, Frame]] = {}
        self.contests: dict[object, Any] = {}
        """On a queue over several accelerators: the choice among them."""

    def remember_contest(self, key: object, contest: object) -> None:
        known = self.contests if len(self.contests) < _MOST_CONTESTS else {}
        self.contests = {**known, key: contest}

    def frame(self, extent: Any, values: list[Any]) -> Frame | None:
        """The frame of a call that it takes. A loop's last few are kept, to spare the formulas."""
        for frame in self._frames:
            if frame.is_of(extent, values):
                return frame
        windows = self.fits(extent, values)
        if windows is None:
            return None
        frame = Frame(extent, values, windows)
        if self.stale or (self.foreign and _holds_arrays(values)):
            return frame
        if len(self._frames) < _MOST_FRAMES:
            self._frames.append(frame)
        else:
            self._frames[self._oldest] = frame
            self._oldest = (self._oldest + 1) % _MOST_FRAMES
        return frame


def _holds_arrays(values: list[Any]) -> bool:
    for value in values:
        if isinstance(value, Operand) and value.site is not None and value.site.keep is not None:
            return True
    return False
