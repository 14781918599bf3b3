"""A softmax over a wide head's classes, in a form that can be cut along them.

Cutting the tokens instead would read the whole head, and decode a quantised one, for each tile.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from trainmod.ir import ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.primitive import FLOAT, FLOATS, Primitive, TensorType
from trainmod.ir.value import Value
from trainmod.passes.tiling.splits import Sizes

_LOWEST = float(np.finfo(np.float32).min)

# Along the last axis, two numbers: the maximum, and the sum of exp(x - maximum).
NORMALISER = Primitive(
    "normaliser", [FLOATS], [], lambda x: TensorType((*x.shape[:-1], 2), FLOAT), None
)


def separate_normalisers(graph: Graph, sizes: Sizes, limit: int) -> Graph:
    """Write each large softmax of a head's logits as element-wise work and a `NORMALISER`."""
    from_batch = graph.dependents(prims.INPUT)
    logits: set[Value] = set()
    for value in (x for x in graph if sizes.nbytes(x) > limit):
        if value.op is prims.MATMUL:
            if value.rank == 2 and not from_batch.issuperset(value.inputs):
                logits.add(value)
        elif not logits.isdisjoint(value.inputs):
            logits.add(value)
    shifts: dict[Value, Value] = {}

    def rule(new: Value, old: Value) -> Value | None:
        match new:
            case Value(prims.SOFTMAX | prims.LOG_SOFTMAX, [x]) if old in logits:
                maximum, total = _pair(Value(NORMALISER, [x]))
                if new.op is prims.SOFTMAX:
                    return ops.exp(x - maximum) / total
                result = x - maximum - ops.log(total)
                shifts[result] = x
                return result
            case Value(prims.GATHER, [x, index], {"axis": axis}):
                return _gather_first(x, index, axis, shifts)
        return None

    return graph.rewrite(rule) if logits else graph


def _gather_first(x: Value, index: Value, axis: int, shifts: dict[Value, Value]) -> Value | None:
    """Pick logits before normalising them, so that a loss takes one pass over the classes."""
    if x not in shifts or axis != x.rank - 1:
        return None
    shifted, log_total = x.inputs
    return ops.gather(shifts[x], index, axis) - shifted.inputs[1] - log_total


def merge_normalisers(parts: Sequence[Value]) -> Value:
    """The normaliser of a tensor, from those of its tiles."""
    maxima, totals = _pair(ops.concat(parts, -1))
    maximum = ops.reduce(prims.AMAX, maxima, [-1])
    total = ops.reduce(prims.SUM, totals * ops.exp(maxima - maximum), [-1])
    return ops.concat([maximum, total], -1)


def expand_normalisers(graph: Graph) -> Graph:
    """Write each `NORMALISER` in the IR's own primitives."""

    def rule(value: Value) -> Value | None:
        if value.op is not NORMALISER:
            return None
        (x,) = value.inputs
        # A tile may hold only classes that are masked with -inf, and must then add 0, not NaN.
        maximum = ops.maximum(ops.reduce(prims.AMAX, x, [-1]), _LOWEST)
        return ops.concat([maximum, ops.reduce(prims.SUM, ops.exp(x - maximum), [-1])], -1)

    return graph.replace(rule)


def _pair(normalisers: Value) -> tuple[Value, Value]:
    count = normalisers.shape[-1] // 2
    return ops.slice_(normalisers, -1, 0, count, 2), ops.slice_(normalisers, -1, 1, count, 2)
