"""Compute long causal attention in bands of queries, each only up to the last key that it sees.

Unlike the planner's tiles, the bands are kept for the backward pass, so nothing is done twice.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence

from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import Value
from trainmod.passes.checked import graph_pass, has_no_placeholders
from trainmod.passes.tiling import parallel, partial
from trainmod.passes.tiling.hidden_keys import skip_hidden_keys
from trainmod.passes.tiling.masks import Masks
from trainmod.passes.tiling.splits import Part, Split, Tile, cut

# With fewer queries in a band, or other numbers of bands, cutting and adding up take what is saved.
_SHORTEST_BAND = 128
_FEWEST_BANDS, _MOST_BANDS = 3, 4


@graph_pass(requires=[has_no_placeholders])
def halve_causal_attention(graph: Graph) -> Graph:
    """Skip most of the scores that a constant mask hides, whatever other masks hide too.

    Only the rounding of sums changes, and how far a NaN spreads (see `hidden_keys`).
    """
    softmaxes = long_causal_softmaxes(graph)
    return skip_hidden_keys(_Bands(graph, softmaxes).rewrite()) if softmaxes else graph


def long_causal_softmaxes(graph: Graph) -> set[Value]:
    masks = Masks(graph)
    return {x for x in graph if x.op is prims.SOFTMAX and x.rank > 1 and _is_causal(x, masks)}


def _is_causal(softmax: Value, masks: Masks) -> bool:
    """Whether the first band of a long softmax sees at most half of the keys."""
    if not dims.is_static(*softmax.shape[-2:]):
        return False
    queries, keys = softmax.shape[-2:]
    if queries < _FEWEST_BANDS * _SHORTEST_BAND:
        return False
    return 2 * (masks.visible_keys(softmax.inputs[0], _tiles(queries)[0].count) or keys) <= keys + 1


def _tiles(queries: int) -> list[Tile]:
    count = min(queries // _SHORTEST_BAND, _MOST_BANDS)
    starts = [queries * band // count for band in range(count + 1)]
    return [Tile(start, end - start, start) for start, end in itertools.pairwise(starts)]


def _by_rows(x: Value) -> Split:
    return Split(x.rank - 2, 1, x.shape[-2], 1)


class _Bands:
    def __init__(self, graph: Graph, softmaxes: set[Value]) -> None:
        self._graph, self._softmaxes = graph, softmaxes
        self._shapes = {x.shape[-2:] for x in softmaxes}
        self._weighted = graph.dependents(prims.MATMUL)
        self._whole: dict[Value, Value] = {}
        # The softmaxes, and what is computed from them row by row.
        self._banded: set[Value] = set()
        self._part = functools.cache(self._band_of)

    def rewrite(self) -> Graph:
        """A band is worked out only when it is first read, which keeps its steps together."""
        order = []
        for value in self._graph:
            is_reader = not self._banded.isdisjoint(value.inputs)
            if value in self._softmaxes or (is_reader and self._operands(value) is not None):
                self._banded.add(value)
                bands = [self._part((value, _by_rows(value)), x) for x in _tiles(value.shape[-2])]
                self._whole[value] = ops.concat(bands, -2)
                if value.op is prims.MATMUL:
                    self._banded.remove(value)
            elif is_reader and (parts := self._terms(value)):
                tiles = _tiles(parts[0][0].shape[parts[0][1].axis])
                terms = (value.with_inputs([self._part(x, tile) for x in parts]) for tile in tiles)
                self._whole[value] = functools.reduce(operator.add, terms)
            else:
                self._whole[value] = value.with_inputs([self._whole[x] for x in value.inputs])
            if value not in self._banded:
                order.append(self._whole[value])
        return Graph.of([self._whole[x] for x in self._graph.results], order)

    def _operands(self, value: Value) -> list[Part] | None:
        """What a band of `value` is computed from, if its banded operands are cut the same way."""
        parts = parallel.operands(value, _by_rows(value)) if value.rank > 1 else None
        return parts if parts and self._line_up(parts) else None

    def _terms(self, value: Value) -> list[tuple[Value, Split]] | None:
        """The same, for one term of a product that sums over the queries."""
        if value.op is not prims.MATMUL:
            return None
        pairs = zip(value.inputs, partial.inner_axes(value), strict=True)
        parts = [(x, Split(axis, 1, x.shape[axis], 1)) for x, axis in pairs]
        return parts if self._line_up(parts) else None

    def _line_up(self, parts: Sequence[Part]) -> bool:
        return all(split == _by_rows(x) for x, split in parts if x in self._banded)

    def _band_of(self, part: Part, tile: Tile) -> Value:
        x, split = part
        if split is None:
            return self._whole[x]
        is_inside = x in self._banded or self._is_scores(x)
        if is_inside and split == _by_rows(x) and (operands := parallel.operands(x, split)):
            return parallel.compute(x, split, tile, [self._part(y, tile) for y in operands])
        return cut(self._whole[x], split, tile)

    def _is_scores(self, x: Value) -> bool:
        """Whether `x` has an entry for each query and key, and is quick to work out in bands."""
        is_cheap = x.op in prims.ELEMENTWISE or x.op in (prims.RESHAPE, prims.MATMUL)
        return is_cheap and x in self._weighted and x.shape[-2:] in self._shapes
