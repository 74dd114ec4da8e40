"""The size of a staging ring, which the cost model and the transfers must agree on."""

DEPTH = 3
"""Slots for each array: one being filled, one in use, and one being emptied."""
LARGEST_SLOT = 16 << 20
LARGEST_RING = 144 << 20
