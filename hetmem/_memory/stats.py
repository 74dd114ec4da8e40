"""What a pool tells the user. A compiled module would make the class unfit for `dataclasses`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MemoryStats:
    """Device bytes."""

    in_use: int
    cached: int
    peak: int
