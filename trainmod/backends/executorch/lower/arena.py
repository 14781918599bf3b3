"""Offsets in one run of memory, for blocks that come and go."""

from __future__ import annotations

import bisect
import itertools
from typing import NamedTuple


class _Gap(NamedTuple):
    start: int
    size: int
    freed_at: int

    @property
    def end(self) -> int:
        return self.start + self.size


class Arena:
    """Hands out the smallest gap that fits; of equal ones the last freed, which is in cache."""

    def __init__(self, start: int) -> None:
        self._end = start
        self._gaps: list[_Gap] = []  # in order of start
        self._clock = itertools.count()

    def allocate(self, size: int) -> int:
        fitting = [gap for gap in self._gaps if gap.size >= size]
        if not fitting:
            ends_in_gap = self._gaps and self._gaps[-1].end == self._end
            start = self._gaps.pop().start if ends_in_gap else self._end
            self._end = start + size
            return start
        gap = min(fitting, key=lambda gap: (gap.size, -gap.freed_at))
        position = self._gaps.index(gap)
        if gap.size == size:
            del self._gaps[position]
        else:
            self._gaps[position] = _Gap(gap.start + size, gap.size - size, gap.freed_at)
        return gap.start

    def free(self, start: int, size: int) -> None:
        end = start + size
        position = bisect.bisect_left(self._gaps, start, key=lambda gap: gap.start)
        if position < len(self._gaps) and self._gaps[position].start == end:
            end = self._gaps.pop(position).end
        if position > 0 and self._gaps[position - 1].end == start:
            position -= 1
            start = self._gaps.pop(position).start
        self._gaps.insert(position, _Gap(start, end - start, next(self._clock)))
