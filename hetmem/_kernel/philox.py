"""`hm.rng` in plain Python. It defines the numbers that kernels draw."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

ROUNDS = 10
MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
KEY_STEPS = 0x9E3779B9, 0xBB67AE85
STREAM_FACTOR = 0x9E3779B97F4A7C15
"""Folds a tuple into a stream. No two indices of one extent come to the same stream."""

_WORD, _PAIR = (1 << 32) - 1, (1 << 64) - 1


def block(key: int, number: int, stream: int) -> tuple[int, int, int, int]:
    """Philox4x32-10 of the counter (number, stream). Each has 64 bits, and its low word first."""
    a, b, c, d = number & _WORD, number >> 32, stream & _WORD, stream >> 32
    low, high = key & _WORD, key >> 32
    for _ in range(ROUNDS):
        p, q = a * MULTIPLIERS[0], c * MULTIPLIERS[1]
        a, b, c, d = q >> 32 ^ b ^ low, q & _WORD, p >> 32 ^ d ^ high, p & _WORD
        low, high = low + KEY_STEPS[0] & _WORD, high + KEY_STEPS[1] & _WORD
    return a, b, c, d


class Generator:
    """One stream of random numbers, as `hm.rng` makes it."""

    def __init__(self, seed: SupportsIndex, stream: object) -> None:
        self._key, self._stream = _bits(seed, "seed"), 0
        for part in _parts(stream):
            self._stream = self._stream * STREAM_FACTOR + _bits(part, "stream") & _PAIR
        self._used = 0
        """How many words have been taken."""
        self._block = (0, 0, 0, 0)
        self._spares: dict[np.dtype[Any], Any] = {}

    def _word(self) -> int:
        number, place = divmod(self._used, 4)
        if not place:
            self._block = block(self._key, number, self._stream)
        self._used += 1
        return self._block[place]

    def _pair(self) -> int:
        self._used += self._used % 2
        return self._word() << 32 | self._word()

    def random(self, dtype: DTypeLike = "float32") -> Any:
        """A float32 or float64 that is uniform in [0, 1)."""
        if _float(dtype) == np.float32:
            return np.float32((self._word() >> 8) * 2.0**-24)
        return np.float64((self._pair() >> 11) * 2.0**-53)

    def standard_normal(self, dtype: DTypeLike = "float32") -> Any:
        """A float32 or float64 that is normal, with mean 0 and variance 1."""
        kind = _float(dtype)
        if kind in self._spares:
            return self._spares.pop(kind)
        bits = self._pair()
        if kind == np.float32:
            u, turn = float(np.float32(bits >> 32 | 1)) * 2.0**-32, (bits & _WORD) * 2.0**-32
        else:
            u, turn = (bits >> 11 | 1) * 2.0**-53, self._pair() * 2.0**-64
        radius = math.sqrt(abs(2 * math.log(u)))
        self._spares[kind] = kind.type(radius * math.sin(math.tau * turn))
        return kind.type(radius * math.cos(math.tau * turn))

    def integers(self, low: SupportsIndex, high: SupportsIndex) -> np.int64:
        """An int64 that is uniform in [low, high)."""
        start, stop = _integer(low, "`low`"), _integer(high, "`high`")
        if not -1 << 63 <= min(start, stop) <= max(start, stop) < 1 << 63:
            raise OverflowError(f"integers({start}, {stop}) needs ends that fit int64")
        if start >= stop:
            raise ValueError(f"integers({start}, {stop}) has none to draw: it needs low < high")
        count = stop - start
        while (product := self._pair() * count) & _PAIR < (1 << 64) % count:
            pass
        return np.int64(start + (product >> 64))

    def __repr__(self) -> str:
        return f"<hetmem.rng({self._key}, {self._stream}), after {self._used} words>"


def _parts(stream: object) -> Iterator[object]:
    if isinstance(stream, tuple):
        for item in stream:
            yield from _parts(item)
    else:
        yield stream


def _integer(value: Any, what: str) -> int:
    if not isinstance(value, SupportsIndex):
        raise TypeError(f"{what} must be an integer, not a {type(value).__name__}")
    return operator.index(value)


def _bits(value: object, what: str) -> int:
    number = _integer(value, f"hm.rng's {what}")
    if not -1 << 63 <= number <= _PAIR:
        raise OverflowError(f"hm.rng's {what} must fit 64 bits. Pass `{what} % 2**64`.")
    return number & _PAIR


def _float(dtype: DTypeLike) -> np.dtype[Any]:
    found = np.dtype(dtype)
    if found not in (np.float32, np.float64):
        raise TypeError(f"random floats are float32 or float64, not {found}. Cast the result.")
    return found
