"""Choosing the loops: which large values are computed together, and along which axis.

An *exit* is a value that is needed whole, and reads a large one. Its *cone* is the large values
that it is computed from, each with the split that a tile of the exit needs of it. The cone ends at
*sources*, which exist whole. Exits whose cones overlap share a loop if they can run at one time.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field

from trainmod.ir import dims
from trainmod.ir import primitives as prims
from trainmod.ir.dims import Dim
from trainmod.ir.graph import Graph
from trainmod.ir.value import Value
from trainmod.passes.tiling import parallel, partial
from trainmod.passes.tiling.masks import Masks
from trainmod.passes.tiling.splits import Part, Sizes, Split, can_cut, reshaped

_MOST_TILES = 128
# How many loops may compute one product, and the average large value. A batch norm takes five.
_MOST_PRODUCT_REPEATS = 5
_MOST_REPEATS = 8
# A stored matrix is decoded fastest in runs of this many rows.
_STORED_ROWS = 1024
_PRODUCTS = (prims.MATMUL, prims.CONV)

Cone = dict[tuple[Value, Split], Sequence[Part]]
# Whether a cone has a product, and a bit for each exit that must come before it. A cone with a
# product counts only the exits of others like it, since the rest are cheap to run early.
Stage = tuple[bool, int]


@dataclass(frozen=True)
class Exit:
    """`value`, from tiles of `operands`. `split` cuts an operand if it `is_reduced`."""

    value: Value
    split: Split
    is_reduced: bool
    operands: Sequence[Part]


@dataclass(eq=False)
class Loop:
    """The same work on each `length` entries of `extent`. `cone` holds each value's operands."""

    extent: Dim
    length: int
    exits: list[Exit] = field(default_factory=list)
    cone: Cone = field(default_factory=dict)


@dataclass(frozen=True)
class _Option:
    """One way to tile an exit. Options of one `stage` can run at one time."""

    exit: Exit
    cone: Cone
    sources: Set[Part]
    stage: Stage
    length: int


class TooDeep(Exception):
    """The large values depend on each other too much to recompute; `limit` might do."""

    def __init__(self, limit: int) -> None:
        self.limit = limit


def plan_loops(graph: Graph, limit: int, sizes: Sizes) -> list[Loop]:
    """The loops that keep values under `limit` bytes, where they can."""
    planner = _Planner(graph, limit, sizes)
    while True:
        loops, whole = planner.plan()
        if whole <= planner.whole:
            return loops
        # What exists whole is cut by the other loops too, not computed again.
        planner.whole |= whole


