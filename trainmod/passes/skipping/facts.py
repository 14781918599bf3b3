"""Where each value may be other than zero, and which of its entries any result depends on.

Both hold for finite values, since they take zero times anything to be zero.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from trainmod.ir import primitives as prims
from trainmod.ir.dims import Dim
from trainmod.ir.graph import Graph
from trainmod.ir.value import FLOAT, Value
from trainmod.passes.skipping.masks import Axes, Cover, moved
from trainmod.passes.skipping.sources import Sources

# The entries that are in every one of these covers. With none, that is all of them.
Entries: TypeAlias = tuple[Cover, ...]

_NOWHERE: Entries = (frozenset(),)
_MOST_COVERS = 6
_MOST_MASKS = 5
_ALONG_ONE_AXIS = (
    prims.SLICE,
    prims.CONCAT,
    prims.GATHER,
    prims.SCATTER,
    prims.ARGMAX,
    prims.CUMSUM,
)
# Zero wherever the first operand is.
_KEEP_ZEROS = (
    prims.NEG,
    prims.DIV,
    prims.SUM,
    prims.MEAN,
    prims.RESHAPE,
    prims.EXPAND,
    prims.TRANSPOSE,
    prims.SLICE,
    prims.GATHER,
)


class Facts:
    """The `nonzero` and the `needed` entries of each value of a graph."""

    def __init__(self, graph: Graph, sources: Sources) -> None:
        self._sources, self.plain = sources, sources.plain
        self.nonzero: dict[Value, Entries] = {}
        for value in graph:
            is_float = value.dtype == FLOAT and 0 not in value.shape
            self.nonzero[value] = self._nonzero(value) if is_float else ()
        self.needed: dict[Value, Entries] = dict.fromkeys(graph.results, ())
        for value in reversed(graph.schedule):
            for position, x in enumerate(value.inputs):
                if self.needed.get(x) != ():
                    is_open = x not in sources.plain and 0 not in (*x.shape, *value.shape)
                    read = self._read(value, position) if is_open else ()
                    self.needed[x] = _either(self.needed.get(x, _NOWHERE), read)

    def _nonzero_in(self, value: Value, position: int) -> Entries:
        """The entries of `value` that may read something other than zero from an operand."""
        return _to_result(self.nonzero[value.inputs[position]], value, position)

    def _nonzero(self, value: Value) -> Entries:
        of = functools.partial(self._nonzero_in, value)
        sources, shape = self._sources, value.shape
        match value:
            case Value(scalar=0):
                return _NOWHERE
            case Value(op) if op in _KEEP_ZEROS:
                return of(0)
            case Value(prims.CAST):
                return _both([sources.nonzero(value)])
            case Value(prims.MUL | prims.MATMUL):
                return _both(of(0), of(1))
            case Value(prims.ADD | prims.SUB | prims.CONCAT, inputs):
                entries = _NOWHERE
                for position in range(len(inputs)):
                    entries = _either(entries, of(position))
                return entries
            case Value(prims.WHERE, [condition, _, _]):
                a = _both(of(1), [sources.where(condition, shape, is_true=True)])
                return _either(a, _both(of(2), [sources.where(condition, shape, is_true=False)]))
            case Value(prims.SOFTMAX, [scores]):
                return _both([sources.seen_keys(scores)])
            case Value(prims.SCATTER | prims.ADD_ROWS, [_, index, _]):
                picked = sources.picked(shape, value.attrs.get("axis", 0), index)
                return _either(of(0), _both(of(2), [picked]))
            case Value(prims.TAKE, [Value(prims.PAD, [x], {"value": 0}) as table, index]):
                axis = value["axis"]
                if table["pads"][axis][0] == 0:  # as in a lookup's gradient
                    return _both([sources.below(shape, axis, index, x.shape[axis])])
            case Value(prims.PAD, [x], {"pads": pads, "value": 0}):
                axes = [axis for axis, pair in enumerate(pads) if pair != (0, 0)]
                within = self._within(self.nonzero[x], x, value, axes[0], pads[axes[0]][0])
                return _both(of(0), within if len(axes) == 1 else ())
        return ()

    def _read(self, value: Value, position: int) -> Entries:
        """The entries of an operand that the needed ones of `value` depend on."""
        sources, x, needed = self._sources, value.inputs[position], self.needed[value]
        more: Iterable[Cover | None] = ()
        match value:
            case Value(op) if op is prims.MUL or (op is prims.DIV and position):
                needed = _both(needed, self._nonzero_in(value, 1 - position))
            case Value(prims.WHERE) if not position:
                either = _either(self._nonzero_in(value, 1), self._nonzero_in(value, 2))
                needed = _both(needed, either)
            case Value(prims.WHERE, [condition, _, _]):
                chosen = sources.where(condition, value.shape, is_true=position == 1)
                needed = _both(needed, [chosen])
            case Value(prims.MATMUL):
                factor = value.inputs[1 - position]
                shared = _inner_axes(value, 1 - position)
                more = (moved(c, factor.shape, x.shape, shared) for c in self.nonzero[factor])
            case Value(prims.SOFTMAX):
                more = self.nonzero[value]
            case Value(prims.SLICE, _, {"axis": axis, "start": start, "step": 1}):
                more = self._within(needed, value, x, axis, start)
            case Value(prims.TAKE | prims.GATHER, [_, index], {"axis": axis}) if not position:
                more = [sources.picked(x.shape, axis, index)]
        return _both(_to_operand(needed, value, position), more)

    def _within(
        self, entries: Entries, part: Value, whole: Value, axis: int, start: Dim
    ) -> Iterator[Cover | None]:
        """These entries of `part`, as entries of `whole`, which has it from `start` on."""
        for cover in entries:
            yield self._sources.padded(cover, part.shape, whole.shape, axis, start)
        yield self._sources.run(whole.shape, axis, start, part.shape[axis])


def parallel_axes(value: Value, position: int) -> Axes:
    """For each axis of an operand, the axis of `value` whose entries read only their own on it."""
    rank = value.inputs[position].rank

    def all_but(*mixed: int) -> Axes:
        return tuple(None if axis in mixed else axis for axis in range(rank))

    match value:
        case Value(op) if op in prims.ELEMENTWISE or op is prims.EXPAND:
            return tuple(range(value.rank - rank, value.rank))
        case Value(op, _, {"axes": axes}) if op in prims.REDUCTIONS:
            return all_but(*axes)
        case Value(op, _, {"axis": axis}) if op in _ALONG_ONE_AXIS:
            return all_but(axis)
        case Value(prims.SOFTMAX | prims.LOG_SOFTMAX):
            return all_but(rank - 1)
        case Value(prims.PAD, _, {"pads": pads}):
            return all_but(*(axis for axis in range(rank) if pads[axis] != (0, 0)))
        case Value(prims.TRANSPOSE, _, {"perm": perm}):
            return tuple(map(perm.index, range(rank)))
        case Value(prims.MATMUL):
            inner, outer = inner_axis(value, position), rank - 2 + position
            return (
                *range(rank - 2),
                *(None if i == inner else outer for i in (rank - 2, rank - 1)),
            )
    return (None,) * rank


def inner_axis(product: Value, position: int) -> int:
    is_last = product["transpose_b"] if position else not product["transpose_a"]
    return product.rank - 1 if is_last else product.rank - 2


def _inner_axes(product: Value, position: int) -> Axes:
    """For each axis of one factor, the axis of the other that has the same index."""
    own, other, rank = (
        inner_axis(product, position),
        inner_axis(product, 1 - position),
        product.rank,
    )
    return (*range(rank - 2), *(other if axis == own else None for axis in (rank - 2, rank - 1)))


def _to_result(entries: Entries, value: Value, position: int) -> Entries:
    if not entries or value.op is prims.RESHAPE:
        return entries
    old, axes = value.inputs[position].shape, parallel_axes(value, position)
    return _both(moved(cover, old, value.shape, axes) for cover in entries)


def _to_operand(entries: Entries, value: Value, position: int) -> Entries:
    if not entries or value.op is prims.RESHAPE:
        return entries
    new, forward = value.inputs[position].shape, parallel_axes(value, position)
    axes = tuple(forward.index(axis) if axis in forward else None for axis in range(value.rank))
    return _both(moved(cover, value.shape, new, axes) for cover in entries)


def _both(*parts: Iterable[Cover | None]) -> Entries:
    """The entries that are in all of these covers. To forget one only makes them more."""
    covers = [*dict.fromkeys(cover for part in parts for cover in part if cover is not None)]
    least = [a for a in covers if len(a) <= _MOST_MASKS and not any(b < a for b in covers)]
    return tuple(least[:_MOST_COVERS])


def _either(a: Entries, b: Entries) -> Entries:
    return a if a == b else _both(x | y for x in a for y in b)
