"""Joining the graphs of the two ways of a branch into one, which computes both and chooses."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Iterable, Sequence, Set

from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import walk
from trainmod.ir.loops import RESULT
from trainmod.ir.padding.axes import chosen, fitted
from trainmod.ir.value import INT, Value

Pair = tuple[Value, Value]


class Interner:
    """Gives one value for all that are computed alike. `done` holds those it has seen."""

    def __init__(self) -> None:
        self.done: dict[Value, Value] = {}
        self._by_key: dict[Hashable, Value] = {}

    def intern(self, roots: Iterable[Value]) -> None:
        for value in walk(roots):
            if value not in self.done:
                new = value.with_inputs([self.done[x] for x in value.inputs])
                self.done[value] = self._by_key.setdefault(_key(new), new)


def _key(value: Value) -> Hashable:
    if value.op is not prims.CONSTANT:
        return value.op, value.inputs, tuple(value.attrs.items())
    contents = value["name"] or hashlib.sha1(value["array"].tobytes()).digest()
    return value.shape, value.dtype, contents


def only_if(condition: Value, roots: Sequence[Value], shared: Set[Value]) -> dict[Value, Value]:
    """Each value under `roots`, made to fail only where `condition` holds, unless it is shared."""
    done: dict[Value, Value] = {}
    for value in walk(roots):
        inputs = [done[x] for x in value.inputs]
        if value.op is prims.CHECK and value not in shared:
            inputs[0] = ops.where(condition, inputs[0], 0)
        elif value.op is prims.TRUNC_DIV and value not in shared and not inputs[1].scalar:
            inputs[1] = ops.where(condition, inputs[1], 1)
        done[value] = value.with_inputs(inputs)
    return done


class Choice:
    """`where(condition, a, b)`, moved as early as it goes, so that later steps are done once.

    Else all of the backward pass before a branch would be computed for each way. `done` maps the
    values of the first way to what has taken their place.
    """

    def __init__(self, condition: Value) -> None:
        self._condition = condition
        self._merged: dict[Pair, Value] = {}
        self._paired: set[Value] = set()
        self.done: dict[Value, Value] = {}

    def result(self, a: Value, b: Value) -> Value:
        """For two results of one rank and type, whose sizes may differ."""
        (a, a_sizes), (b, b_sizes) = _untrimmed(a), _untrimmed(b)
        shape = tuple(map(dims.larger, a.shape, b.shape))
        axes = [i for i in range(a.rank) if i in a_sizes | b_sizes or a.shape[i] != b.shape[i]]
        result = self._between(fitted(a, shape), fitted(b, shape))
        for axis in axes:
            m = a_sizes.get(axis, ops.as_value(a.shape[axis], INT))
            n = b_sizes.get(axis, ops.as_value(b.shape[axis], INT))
            result = ops.trim(result, self._between(m, n), axis)
        return result

    def _between(self, *root: Value) -> Value:
        merged = self._merged
        pending: list[tuple[Pair, bool]] = [((root[0], root[1]), False)]
        while pending:
            (a, b), has_operands = pending.pop()
            if has_operands:
                operands = [merged[pair] for pair in zip(a.inputs, b.inputs, strict=True)]
                merged[a, b] = self.done[a] = a.with_inputs(operands)
            elif a is b:
                merged[a, b] = a
            elif (a, b) in merged:
                continue
            # Each value is paired once, so that the graph cannot grow with the square of its size.
            elif self._may_pair(a, b):
                self._paired.update((a, b))
                pending.append(((a, b), True))
                pending += [(pair, False) for pair in zip(a.inputs, b.inputs, strict=True)]
            else:
                merged[a, b] = chosen(self._condition, a, b)
        return merged[root[0], root[1]]

    def _may_pair(self, a: Value, b: Value) -> bool:
        if not _are_alike(a, b) or not self._paired.isdisjoint((a, b)):
            return False
        if a.op is not RESULT:
            return True
        # There is no choosing between two loops, only between their operands or their results.
        loops = a.inputs[0], b.inputs[0]
        return loops[0] is loops[1] or loops in self._merged or self._may_pair(*loops)


def _untrimmed(x: Value) -> tuple[Value, dict[int, Value]]:
    sizes = {}
    while x.op is prims.TRIM:
        sizes[x["axis"]], x = x.inputs[1], x.inputs[0]
    return x, sizes


def _are_alike(a: Value, b: Value) -> bool:
    """Whether one step can serve for both, on a choice between their operands."""
    if a.op is not b.op or not a.inputs or len(a.inputs) != len(b.inputs) or a.attrs != b.attrs:
        return False
    if a in b.inputs or b in a.inputs:  # one way has added a term
        return False
    return all(
        x is y
        or ((x.shape, x.dtype) == (y.shape, y.dtype) and not (_is_stored(x) or _is_stored(y)))
        for x, y in zip(a.inputs, b.inputs, strict=True)
    )


def _is_stored(x: Value) -> bool:
    """Whether `x` is a matrix of weights, of which a choice would make a copy at each step."""
    while x.op in (prims.RESHAPE, prims.TRANSPOSE, prims.CAST):
        x = x.inputs[0]
    return x.op in (prims.CONSTANT, prims.STATE) and x.rank > 1
