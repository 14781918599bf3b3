"""Finding where a sequence repeats itself, as a graph's steps do in a stack of like layers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np

from trainmod.arrays import Array

# A shorter period is taken several at a time.
_SHORTEST_PERIOD = 64
_LEAST_SAVED = 400
_MOST_REPEATS = 5
# The distances between equal windows of this length are tried as periods, the commonest first.
_WINDOW = 32
_TRIES = 24


class Repeat(NamedTuple):
    """From `start` to `stop`, items that are `period` apart are equal."""

    start: int
    stop: int
    period: int

    @property
    def saved(self) -> int:
        """How many items lie in the whole periods after the first."""
        return ((self.stop - self.start) // self.period - 1) * self.period


def find_repeats(items: Iterable[Hashable]) -> list[Repeat]:
    """The few stretches of `items` that repeat the most. They are in order, and do not overlap."""
    numbers: dict[Hashable, int] = {}
    codes = np.array([numbers.setdefault(item, len(numbers)) for item in items], np.int32)
    found: list[Repeat] = []
    candidates = {(0, len(codes)): _longest(codes, 0, len(codes))}
    while len(found) < _MOST_REPEATS:
        start, stop = max(candidates, key=lambda gap: candidates[gap].saved)
        best = candidates.pop((start, stop))
        if best.saved < _LEAST_SAVED:
            break
        found.append(best)
        for gap in ((start, best.start), (best.stop, stop)):
            candidates[gap] = _longest(codes, *gap)
    return sorted(found)


def _longest(codes: Array, start: int, stop: int) -> Repeat:
    """The repeat between `start` and `stop` that saves the most."""
    codes, best = codes[start:stop], Repeat(start, start, 1)
    for period in _likely_periods(codes):
        differences = np.flatnonzero(np.r_[True, codes[period:] != codes[:-period], True])
        widest = np.diff(differences).argmax()
        first, last = differences[widest : widest + 2].tolist()
        repeat = Repeat(start + first, start + last - 1 + period, period)
        if repeat.saved > best.saved:
            best = repeat
    return best


def _likely_periods(codes: Array) -> list[int]:
    data, size = codes.tobytes(), codes.itemsize
    latest: dict[bytes, int] = {}
    distances: Counter[int] = Counter()
    for position in range(len(codes) - _WINDOW):
        window = data[position * size : (position + _WINDOW) * size]
        if window in latest:
            distances[position - latest[window]] += 1
        latest[window] = position
    periods = {x * -(-_SHORTEST_PERIOD // x) for x, _ in distances.most_common(_TRIES)}
    return sorted(period for period in periods if 2 * period <= len(codes))
