"""A model of ONNX Runtime's arena, which says how many bytes of it a run writes to."""

from __future__ import annotations

import bisect
from collections.abc import Iterable

from trainmod.backends.onnxruntime.shared_arena import GRAIN

# Each region has a table with 8 bytes for each grain.
TABLE_SHARE = GRAIN // 8
# A free chunk is handed out whole unless it is twice the size wanted, or this much larger.
_MOST_SLACK = 128 << 20
_FIRST_REGION = 1 << 20
_LARGEST_GROWTH = 1 << 30
# Regions are numbered this far apart, so that their chunks never touch.
_SPACING = 1 << 60


class Arena:
    """Best fit with coalescing, in regions that double in size, as a session has by default.

    If it `is_shared`, it is the one of `shared_arena.py`, whose region is never too small.
    """

    def __init__(self, *, is_shared: bool) -> None:
        self._growth = _SPACING // 2 if is_shared else _FIRST_REGION
        self._most_slack = GRAIN if is_shared else _MOST_SLACK
        self._regions: list[int] = []
        self._written: list[int] = []
        self._by_size: list[tuple[int, int]] = []
        # The free chunks' sizes by their starts and by their ends, and the others' by their starts.
        self._starting: dict[int, int] = {}
        self._ending: dict[int, int] = {}
        self._taken: dict[int, int] = {}

    @property
    def written(self) -> int:
        return sum(self._written)

    @property
    def size(self) -> int:
        return sum(self._regions)

    def allocate(self, size: int) -> int:
        """The address of `size` bytes, which are then written to."""
        size = max(size + -size % GRAIN, GRAIN)
        if not self._by_size or self._by_size[-1][0] < size:
            self._extend(size)
        found, start = self._by_size[bisect.bisect_left(self._by_size, (size, 0))]
        self._remove(start, found)
        if found >= 2 * size or found - size >= self._most_slack:
            self._insert(start + size, found - size)
            found = size
        self._taken[start] = found
        region, offset = divmod(start, _SPACING)
        self._written[region] = max(self._written[region], offset + size)
        return start

    def free(self, start: int) -> None:
        end = start + self._taken.pop(start)
        if after := self._starting.get(end):
            self._remove(end, after)
            end += after
        if before := self._ending.get(start):
            start -= before
            self._remove(start, before)
        self._insert(start, end - start)

    def replay(self, allocations: Iterable[tuple[str, int | None]], scale: float) -> None:
        """Allocate `scale` times each named size in turn. None frees what has that name."""
        addresses: dict[str, int] = {}
        for name, size in allocations:
            if size is None:
                self.free(addresses.pop(name))
            else:
                addresses[name] = self.allocate(int(size * scale))

    def _extend(self, size: int) -> None:
        region = self._growth
        while region < size:
            region *= 2
        self._growth = min(2 * region, _LARGEST_GROWTH) if region == self._growth else region
        self._insert(len(self._regions) * _SPACING, region)
        self._regions.append(region)
        self._written.append(0)

    def _insert(self, start: int, size: int) -> None:
        bisect.insort(self._by_size, (size, start))
        self._starting[start] = self._ending[start + size] = size

    def _remove(self, start: int, size: int) -> None:
        del self._by_size[bisect.bisect_left(self._by_size, (size, start))]
        del self._starting[start], self._ending[start + size]
