"""Launches in which each group fills its local memory, and reports any word that changes."""

from __future__ import annotations

import numpy as np

from hetmem.backend import LocalBytes, Span, Stream
from hetmem.testing._kernels import GROUP
from hetmem.testing._rule import Violation, equal, needs
from hetmem.testing._subject import Subject, values


class LocalWatch:
    """Runs the probe kernel "share" or "keep". Its reports add up over all runs."""

    def __init__(self, s: Subject, probe: str, *, groups: int, words: int) -> None:
        needs(s.info.dialect, "hetmem's interpreter supplies the local memory of Python kernels")
        self._s, self._program, self._words = s, s.program(probe), words
        self._size = min(GROUP, self._program.max_group_size, (s.info.max_group or (GROUP,))[0])
        self._groups = min(groups, s.info.max_groups[0])
        self._reports = s.put(np.zeros(3 * self._groups * self._size, np.uint32))

    def run(self, rounds: int, *others: Stream) -> None:
        """Launch one binding on the subject's stream and on the others at once, and wait."""
        sizes = values(self._words, rounds, self._size)
        arguments = (Span(self._reports), LocalBytes(4 * self._words), sizes)
        bound = self._program.bind((self._groups, 1, 1), (self._size, 1, 1), arguments)
        fences = []
        for stream in (self._s.stream, *others):
            stream.launch(bound)
            fences.append(stream.fence())
        for fence in fences:
            fence.wait()

    def check(self) -> None:
        count, words = self._groups * self._size, self._words
        ended, places, seen = self._s.get(self._reports, 3 * count, np.uint32).reshape(count, 3).T
        if places.any():
            item = int(np.flatnonzero(places)[0])
            group, word, value = item // self._size, int(places[item]) - 1, int(seen[item])
            writer, place = divmod(value - 1, words)
            known = 0 <= writer < self._groups
            raise Violation(
                f"word {word} of group {group}'s {4 * words} bytes of local memory",
                f"{group * words + word + 1}, which that group wrote",
                f"{value}, which group {writer} wrote to its word {place}" if known else value,
            )
        equal(f"which work-items ended, with {4 * words} bytes of local memory", ended, 1)
