"""Train on a large batch of images a few at a time, so that what a layer makes stays in the cache.

Nothing is computed twice. Each tile goes as far as it can before the next one starts: through both
passes, unless something such as a heavy head needs them all. Only the rounding of sums changes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from trainmod.ir import dims
from trainmod.ir import primitives as prims
from trainmod.ir.convolution.gradients import INPUT_GRADIENT, WEIGHT_GRADIENT
from trainmod.ir.graph import Graph
from trainmod.ir.value import FLOAT, Value
from trainmod.passes.checked import graph_pass, has_channels_first
from trainmod.passes.drop_marks import has_marks
from trainmod.passes.tiling import parallel, partial
from trainmod.passes.tiling.splits import Part, Sizes, Split, Tile, can_cut, cut, join

# The entries of the largest image in a tile. A layer's windows and results take several times that.
_TILE = 5 << 17
_LEAST_TILES = 3
# Each tile repeats the graph, in the file and in every pass.
_MOST_VALUES = 2500
# One for each pass. With more, as for batch norms, images leave the cache between them anyway.
_MOST_ROUNDS = 2
_PRODUCTS = (prims.MATMUL, prims.CONV, INPUT_GRADIENT, WEIGHT_GRADIENT)
_SUMS = (prims.MATMUL, prims.SUM, prims.MEAN, WEIGHT_GRADIENT)


@graph_pass(requires=[has_channels_first])
def tile_batches(graph: Graph, entries: int = _TILE) -> Graph:
    """Cut the batch of a step that trains convolutions into tiles of about `entries`."""
    convolutions = (x for x in graph if x.op is prims.CONV)
    images = [
        x for x in convolutions if dims.is_static(*x.shape, *x.inputs[1].shape) and _overlaps(x)
    ]
    if not images or has_marks(graph) or not any(x.op is WEIGHT_GRADIENT for x in graph):
        return graph
    largest = max(images, key=_entries)
    batch = largest.shape[0]
    count = min(batch, _entries(largest) // entries, _MOST_VALUES // len(graph.schedule))
    if count < _LEAST_TILES:
        return graph
    tiler = _Tiler(batch, Sizes({}).tiles(batch, dims.ceil_div(batch, count)))
    for value in graph:
        tiler.add(value)
    if tiler.rounds_with_products() > _MOST_ROUNDS:
        return graph
    return Graph.of([tiler.whole(x) for x in graph.results], tiler.order())


def _entries(x: Value) -> int:
    return dims.example_of(dims.numel(x.shape))


def _overlaps(conv: Value) -> bool:
    """Whether its windows take more room than its image. A patch embedding's do not."""
    return math.prod(conv.inputs[1].shape[2:]) > math.prod(conv["stride"])


class _Tiler:
    """Rebuilds a graph's values in turn, each whole or as tiles of its first axis."""

    def __init__(self, batch: int, tiles: Sequence[Tile]) -> None:
        self._batch, self._tiles = batch, tiles
        self._wholes: dict[Value, Value] = {}
        self._parts: dict[Part, list[Value]] = {}
        self._tiled: set[Value] = set()
        # The round of the tiles that an old value is made in, or is whole before.
        self._rounds: dict[Value, int] = {}
        # For each new value, its round and its tile, or -1 if it comes before the tiles.
        self._turns: dict[Value, tuple[int, int]] = {}

    def add(self, value: Value) -> None:
        split = self._first_axis(value)
        if split and self._pays(value, operands := parallel.operands(value, split) or []):
            self._tiled.add(value)
            self._rounds[value] = self._round_of(operands)
            self._parts[value, split] = parts = []
            for number, (tile, inputs) in enumerate(self._each_tile(operands)):
                parts.append(parallel.compute(value, split, tile, inputs))
                self._turns.setdefault(parts[-1], (self._rounds[value], number))
        elif (split := self._summed_axis(value)) and self._pays(
            value, operands := partial.operands(value, split) or []
        ):
            total, round_ = partial.Total(value, split), self._round_of(operands)
            for number, (tile, inputs) in enumerate(self._each_tile(operands)):
                self._turns |= dict.fromkeys(total.add(tile, inputs), (round_, number))
            self._wholes[value], self._rounds[value] = total.result(), round_ + 1
        else:
            self._rounds[value] = self._round_of([(x, None) for x in value.inputs])
            self._wholes[value] = value.with_inputs([self.whole(x) for x in value.inputs])
            self._turns[self._wholes[value]] = self._rounds[value], -1

    def whole(self, value: Value) -> Value:
        if value not in self._wholes:
            split = self._first_axis(value)
            assert split
            self._wholes[value] = join(self._parts[value, split], split, self._tiles, value.shape)
        return self._wholes[value]

    def rounds_with_products(self) -> int:
        return len({self._rounds[x] for x in self._tiled if x.op in _PRODUCTS})

    def order(self) -> list[Value]:
        return sorted(self._turns, key=self._turns.__getitem__)

    def _first_axis(self, x: Value) -> Split | None:
        if x.rank and dims.is_static(*x.shape) and 0 not in x.shape:
            inner, rest = divmod(x.shape[0], self._batch)
            return None if rest else Split(0, 1, self._batch, inner)
        return None

    def _summed_axis(self, value: Value) -> Split | None:
        """The batch of the first operand, if `value` is a sum over that."""
        if value.op not in _SUMS or value.dtype != FLOAT:
            return None
        operand, axes = partial.reduced_axes(value)
        return self._first_axis(operand) if 0 in axes else None

    def _pays(self, value: Value, operands: Sequence[Part]) -> bool:
        """Whether to tile `value`. It may start the tiles, or go on with those of an operand."""
        if not operands or not all(can_cut(x, split) for x, split in operands if split):
            return False
        splits = [split == self._first_axis(x) for x, split in operands if x in self._tiled]
        if value.op not in _PRODUCTS:
            return bool(splits) and all(splits)
        # Each tile would read the whole weight, or add to its whole gradient.
        tiled = [x for x, split in operands if split]
        (weight,) = [x for x, split in operands[:2] if not split] or [value]
        if weight is not value:
            tiled.append(value)
        is_light = _entries(weight) * len(self._tiles) <= sum(map(_entries, tiled))
        return is_light and all(splits) and (bool(splits) or value.op is not prims.MATMUL)

    def _round_of(self, operands: Sequence[Part]) -> int:
        rounds = (self._rounds[x] + (x in self._tiled and not split) for x, split in operands)
        return max(rounds, default=0)

    def _each_tile(self, operands: Sequence[Part]) -> Iterator[tuple[Tile, tuple[Value, ...]]]:
        for x, split in operands:
            if (x, split) not in self._parts:
                source = self.whole(x)
                parts = [cut(source, split, tile) if split else source for tile in self._tiles]
                self._parts[x, split] = parts
        inputs = zip(*(self._parts[operand] for operand in operands), strict=True)
        return zip(self._tiles, inputs, strict=True)
