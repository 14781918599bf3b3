"""Skip the keys that a constant mask hides from a whole tile of queries, as a causal one does.

Their weights are exactly zero. So this is exact, except that a NaN or an infinity in a hidden key
or value no longer reaches the queries that cannot see it.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import Value
from trainmod.passes.tiling import parallel, partial
from trainmod.passes.tiling.masks import Masks
from trainmod.passes.tiling.splits import Split, Tile, reshaped


class _Prefix(NamedTuple):
    """A tensor that is `start` and then zeros, along `axis`."""

    start: Value
    axis: int

    @property
    def length(self) -> int:
        return int(self.start.shape[self.axis])

    def padded(self, length: dims.Dim) -> Value:
        return ops.pad_axis(self.start, self.axis, 0, length - self.length)


def skip_hidden_keys(graph: Graph) -> Graph:
    """Compute each softmax, and what follows from it, only up to the last key that may be seen."""
    return graph.rewrite(_Narrower(Masks(graph)).rule)


class _Narrower:
    def __init__(self, masks: Masks) -> None:
        self._masks = masks
        self._prefixes: dict[Value, _Prefix] = {}
        self._scores = functools.cache(self._first_scores)

    def rule(self, new: Value, old: Value) -> Value | None:
        found: _Prefix | Value | None = None
        if new.op is prims.SOFTMAX and (length := self._masks.visible_keys(old.inputs[0])):
            last = new.rank - 1
            found = _Prefix(ops.softmax(self._scores(new.inputs[0], last, length)), last)
        elif any(x in self._prefixes for x in new.inputs):
            found = self._without_zeros(new)
        if not isinstance(found, _Prefix):
            return found
        # Only a reader that has no use for the prefix keeps this in the graph.
        padded = found.padded(new.shape[found.axis])
        self._prefixes[padded] = found
        return padded

    def _without_zeros(self, value: Value) -> _Prefix | Value | None:
        """`value`, some of whose operands end in zeros, with no work done on those."""
        position, x = next((i, x) for i, x in enumerate(value.inputs) if x in self._prefixes)
        axis, length = self._prefixes[x].axis, self._prefixes[x].length
        match value:
            case Value(prims.SUM, _, {"axes": axes}) if axis in axes:
                return value.with_inputs([self._prefixes[x].start])
            case Value(prims.MATMUL, [a, b]) if axis >= value.rank - 2:
                inner = partial.inner_axes(value)
                if axis == inner[position]:
                    a, b = self._first(a, inner[0], length), self._first(b, inner[1], length)
                    return value.with_inputs([a, b])
                axis = value.rank - 2 + position
            case Value(prims.RESHAPE):
                split = reshaped(_along(x, axis), x.shape, value.shape)
                if split is None or not split.is_plain:
                    return None
                axis = split.axis
            case Value(prims.ADD | prims.SUB, inputs):
                both = [self._prefixes[y] for y in inputs if y in self._prefixes]
                if [y.axis for y in both] != [axis, axis] or inputs[0].shape != inputs[1].shape:
                    return None
                length = max(y.length for y in both)
            case _ if not _keeps_zeros(value, x):
                return None
        start = self._computed(value, axis, length)
        return None if start is None else _Prefix(start, axis)

    def _computed(self, value: Value, axis: int, length: int) -> Value | None:
        """The first `length` entries of `value` along `axis`, from those of its operands."""
        split = _along(value, axis)
        operands = parallel.operands(value, split)
        if operands is None or not all(s is None or s.is_plain for _, s in operands):
            return None
        inputs = []
        for x, part in operands:
            # The keys and a smaller mask are read by other tiles too, so they exist whole.
            is_scores = value.op is not prims.MATMUL and dims.numel(x.shape) == dims.numel(
                value.shape
            )
            first = self._scores if is_scores else self._first
            inputs.append(x if part is None else first(x, part.axis, length))
        return parallel.compute(value, split, Tile(0, length, 0), inputs)

    def _first_scores(self, x: Value, axis: int, length: int) -> Value:
        """`_first`, but computing no more of `x` than that, if it is worked out from scores."""
        is_cheap = x.op in prims.ELEMENTWISE or x.op in (prims.RESHAPE, prims.MATMUL)
        start = self._computed(x, axis, length) if is_cheap else None
        return self._first(x, axis, length) if start is None else start

    def _first(self, x: Value, axis: int, length: int) -> Value:
        """The first `length` entries of `x` along `axis`."""
        prefix = self._prefixes.get(x)
        if prefix is not None and prefix.axis == axis and prefix.length <= length:
            return prefix.padded(length)
        return ops.slice_(x, axis, 0, length)


def _keeps_zeros(value: Value, x: Value) -> bool:
    """Whether `value` is zero wherever its operand `x` is."""
    match value:
        case Value(prims.MUL) | Value(prims.DIV, [_, Value(scalar=float())]):
            return x.shape == value.shape
        case Value(prims.WHERE, [_, a, b]):
            return x.shape == value.shape and 0 in (a.scalar, b.scalar)
    return value.op is prims.SUM


def _along(x: Value, axis: int) -> Split:
    return Split(axis, 1, x.shape[axis], 1)
