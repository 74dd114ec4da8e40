"""The constants of placement that no profile holds. Times are seconds, and sizes are bytes."""

from typing import Final

DEPTH: Final = 3
"""Slots of the staging ring for each array: one being filled, one in use, and one being emptied."""
LARGEST_SLOT: Final = 16 << 20
LARGEST_RING: Final = 144 << 20
WIDE_HALO: Final = 1024
"""An array with a halo of this many rows, and a good part of its length, may be better whole."""

ATOMIC_PENALTY: Final = 100
"""An atomic across the bus, against any other scattered access."""
CACHE_LINE: Final = 128
NEAR_CACHE: Final = 16 << 10
NEAR_CACHES: Final = 128
"""How many of those a GPU has. Each fetches a small table once."""
IN_FLIGHT: Final = 6e-6
"""Reads that would take the bus this long keep it busy, even from lines in a CPU's cache."""
MOST_WAVES: Final = 16
"""A launch that reads more than this many times that much gains nothing by pacing."""

MOVING: Final = 6e-5
"""The host's own time for moving a buffer to a device, and in the end back."""
HABIT: Final = 2
"""What has happened this many times in a row is expected to happen again."""
WORTH_CALIBRATING: Final = 1 << 20

CLOSE: Final = 2.0
"""Rivals that are estimated within this ratio of the best are timed on real launches."""
CLOSE_IF_UNKNOWN: Final = 100.0
MOST_RIVALS: Final = 3
TRIAL_SHARE: Final = 0.15
"""Trials may add this share to the time that a launch and its repeats have taken."""
FIRST_TRIAL: Final = 8e-3
"""What a rival's first launch is taken to spend on tracing its commands and loading its kernel."""
PINNING_RATE: Final = 1.2e9
ANOTHER_TRIAL: Final = (2.5, 1.6)
"""A choice gets one trial, and one more for each of these ratios to the best that it is within."""
BRIEF: Final = 1e-3
SECOND_LOOK: Final = 3
"""Brief launches speed up as a program warms up, so close choices get this many more trials."""
MOST_COLD: Final = 2
CLEAR_WIN: Final = 0.97
DRIFT: Final = 1.5
"""If the winner's time stays off by this ratio, the data or the machine's load has changed."""
