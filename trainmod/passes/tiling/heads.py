"""A softmax over a wide head's classes, in a form that can be cut along them.

Cutting the tokens instead would read the whole head, and decode a quantised one, for each tile.
"""

from __future__ import annotations

from collections.abc import Set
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
    def of(x: Value, head: Value | None = None, earlier: Statistics | None = None) -> Statistics:
        """Those of `x`, together with the `earlier` classes."""
        # A tile may hold only classes that are masked with -inf, and must then add 0, not NaN.
        least = _LOWEST if earlier is None else earlier.maximum
        maximum = ops.maximum(ops.reduce(prims.AMAX, x, [-1]), least)
        weights = ops.exp(x - maximum)
        total = ops.reduce(prims.SUM, weights, [-1])
        mixture = None if head is None else ops.matmul(weights, head)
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
    gradients: dict[Value, Value] = {}
    for value in graph:
        log_softmax = _loss_gradient(value)
        if log_softmax is not None and log_softmax in logits and uses[value.inputs[0]] == 1:
            gradients[value] = log_softmax
    heads = {log_softmax: x.inputs[1] for x, log_softmax in gradients.items()}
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
            case Value(prims.MATMUL, [scatter, head]) if old in gradients:
                dense, labels, source = scatter.inputs
                _, (_, total, mixture) = parts[gradients[old]]
                rows = ops.take(head, ops.reshape(labels, (-1,)), 0)
                if heads[gradients[old]] is head:
                    return dense.inputs[1] / total * mixture + source * rows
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


def _loss_gradient(value: Value) -> Value | None:
    """The log-softmax, if `value` is a cross-entropy's gradient times a head that is a leaf.

    That is a mixture of the head's rows plus the labels' rows, so it needs no pass of its own.
    """
    match value:
        case Value(
            prims.MATMUL,
            [Value(prims.SCATTER, [dense, Value(shape=(_, 1)), _], {"axis": 1, "add": True}), head],
            {"transpose_a": False, "transpose_b": False},
        ) if not head.inputs:
            match dense:
                case Value(prims.MUL, [Value(prims.EXP, [x]), Value(shape=(_, 1))]):
                    return x if x.op is prims.LOG_SOFTMAX and x.shape == dense.shape else None
    return None


def expand_statistics(graph: Graph) -> Graph:
    """Write the `STATISTICS` that are not cut along their classes in the IR's own primitives."""
    return graph.replace(lambda x: Statistics.of(*x.inputs).pack() if x.op is STATISTICS else None)
