"""Any array that work can use, described in one way."""

from __future__ import annotations

from typing import Any, Final, NamedTuple

from hetmem._errors import AccessError
from hetmem._memory.layout import Box, Layout, footprint, locate, overlaps_itself, region_of
from hetmem._memory.pool import Site
from hetmem._memory.process import LOCK
from hetmem._memory.regions import Region
from hetmem._memory.storage import UNKNOWN, Space, Storage


class Traits(NamedTuple):
    """What a signature knows of an array: no identity, address or exact length."""

    source: str
    """ "plain", "foreign", or its storage's residence."""
    dtype: Any
    padded: bool
    """Whether it is an aligned record. Dtypes that differ only in that are equal."""
    ndim: int
    size_class: int
    order: str
    """ "C", "dense" in another order, "gaps", or "overlapping" if elements share bytes."""
    writable: bool
    packs: bool
    """Whether it has an offset and strides in a replica of its whole storage."""
    mode: str | None
    """What an accessor declares, or "constant"."""
    placement: str
    """What an accessor asks for: "auto" leaves it to the launch, and "any" to hetmem."""


TRAITS: Final[list[Traits]] = []
_kinds: Final[dict[object, int]] = {}


def _kind_of(traits: Any) -> int:
    kind = _kinds.get(traits)
    if kind is not None:
        return kind
    with LOCK:
        TRAITS.append(Traits(*traits))
        return _kinds.setdefault(traits, len(TRAITS) - 1)


class Operand:
    """A view of a storage, a plain ndarray, or another library's device array. It never changes."""

    site: Site | None = None
    """Where a foreign array lies."""
    home: Space | None = None
    """The one device whose kernels may use it, if it is so bound."""
    borrowed: bool = False
    """Whether it is a plain array in memory that NumPy did not allocate, and that may be pinned."""
    stand_in: Any = None
    """An ndarray that lies as it does, for NumPy to index. Its elements are never touched."""
    views: dict[object, Operand] | None = None
    """Some of its transposes and reshapes, by the call that made each."""
    _region: Region | None = None

    def __init__(
        self,
        address: int,
        shape: Any,
        strides: Any,
        dtype: Any,
        storage: Storage | None,
        owner: object = None,
        source: str = "plain",
        writable: bool = True,
        mode: str | None = None,
        placement: str = "auto",
    ) -> None:
        self.address = address
        self.shape = shape
        self.strides = strides
        self.dtype = dtype
        self.storage = storage
        self.owner = owner
        """The user's own object, if it has no storage. A launch holds its plain arrays itself."""
        nbytes: int = dtype.itemsize
        order, axis = "C", len(shape)
        while axis:
            axis -= 1
            length: int = shape[axis]
            if length > 1 and strides[axis] != nbytes:
                order = "gaps"
            nbytes *= length
        self.nbytes = nbytes
        self.start = address
        self.stop = address + nbytes
        if order != "C" and nbytes:
            layout = Layout(address, shape, strides, dtype)
            box = footprint(layout)
            self.start, self.stop = box.start, box.stop
            dense = "dense" if box.stop - box.start == nbytes else order
            order = "overlapping" if overlaps_itself(layout) else dense
        self.order = order
        is_record = dtype.names is not None
        self.dense = not is_record and order in ("C", "dense")
        self.offset = 0
        self.packed = strides
        """With `offset`, how it lies in a replica of its whole storage."""
        self.whole = packs = False
        if storage is not None:
            source, writable, self.home = storage.residence, storage.writable, storage.home
            self.whole = nbytes == storage.nbytes and order != "overlapping"
            self.offset, packs = address - storage.start, True
            if storage.has_gaps and nbytes:
                packs = self.place_in(storage.box)
        self.writable = writable
        padded, size = is_record and bool(dtype.isalignedstruct), nbytes.bit_length()
        traits: object = (
            source,
            dtype,
            padded,
            len(shape),
            size,
            order,
            writable,
            packs,
            mode,
            placement,
        )
        self.kind = _kind_of(traits)

    def place_in(self, box: Box) -> bool:
        found = locate(Layout(self.address, self.shape, self.strides, self.dtype), box)
        if found is not None:
            self.offset, self.packed = found
        return found is not None

    def but(self, mode: str | None, placement: str) -> Operand:
        """The same array, with another declared use."""
        traits = self.traits
        twin = Operand(
            *self.layout, self.storage, self.owner, traits.source, traits.writable, mode, placement
        )
        twin.site, twin.offset, twin.home = self.site, self.offset, self.home
        twin.borrowed = self.borrowed
        return twin

    @property
    def traits(self) -> Traits:
        return TRAITS[self.kind]

    @property
    def layout(self) -> Layout:
        return Layout(self.address, self.shape, self.strides, self.dtype)

    @property
    def region(self) -> Region:
        if self._region is None:
            whole = self.dense and self.nbytes
            self._region = ((self.start, self.stop, True),) if whole else region_of(self.layout)
        return self._region

    @property
    def key(self) -> object:
        """Equal for identical views of one storage."""
        return (self.kind, self.address, self.shape, self.strides)

    def standing(self) -> int:
        """What is known of it at the site where its storage is resident."""
        storage = self.storage
        if storage is None:
            return UNKNOWN
        if storage.standings is None:
            return storage.standing
        return max(storage.standing, storage.standings.get(self.key, UNKNOWN))

    def check_open(self) -> None:
        """For making views, which a graph's temporary has too."""
        if self.storage is not None and not self.storage.is_temporary:
            self.storage.check_open()

    def check_writable(self, name: str) -> None:
        traits = TRAITS[self.kind]
        if not traits.writable:
            raise AccessError(
                f"{name} is read-only, so it cannot be written. Pass a writable array, or a copy."
            )
        if traits.order == "overlapping":
            raise ValueError(
                f"{name} is written, but its elements overlap one another (strides "
                f"{self.strides}). Pass a copy of it."
            )


def whole_of(storage: Storage) -> Operand:
    return Operand(storage.address, storage.shape, storage.strides, storage.dtype, storage)
