"""An axis that a value is cut along, the tiles of it, and how to cut and join them."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import sympy

from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.dims import Dim, Shape
from trainmod.ir.intervals import Interval, interval_of
from trainmod.ir.primitive import with_size
from trainmod.ir.value import Value


class Split(NamedTuple):
    """`axis` seen as [outer, extent, inner], and cut along `extent`.

    So the tokens of a [batch * tokens, width] matrix can be cut, in every sequence at once.
    """

    axis: int
    outer: Dim
    extent: Dim
    inner: Dim

    def at(self, axis: int) -> Split:
        return Split(axis, self.outer, self.extent, self.inner)

    @property
    def is_plain(self) -> bool:
        """Whether it cuts the axis itself, at fixed places."""
        return self.outer == self.inner == 1 and dims.is_static(self.extent)

    def around(self, shape: Shape) -> tuple[Dim, Dim]:
        """The sizes before and after `extent`, if a tensor of `shape` had only three axes."""
        before = dims.numel((*shape[: self.axis], self.outer))
        return before, dims.numel((self.inner, *shape[self.axis + 1 :]))

    def tile_shape(self, shape: Shape, count: Dim) -> Shape:
        return with_size(shape, self.axis, self.outer * count * self.inner)


# A value, and how it is cut. With None, every tile reads all of it.
Part = tuple[Value, Split | None]


class Tile(NamedTuple):
    """`count` entries of an extent, from `start`.

    A dynamic extent may end before `place`, where the tile belongs. The tile is then spare: it
    repeats the last entry, because the runtimes fail on empty tensors, and its results are dropped.
    """

    start: Dim
    count: Dim
    place: int

    @property
    def may_be_spare(self) -> bool:
        return not dims.is_static(self.start)


class Sizes:
    """How small and how large sizes can be. A symbol with no maximum counts as in the example."""

    def __init__(self, bounds: dims.Bounds) -> None:
        self._bounds = bounds
        self.interval = functools.cache(self._interval)
        self.tiles = functools.cache(self._tiles)
        self.nbytes = functools.cache(self._nbytes)

    def _interval(self, size: Dim) -> Interval:
        if dims.is_static(size):
            return Interval(size, size)
        symbols = {}
        for symbol in size.free_symbols:
            least, greatest = self._bounds.get(symbol.name, (1, None))
            symbols[symbol.name] = Interval(least, greatest or symbol.example)
        return interval_of(size, symbols)

    def least(self, size: Dim) -> float:
        """A number that `size` is never below, however large a symbol with no maximum is."""
        symbols = {x: Interval(low, high or math.inf) for x, (low, high) in self._bounds.items()}
        return interval_of(size, symbols).low

    def greatest(self, size: Dim) -> int:
        high = self.interval(size).high
        return dims.example_of(size) if math.isinf(high) else int(high)

    def _nbytes(self, value: Value) -> int:
        return math.prod(map(self.greatest, value.shape)) * value.dtype.itemsize

    def above(self, limit: int, values: Iterable[Value]) -> set[Value]:
        """Those of `values` that are computed, and take more than `limit` bytes."""
        return {x for x in values if x.inputs and self.nbytes(x) > limit}

    def _tiles(self, extent: Dim, length: int) -> list[Tile]:
        """Cut `extent` into tiles of `length`. The last one takes all that is left."""
        greatest, least = self.greatest(extent), self.least(extent)
        tiles = []
        for place in range(0, greatest, length):
            start = place if place < least else dims.smaller(place, extent - 1)
            count = extent - place if place < least else dims.larger(extent - place, 1)
            if place + length < greatest:
                count = length if place + length <= least else dims.smaller(count, length)
            tiles.append(Tile(start, count, place))
        return tiles


@functools.lru_cache(maxsize=4096)
def quotient(a: Dim, b: Dim) -> Dim | None:
    """`a / b`, if that is a whole number at every size."""
    if b == 0:
        return None
    if dims.is_static(a, b):
        return None if a % b else a // b
    result = sympy.factor(a / b)
    return dims.dim(result) if result.is_integer else None


def reshaped(split: Split, old: Shape, new: Shape) -> Split | None:
    """The same cut of the same entries in the shape `new`, if it lies within one axis there."""
    before, after = split.around(old)
    for axis in range(len(new)):
        outer = quotient(before, dims.numel(new[:axis]))
        inner = quotient(after, dims.numel(new[axis + 1 :]))
        if outer is not None and inner is not None:
            return Split(axis, outer, split.extent, inner)
    return None


def can_cut(x: Value, split: Split) -> bool:
    """A stored matrix has to be decoded whole for anything but a fixed range of its rows."""
    return x.op is not prims.STORED or (split.axis == 0 and split.is_plain)


def cut(x: Value, split: Split, tile: Tile) -> Value:
    """One tile of `x`."""
    axis, outer, extent, inner = split
    if x.op is prims.STORED:
        return Value(x.op, matrix=x["matrix"], start=x["start"] + tile.start, count=tile.count)
    if outer == 1:
        return ops.slice_(x, axis, tile.start * inner, tile.count * inner)
    part = ops.slice_(_unmerged(x, split, extent), axis + 1, tile.start * inner, tile.count * inner)
    return ops.reshape(part, split.tile_shape(x.shape, tile.count))


def join(parts: Sequence[Value], split: Split, tiles: Sequence[Tile], shape: Shape) -> Value:
    """The tensor of `shape` whose tiles are `parts`."""
    axis = split.axis
    if split.outer != 1:
        parts = [_unmerged(x, split, tile.count) for x, tile in zip(parts, tiles, strict=True)]
        axis += 1
    joined = ops.concat(parts, axis)
    return ops.reshape(ops.slice_(joined, axis, 0, split.extent * split.inner), shape)


def _unmerged(x: Value, split: Split, count: Dim) -> Value:
    before, after = x.shape[: split.axis], x.shape[split.axis + 1 :]
    return ops.reshape(x, (*before, split.outer, count * split.inner, *after))