class _Planner:
    def __init__(self, graph: Graph, limit: int, sizes: Sizes) -> None:
        self._graph, self._limit, self._sizes = graph, limit, sizes
        self._large = sizes.above(limit, graph)
        self.whole = self._large.intersection(graph.results)
        self._factors = _factors_of_axes(self._large)
        self._products = _products_behind(graph, self._large)
        self._operands = functools.cache(parallel.operands)
        self._masks = Masks(graph)
        self._stages: dict[Value, int] = {}
        self._costly_stages: dict[Value, int] = {}

    def plan(self) -> tuple[list[Loop], set[Value]]:
        """Give each exit a loop, last first. Also return the large values that are needed whole."""
        tiled = self._large - self.whole
        self._stages = _stages(self._graph, tiled, tiled)
        self._costly_stages = _stages(self._graph, tiled, self._products.keys() & tiled)
        by_stage: dict[Stage, list[Loop]] = defaultdict(list)
        repeats: Counter[Value] = Counter()
        needed = set(self._graph.results)
        for value in reversed(self._graph.schedule):
            if value not in needed:
                continue
            options = [] if tiled.isdisjoint(value.inputs) else list(self._options(value, tiled))
            if not options:
                needed.update(value.inputs)
                continue
            best = min(options, key=lambda option: self._cost(option, by_stage[option.stage]))
            needed.update(x for x, _ in best.sources)
            loop = self._loop_to_share(best, by_stage[best.stage])
            if loop is None:
                loop = Loop(best.exit.split.extent, best.length)
                by_stage[best.stage].append(loop)
            self._count_repeats(repeats, [x for x, _ in best.cone.keys() - loop.cone.keys()])
            loop.exits.append(best.exit)
            loop.cone |= best.cone
            loop.length = min(loop.length, best.length)
        return [loop for loops in by_stage.values() for loop in loops], needed & self._large

    def _count_repeats(self, repeats: Counter[Value], values: Iterable[Value]) -> None:
        large = self._large.intersection(values)
        repeats.update(large)
        products = [x for x in large if x.op in _PRODUCTS]
        if any(repeats[x] > _MOST_PRODUCT_REPEATS for x in products):
            raise TooDeep(min(map(self._sizes.nbytes, products)))
        if repeats.total() > _MOST_REPEATS * len(self._large):
            raise TooDeep(min(map(self._sizes.nbytes, large)))

    def _options(self, value: Value, tiled: Set[Value]) -> Iterator[_Option]:
        for exit_ in self._exits(value):
            cone, sources = self._cone(exit_, tiled)
            shrinks = any(x in tiled and not _is_view(x, cone[x, split]) for x, split in cone)
            if shrinks and all(can_cut(x, split) for x, split in sources if split):
                length = self._length(exit_.split.extent, [*cone, *sources])
                yield _Option(exit_, cone, sources, self._stage(cone, sources), length)

    def _stage(self, cone: Cone, sources: Set[Part]) -> Stage:
        has_product = any(x in self._products for x, _ in cone)
        stages = self._costly_stages if has_product else self._stages
        return has_product, functools.reduce(int.__or__, (stages[x] for x, _ in sources), 0)

    def _length(self, extent: Dim, parts: Sequence[Part]) -> int:
        """The length of the fewest even tiles that keep each of `parts` under the limit."""
        size = self._sizes.greatest(extent)
        cut = [x for x, split in parts if split]
        largest = max(self._sizes.nbytes(x) for x in cut if x.op is not prims.STORED)
        longest = max(self._limit * size // largest, dims.ceil_div(size, _MOST_TILES))
        if longest >= _STORED_ROWS and any(x.op is prims.STORED for x in cut):
            return int(longest - longest % _STORED_ROWS)
        return int(dims.ceil_div(size, dims.ceil_div(size, longest)))

    def _exits(self, value: Value) -> Iterator[Exit]:
        for split in self._splits(value, range(value.rank)):
            if operands := self._operands(value, split):
                yield Exit(value, split, False, operands)
        for split in self._splits(*partial.reduced_axes(value)):
            if operands := partial.operands(value, split):
                yield Exit(value, split, True, operands)

    def _splits(self, value: Value, axes: Iterable[int]) -> Iterator[Split]:
        for axis in axes:
            size = value.shape[axis]
            for outer, extent, inner in [(1, size, 1), *self._factors.get(size, ())]:
                if self._sizes.greatest(extent) > 1 and self._sizes.least(extent) >= 1:
                    yield Split(axis, outer, extent, inner)

    def _cone(self, exit_: Exit, tiled: Set[Value]) -> tuple[Cone, set[Part]]:
        """Follow the exit's operands back through the large values, to its sources."""
        cone: Cone = {}
        sources: set[Part] = set()
        reached: set[Value] = set()

        def is_inside(x: Value) -> bool:
            # A statistic of a product in the cone, such as a softmax's row sum, costs less to
            # compute here than in a loop of its own.
            is_statistic = not reached.isdisjoint(self._products.get(x, ()))
            return x in tiled or (is_statistic and x not in self._large)

        pending = list(exit_.operands)
        while pending:
            while pending:
                x, split = pending.pop()
                if split and is_inside(x) and (operands := self._operands(x, split)):
                    if (x, split) not in cone:
                        cone[x, split] = operands
                        reached.add(x)
                        pending += operands
                else:
                    sources.add((x, split))
            pending = [(x, s) for x, s in sources if s and is_inside(x) and self._operands(x, s)]
            sources.difference_update(pending)
        return cone, sources

    def _cost(self, option: _Option, loops: Sequence[Loop]) -> tuple[int, ...]:
        """What to minimise: memory first, then repeated work, then the bytes read by every tile."""
        nbytes = self._sizes.nbytes
        kept = [nbytes(x) for x, _ in option.sources if x in self._large and x not in self.whole]
        extent = self._sizes.greatest(option.exit.split.extent)
        largest_tile = max(nbytes(x) for x, _ in option.cone) * option.length // extent
        each_tile = sum(nbytes(x) for x, split in option.sources if split is None)
        if option.exit.is_reduced:
            each_tile += 2 * nbytes(option.exit.value)
        return (
            max(self._limit, largest_tile, *kept),
            sum(kept),
            self._loop_to_share(option, loops) is None,
            not dims.is_static(option.exit.split.extent),
            not any(self._skips_keys(x, split) for x, split in option.cone),
            dims.ceil_div(extent, option.length) * each_tile,
        )

    def _loop_to_share(self, option: _Option, loops: Sequence[Loop]) -> Loop | None:
        """The loop that already does some of the option's work. A mask in common is too little."""
        work = [part for part in option.cone if part[0] in self._products] or option.cone
        return next((loop for loop in loops if not loop.cone.keys().isdisjoint(work)), None)

    def _skips_keys(self, x: Value, split: Split) -> bool:
        """Whether `split` cuts the queries of a softmax, and the first sees only some keys."""
        is_by_query = x.op is prims.SOFTMAX and split.axis == x.rank - 2 and split.is_plain
        return is_by_query and self._masks.visible_keys(x.inputs[0], queries=1) is not None


def _is_view(value: Value, operands: Sequence[Part]) -> bool:
    return value.op is prims.RESHAPE and operands[0][0] is value.inputs[0]


def _factors_of_axes(large: Set[Value]) -> dict[Dim, list[tuple[Dim, Dim, Dim]]]:
    """For each size that a reshape merges from several, its (outer, extent, inner) forms."""
    found: dict[Dim, set[tuple[Dim, Dim, Dim]]] = defaultdict(set)
    for shapes in {(x.inputs[0].shape, x.shape) for x in large if x.op is prims.RESHAPE}:
        for old, new in (shapes, shapes[::-1]):
            for axis, size in enumerate(old):
                split = None if size == 1 else reshaped(Split(axis, 1, size, 1), old, new)
                if split and not split.outer == split.inner == 1:
                    found[new[split.axis]].add((split.outer, size, split.inner))
    return {size: sorted(forms, key=str) for size, forms in found.items()}


def _products_behind(graph: Graph, large: Set[Value]) -> dict[Value, frozenset[Value]]:
    """The large products that each value is computed from, with no other product between."""
    found: dict[Value, frozenset[Value]] = {}
    for value in graph:
        if value.op in _PRODUCTS:
            if value in large:
                found[value] = frozenset([value])
        elif behind := [found[x] for x in value.inputs if x in found]:
            found[value] = frozenset().union(*behind) if len(behind) > 1 else behind[0]
    return found


def _stages(graph: Graph, tiled: Set[Value], read: Set[Value]) -> dict[Value, int]:
    """For each value, a bit for each exit reading `read` that it is, or is computed from."""
    stages: dict[Value, int] = {}
    bit = 1
    for value in graph:
        stages[value] = functools.reduce(int.__or__, (stages[x] for x in value.inputs), 0)
        if value not in tiled and not read.isdisjoint(value.inputs):
            stages[value] |= bit
            bit <<= 1
    return stages
