"""Proving from a graph's constants that a mask hides keys."""

from __future__ import annotations

import functools
import math

import numpy as np

from trainmod.arrays import Array
from trainmod.ir import dims
from trainmod.ir import primitives as prims
from trainmod.ir.evaluate import evaluate
from trainmod.ir.graph import Graph
from trainmod.ir.value import BOOL, Value

# How many operations back from the scores to look for a mask.
_DEEPEST = 24


class Masks:
    """Proves from the graph's constants which columns of a matrix hold one number."""

    def __init__(self, graph: Graph) -> None:
        self._constant: set[Value] = set()
        for value in graph:
            is_derived = bool(value.inputs) and self._constant.issuperset(value.inputs)
            sizes = value.shape, tuple(value.attrs.values())
            if value.op is prims.CONSTANT or (is_derived and not dims.symbols_in(sizes)):
                self._constant.add(value)
        self._filled = functools.cache(self._filled_columns)

    def visible_keys(self, scores: Value, queries: int | None = None) -> int | None:
        """How many keys the first `queries`, or all, may score above -inf; None if every key."""
        if scores.rank < 2 or not dims.is_static(*scores.shape[-2:]):
            return None
        rows, columns = scores.shape[-2:]
        hidden = self._filled(scores, -math.inf, range(queries or rows), 0)
        length = int(np.flatnonzero(~np.broadcast_to(hidden, columns)).max(initial=0)) + 1
        return length if length < columns else None

    def _filled_columns(self, x: Value, number: float, rows: range, depth: int) -> Array:
        """For each column, or for all at once: whether it is surely `number` in all of `rows`."""
        if depth > _DEEPEST:
            return np.zeros(1, bool)
        if x.rank < 2 or x.shape[-2] == 1:
            rows = range(1)
        if x.op is prims.CONSTANT or (x in self._constant and x.dtype == BOOL):
            part = np.atleast_2d(evaluate([x])[0])[..., rows.start : rows.stop, :]
            return np.asarray((part == number).all(tuple(range(part.ndim - 1))))

        def filled(operand: Value, wanted: float = number) -> Array:
            return self._filled(operand, wanted, rows, depth + 1)

        match x:
            case Value(prims.ADD, [a, b]) if number == -math.inf:
                return filled(a) | filled(b)
            case Value(prims.AND, [a, b]) if x.dtype == BOOL:
                return filled(a) & filled(b) if number else filled(a) | filled(b)
            case Value(prims.OR, [a, b]) if x.dtype == BOOL:
                return filled(a) | filled(b) if number else filled(a) & filled(b)
            case Value(prims.NOT, [a]):
                return filled(a, not number)
            case Value(prims.WHERE, [condition, a, b]):
                is_a, is_b = filled(condition, True), filled(condition, False)
                return (filled(a) | is_b) & (filled(b) | is_a)
            case Value(prims.EXPAND, [a]):
                return filled(a)
            case Value(prims.RESHAPE, [a]) if _matrix(a) == _matrix(x):
                return filled(a)
            case Value(prims.SLICE, [a], {"axis": axis}) if axis < x.rank - 2:
                return filled(a)
            case Value(prims.SLICE, [a], {"axis": axis, "start": int(start), "step": 1}):
                if axis == x.rank - 2:
                    moved = range(start + rows.start, start + rows.stop)
                    return self._filled(a, number, moved, depth + 1)
        return np.zeros(1, bool)


def _matrix(x: Value) -> dims.Shape:
    return (1, 1, *x.shape)[-2:]
