"""Many sizes from the declared ranges, on which a formula is tried at once."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from trainmod import extents
from trainmod.arrays import Array
from trainmod.extents import Extent
from trainmod.ir import dims

_MOST_POINTS = 16384
_OPERATIONS: dict[str, Any] = extents.OPERATIONS | {"max": np.maximum, "min": np.minimum}
_OPEN_END = 1 << 20


class Samples:
    """Every combination of sizes if they are few, and else a fixed choice that has the bounds."""

    def __init__(self, bounds: dims.Bounds, traced: Mapping[str, int] | None = None) -> None:
        """The sizes `traced` are among them, as are others that are equal where those are."""
        self._bounds = bounds
        count = math.prod(
            math.inf if high is None else high - low + 1 for low, high in bounds.values()
        )
        self.is_complete = count <= _MOST_POINTS
        if self.is_complete:
            ranges = [np.arange(low, (high or 0) + 1) for low, high in bounds.values()]
            columns = [grid.ravel() for grid in np.meshgrid(*ranges)]
            self.sizes: dict[str, Array] = dict(zip(bounds, columns, strict=True))
        else:
            self.sizes = _drawn(bounds, traced or {name: low for name, (low, _) in bounds.items()})

    def of(self, formula: Extent) -> Array:
        """The value of `formula` at each combination."""
        return evaluate_at(formula, self.sizes)

    def greatest(self, size: dims.Dim) -> int | None:
        """A number that `size` never exceeds, if there is one; the least such, if complete."""
        if self.is_complete:
            return int(self.of(dims.to_extent(size)).max())
        return dims.upper_bound(size, self._bounds)


def evaluate_at(formula: Extent, sizes: Mapping[str, Array]) -> Array:
    """`extents.resolve`, for an array of sizes for each symbol."""
    if isinstance(formula, str):
        return sizes[formula]
    if isinstance(formula, int):
        return np.array([formula])
    operation, *operands = formula
    with np.errstate(all="ignore"):
        result: Array = _OPERATIONS[operation](*(evaluate_at(x, sizes) for x in operands))
    return result


def _drawn(bounds: dims.Bounds, traced: Mapping[str, int]) -> dict[str, Array]:
    generator = np.random.default_rng(0)
    alike: dict[int, Array] = {}
    sizes = {}
    for position, (name, (least, greatest)) in enumerate(bounds.items()):
        # Each choice of dimensions is at its least once, with the others as they were traced.
        is_least = (np.arange(256) >> (position % 8)) & 1
        corners = np.where(is_least, least, traced[name])
        own, shared = generator.choice(_likely_sizes(least, greatest), (2, _MOST_POINTS // 4))
        shared = alike.setdefault(traced[name], shared).clip(least, greatest)
        sizes[name] = np.concatenate([own, shared, corners])
    return sizes


def _likely_sizes(least: int, greatest: int | None) -> list[int]:
    greatest = greatest or max(_OPEN_END, least)
    sizes = {*range(least, least + 24), greatest - 1, greatest}
    sizes |= {2**bit + more for bit in range(5, 21) for more in (0, 1)}
    return [size for size in sorted(sizes) if least <= size <= greatest]
