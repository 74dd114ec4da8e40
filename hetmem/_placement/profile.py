"""What each route costs on one accelerator, and its stored form."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass, replace

from hetmem._errors import is_interrupt
from hetmem._units import time_text

VERSION = 1


@dataclass(frozen=True)
class Profile:
    """Latencies are seconds, and rates are bytes a second. The defaults suit a discrete GPU."""

    launch_latency: float = 15e-6
    copy_latency: float = 10e-6
    share_latency: float = 300e-6
    scatter_latency: float = 2e-9
    """For each scattered access that a kernel makes to host memory."""
    upload_rate: float = 20e9
    download_rate: float = 20e9
    host_copy_rate: float = 15e9
    in_place_read_rate: float = 20e9
    in_place_write_rate: float = 20e9
    in_place_duplex_rate: float = 32e9
    device_rate: float = 500e9
    share_rate: float = 8e9
    threads: int = 32
    thorough: bool = False
    measured: tuple[str, ...] = ()
    """The figures that are not defaults."""

    def describe(self) -> list[tuple[str, str]]:
        rows = []
        for name, value in asdict(self).items():
            if name not in self.measured:
                continue
            if name.endswith("_latency"):
                text = f"{value * 1e9:.3g} ns" if value < 1e-6 else time_text(value)
            else:
                text = f"{value / 1e9:.3g} GB/s" if name.endswith("_rate") else str(value)
            rows.append((name.replace("_", " "), text))
        return rows


SHARED_MEMORY = Profile(
    launch_latency=40e-6,
    copy_latency=30e-6,
    share_latency=10e-6,
    scatter_latency=1e-9,
    upload_rate=8e9,
    download_rate=8e9,
    host_copy_rate=10e9,
    in_place_duplex_rate=20e9,
    device_rate=20e9,
    share_rate=1e15,
)
"""A first guess for a device that has no memory apart from the host's."""

INTEGRATED_GPU = replace(SHARED_MEMORY, share_latency=50e-6, share_rate=20e9)
"""Its driver pins each page that it is to use in place, and enters it in the GPU's tables."""


def first_guess(device_type: str, unified: bool) -> Profile:
    if not unified:
        return Profile()
    return SHARED_MEMORY if device_type == "cpu" else INTEGRATED_GPU


def with_guesses(stored: Profile, guess: Profile) -> Profile:
    """A stored profile, with today's guess for each figure that it did not measure."""
    kept = {*stored.measured, "measured", "thorough"}
    return replace(guess, **{name: value for name, value in asdict(stored).items() if name in kept})


def dumps(profile: Profile, identity: dict[str, object]) -> bytes:
    return json.dumps(
        {"version": VERSION, "device": identity, **asdict(profile)}, indent=1
    ).encode()


def loads(data: bytes, identity: dict[str, object]) -> Profile | None:
    """The stored profile, or None if it is damaged, or of another device or a later version."""
    try:
        stored = json.loads(data)
        if stored["version"] != VERSION or stored["device"] != identity:
            return None
        values = {name: type(guess)(stored[name]) for name, guess in asdict(Profile()).items()}
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        if is_interrupt(error):
            raise
        return None
    figures = (value for value in values.values() if type(value) in (int, float))
    sane = all(math.isfinite(value) and 1e-15 < value < 1e18 for value in figures)
    named = all(isinstance(name, str) for name in values["measured"])
    return Profile(**values) if sane and named else None
