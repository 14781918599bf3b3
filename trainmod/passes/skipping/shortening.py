"""Attention only up to the last position that any sequence of the batch needs.

Attention cannot work on rows side by side, as the layers around it do. But a batch that is padded
to a fixed length often ends in positions that none of its sequences use.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Mapping
from typing import NamedTuple

from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.dims import Dim
from trainmod.ir.graph import Graph
from trainmod.ir.prefix import prefix
from trainmod.ir.value import FLOAT, INT, Value
from trainmod.passes.skipping.facts import Facts, inner_axis, parallel_axes
from trainmod.passes.skipping.masks import counts_along
from trainmod.passes.skipping.regions import Regions
from trainmod.passes.skipping.rows import Indices, Rows
from trainmod.passes.tiling.splits import quotient


class Length(NamedTuple):
    """How far `rows`, which are sequences of `whole` positions, reach in any of them."""

    rows: Rows
    whole: Dim
    # From 0 to the last position that is needed.
    positions: Value
    # For each row, its place once the sequences are cut to that length.
    places: Value


def length_of(rows: Rows, indices: Indices, whole: Dim, name: str) -> Length:
    """`name` is for the number of positions."""
    count = quotient(rows.count, whole)
    positions = ops.arange(whole)
    chosen = ops.reshape(indices.places_or_zero > 0, (count, whole))
    is_used = ops.reduce(prims.SUM, ops.cast(chosen, FLOAT), [0]) > 0
    last = ops.reduce(prims.AMAX, ops.cast(is_used, FLOAT) * positions, [1])
    length = ops.reshape(ops.cast(last, INT), ()) + 1
    places = ops.along(ops.arange(count), 0, 2) * length + positions
    return Length(rows, whole, prefix(positions, length, name), ops.reshape(places, (rows.count,)))


def _is_batch_first(rows: Rows, whole: Dim) -> bool:
    """Whether `rows` are sequences of `whole` positions, and each mask's flags run along those."""
    count = quotient(rows.count, whole)
    return count is not None and all(counts_along(x, (count, whole), 1) for x in rows.cover)


def lengths_by_value(
    graph: Graph,
    facts: Facts,
    regions: Regions,
    length: Callable[[Rows, Dim], Length],
    left_whole: Container[Value],
) -> dict[Value, Length]:
    """The length for each softmax that hides keys, and for what follows up to the next region."""
    choices = sorted(dict.fromkeys(regions.mapped.values()), key=lambda rows: -len(rows.cover))
    lengths: dict[Value, Length] = {}
    for value in graph:
        if value in regions.mapped or value in regions.summed or value in left_whole:
            continue
        if value.op is prims.SOFTMAX:
            keys = {mask.flags for cover in facts.nonzero[value] for mask in cover}
            for rows in choices:
                has_keys = any(mask.flags in keys for mask in rows.cover)
                if has_keys and _is_batch_first(rows, value.shape[-1]):
                    lengths[value] = length(rows, value.shape[-1])
                    break
        elif found := [lengths[x] for x in value.inputs if x in lengths]:
            lengths[value] = found[0]
    return lengths


class Shortener:
    """Works out the first positions of a value from those of its operands."""

    def __init__(
        self,
        facts: Facts,
        lengths: Mapping[Value, Length],
        ends: Callable[[Value], bool],
        copied: Callable[[Value, frozenset[int], Length], Value],
    ) -> None:
        """`lengths` is for what comes of a softmax. Where it `ends`, a value is `copied`."""
        self._facts, self._lengths, self._ends, self._copied = facts, lengths, ends, copied
        self.start_of = functools.cache(self._start_of)

    def length_for(self, x: Value, axis: int, rows: Rows) -> Length | None:
        """The length to cut `axis` of `x` to, if that saves work and keeps all of `rows`."""
        length = self._lengths.get(x)
        if length is None or x.shape[axis] != length.whole or rows.count != length.rows.count:
            return None
        return length if rows.cover <= length.rows.cover else None

    def _start_of(self, x: Value, axes: frozenset[int], length: Length) -> Value:
        cuts = None if self._ends(x) or not axes else self._cuts(x, axes, length)
        if cuts is None:
            return self._copied(x, axes, length)
        inputs = [self.start_of(y, cut, length) for y, cut in zip(x.inputs, cuts, strict=True)]
        (count,) = length.positions.shape
        shape = [count if axis in axes else size for axis, size in enumerate(x.shape)]
        if x.op is prims.RESHAPE:
            return ops.reshape(inputs[0], shape)
        return ops.expand(inputs[0], shape) if x.op is prims.EXPAND else x.with_inputs(inputs)

    def _cuts(self, x: Value, axes: frozenset[int], length: Length) -> list[frozenset[int]] | None:
        """The axes to cut each operand along, unless the start of `x` needs all of one."""
        if x.op is prims.RESHAPE:
            found = frozenset(own for axis in axes if (own := _same_axis(x, axis)) is not None)
            return [found] if len(found) == len(axes) else None
        cuts = []
        for position, y in enumerate(x.inputs):
            pairs = list(enumerate(parallel_axes(x, position)))
            cuts.append({own for own, axis in pairs if axis in axes and y.shape[own] != 1})
        kept = {axis for i in range(len(x.inputs)) for axis in parallel_axes(x, i)}
        match x:
            case Value(prims.SOFTMAX) if x.rank - 1 in axes:
                if self._ends_in_zeros(x, x.rank - 1, length):
                    return [axes]
            case Value(prims.SUM, [y], {"axes": summed}):
                cuts[0].update(axis for axis in summed if self._ends_in_zeros(y, axis, length))
            case Value(prims.MATMUL, [a, b]):
                inner = inner_axis(x, 0), inner_axis(x, 1)
                if self._ends_in_zeros(a, inner[0], length) or self._ends_in_zeros(
                    b, inner[1], length
                ):
                    cuts[0].add(inner[0])
                    cuts[1].add(inner[1])
        return [*map(frozenset, cuts)] if kept >= axes and any(cuts) else None

    def _ends_in_zeros(self, x: Value, axis: int, length: Length) -> bool:
        flags = {mask.flags for mask in length.rows.cover}
        return x.shape[axis] == length.whole and any(
            all(mask.flags in flags and counts_along(mask, x.shape, axis) for mask in cover)
            for cover in self._facts.nonzero[x]
        )


def _same_axis(reshape: Value, axis: int) -> int | None:
    """The axis of its operand that `reshape` only moves to `axis`."""
    shape, after = reshape.inputs[0].shape, dims.numel(reshape.shape[axis + 1 :])
    for own, size in enumerate(shape):
        if size == reshape.shape[axis] and quotient(dims.numel(shape[own + 1 :]), after) == 1:
            return own
    return None
