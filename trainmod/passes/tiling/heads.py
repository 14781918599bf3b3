"""A softmax over a wide head's classes, in a form that can be cut along them.

Cutting the tokens instead would read the whole head, and decode a quantised one, for each tile.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence, Set
from typing import NamedTuple

import numpy as np

from trainmod.ir import ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.primitive import FLOAT, FLOATS, OPTIONAL, Primitive, TensorType, Typed
from trainmod.ir.value import Value

_LOWEST = float(np.finfo(np.float32).min)


def _statistics(x: Typed, *head: Typed) -> TensorType:
    return TensorType((*x.shape[:-1], 2 + sum(matrix.shape[1] for matrix in head)), FLOAT)


# The `Statistics` of logits, and perhaps of a head, side by side on the last axis.
STATISTICS = Primitive("softmax_statistics", [FLOATS] * 2, [], _statistics, None, OPTIONAL)


class Statistics(NamedTuple):
    """Of each row of logits `x`, with `weights = exp(x - maximum)`."""

    maximum: Value
    # The sum of the weights.
    total: Value
    # weights @ head
    mixture: Value | None

    @staticmethod
    def of(operands: Sequence[Value], earlier: Statistics | None = None) -> Statistics:
        """Those of the logits and the head, if any, together with the `earlier` classes."""
        x, *head = operands
        # A tile may hold only classes that are masked with -inf, and must then add 0, not NaN.
        least = _LOWEST if earlier is None else earlier.maximum
        maximum = ops.maximum(ops.reduce(prims.AMAX, x, [-1]), least)
        weights = ops.exp(x - maximum)
        total = ops.reduce(prims.SUM, weights, [-1])
        mixture = ops.matmul(weights, head[0]) if head else None
        if earlier is None:
            return Statistics(maximum, total, mixture)
        decay = ops.exp(earlier.maximum - maximum)
        if earlier.mixture is not None:
            mixture = earlier.mixture * decay + mixture
        return Statistics(maximum, earlier.total * decay + total, mixture)

    @staticmethod
    def unpack(packed: Value) -> Statistics:
        width = packed.shape[-1] - 2
        mixture = ops.slice_(packed, -1, 2, width) if width != 0 else None
        return Statistics(ops.slice_(packed, -1, 0, 1), ops.slice_(packed, -1, 1, 1), mixture)

    def values(self) -> list[Value]:
        return [x for x in self if x is not None]

    def pack(self) -> Value:
        return ops.concat(self.values(), -1)


def separate_statistics(graph: Graph, large: Set[Value]) -> Graph:
    """Write each softmax of a head's `large` logits as element-wise work and `STATISTICS`."""
    logits, uses = _logits(graph, large), graph.uses()
    gradients = {
        value: found
        for value in graph
        if (found := _loss_gradient(value, uses)) and found.log_softmax in logits
    }
    heads = {found.log_softmax: value.inputs[1] for value, found in gradients.items()}
    # For each old log-softmax, its new logits and their statistics.
    parts: dict[Value, tuple[Value, Statistics]] = {}

    def rule(new: Value, old: Value) -> Value | None:
        match new:
            case Value(prims.SOFTMAX | prims.LOG_SOFTMAX, [x]) if old in logits:
                head = [heads[old]] if old in heads else []
                statistics = Statistics.unpack(Value(STATISTICS, [x, *head]))
                if new.op is prims.SOFTMAX:
                    return ops.exp(x - statistics.maximum) / statistics.total
                parts[old] = x, statistics
                return _log_softmax(x, statistics)
            case Value(prims.GATHER, [_, index], {"axis": axis}) if old.inputs[0] in parts:
                x, statistics = parts[old.inputs[0]]
                if axis == x.rank - 1:  # picking first saves a pass over the classes
                    return _log_softmax(ops.gather(x, index, axis), statistics)
            case Value(prims.MATMUL, [gradient, head]) if old in gradients:
                log_softmax, moves = gradients[old]
                if heads[log_softmax] is head:
                    return _times_head(gradient, moves, head, parts[log_softmax][1])
        return None

    return graph.rewrite(rule) if logits else graph


def _logits(graph: Graph, large: Set[Value]) -> set[Value]:
    """The `large` products with a weight, and the large values that are computed from them."""
    from_batch = graph.dependents(prims.INPUT)
    logits: set[Value] = set()
    for value in filter(large.__contains__, graph):
        if value.op is prims.MATMUL:
            if value.rank == 2 and not from_batch.issuperset(value.inputs):
                logits.add(value)
        elif not logits.isdisjoint(value.inputs):
            logits.add(value)
    return logits


def _log_softmax(x: Value, statistics: Statistics) -> Value:
    return x - statistics.maximum - ops.log(statistics.total)


class _LossGradient(NamedTuple):
    """A cross-entropy's gradient, after some `moves` that treat all classes alike."""

    log_softmax: Value
    moves: int


def _loss_gradient(value: Value, uses: Counter[Value]) -> _LossGradient | None:
    """The left operand, if `value` is such a gradient's only use, a product with a plain head."""
    if value.op is not prims.MATMUL or value["transpose_a"] or value["transpose_b"]:
        return None
    (x, head), moves = value.inputs, 0
    while uses[x] == 1 and _is_move(x):
        x, moves = x.inputs[0], moves + 1
    match x:
        case Value(
            prims.SCATTER,
            [
                Value(prims.MUL, [Value(prims.EXP, [Value(prims.LOG_SOFTMAX) as y]), factor]),
                Value(shape=(rows, 1)),
                _,
            ],
            {"axis": 1, "add": True},
        ) if uses[x] == 1 and y.shape == x.shape and factor.shape == (rows, 1):
            return None if head.inputs or head.rank != 2 else _LossGradient(y, moves)
    return None


def _is_move(value: Value) -> bool:
    """Whether `value` only regroups or scales its operand's rows, or adds rows of zeros."""
    match value:
        case Value(prims.RESHAPE, [x]):
            return x.shape[-1:] == value.shape[-1:]
        case Value(prims.PAD, _, {"pads": (*_, (0, 0)), "value": 0}):
            return True
        case Value(prims.MUL | prims.DIV, [x, Value(scalar=float())]):
            return x.shape == value.shape
    return False


def _times_head(gradient: Value, moves: int, head: Value, statistics: Statistics) -> Value:
    """`gradient @ head`: a mixture of the head's rows and the labels', so it needs no pass."""
    if moves:
        x = _times_head(gradient.inputs[0], moves - 1, head, statistics)
        if gradient.op is prims.RESHAPE:
            return ops.reshape(x, (*gradient.shape[:-1], head.shape[1]))
        return gradient.with_inputs([x, *gradient.inputs[1:]])
    dense, labels, source = gradient.inputs
    rows = ops.take(head, ops.reshape(labels, (-1,)), 0)
    return dense.inputs[1] / statistics.total * statistics.mixture + source * rows


def expand_statistics(graph: Graph) -> Graph:
    """Write the `STATISTICS` that are not cut along their classes in the IR's own primitives."""

    def rule(value: Value) -> Value | None:
        return Statistics.of(value.inputs).pack() if value.op is STATISTICS else None

    return graph.replace(rule)
