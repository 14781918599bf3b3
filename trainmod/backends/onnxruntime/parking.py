"""Keeping what waits for the backward pass in the gradients that have not been written yet.

The first layers' inputs wait the longest, and their gradients come last. So the two can take turns
in the same memory, for the price of two copies.
"""

from __future__ import annotations

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

import numpy as np

from trainmod.arrays import Array

# A smaller tensor is not worth the time.
_SMALLEST = 64 << 10
# One segment gets back at most this share of the gradients' size, as that is outside the arena.
_MOST_SHARE = 1 / 8


class Spaces:
    """Which tensors are parked, and where. The planner's model asks it just as a run does."""

    def __init__(
        self,
        segments: Sequence[tuple[Iterable[str], Iterable[str]]],
        results: Container[str],
        sizes: Mapping[str, int],
    ) -> None:
        """`segments` has what each reads and writes, and `sizes` the bytes of each gradient."""
        users: dict[str, list[int]] = defaultdict(list)
        for number, (reads, writes) in enumerate(segments):
            for name in (*filter(users.__contains__, set(reads)), *writes):
                users[name].append(number)
        # The last reader of each tensor that waits for it, in the order that they are written in.
        self.readers = {
            name: numbers[-1]
            for name, numbers in users.items()
            if len(numbers) > 1 and numbers[-1] > numbers[-2] + 1 and name not in results
        }
        # Offsets count through the gradients in this order, from the last that is written.
        self.gradients = sorted(sizes.keys() & users.keys(), key=lambda x: (-users[x][0], x))
        self.ends = [*itertools.accumulate(sizes[name] for name in self.gradients)]
        self._writers = [users[name][0] for name in self.gradients]
        # The bytes that each segment is to get back.
        self.claimed: Counter[int] = Counter()

    def claim(self, name: str, size: int) -> int | None:
        """The offset of `size` bytes that nothing writes to before `name` is read, if any."""
        reader, start = self.readers[name], self.claimed.total()
        last = bisect.bisect_left(self.ends, start + size)
        if size < _SMALLEST or last == len(self.ends) or self._writers[last] < reader:
            return None
        if self.claimed[reader] + size > _MOST_SHARE * self.ends[-1]:
            return None
        self.claimed[reader] += size
        return start


class Parking:
    """Copies tensors into `gradients`, and out again."""

    def __init__(self, spaces: Spaces, gradients: Mapping[str, Array]) -> None:
        self.spaces = spaces
        self._gradients = [gradients[name] for name in spaces.gradients]

    def put(self, start: int, array: Array) -> None:
        for space, part in self._pieces(start, array):
            space[...] = part

    def get(self, start: int, shape: Sequence[int], dtype: str) -> Array:
        array = np.empty(shape, dtype)
        for space, part in self._pieces(start, array):
            part[...] = space
        return array

    def _pieces(self, start: int, array: Array) -> Iterator[tuple[Array, Array]]:
        """The bytes of `array` in parts, each after the part of a gradient that it goes with."""
        rest, ends = _bytes(array), self.spaces.ends
        while rest.size:
            number = bisect.bisect_right(ends, start)
            space = _bytes(self._gradients[number])[start - ends[number] :][: rest.size]
            yield space, rest[: space.size]
            start, rest = start + space.size, rest[space.size :]


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
