"""Shut a ReLU's gradient by a product, where `finite_gradients` finds that safe."""

from __future__ import annotations

import math

from trainmod.ir import ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.pooling import is_positive
from trainmod.ir.value import FLOAT, Value
from trainmod.passes.checked import graph_pass
from trainmod.passes.finite_gradients import finite_gradients
from trainmod.passes.target import Target


@graph_pass()
def multiply_by_masks(graph: Graph, target: Target) -> Graph:
    """Rewrite `where(shut, 0, gradient)` as `gradient * mask`, for a ReLU or a ReLU6."""
    if not any(x.op is prims.WHERE and _open_range(x.inputs[0]) for x in graph):
        return graph
    finite = finite_gradients(graph)

    def rule(new: Value, old: Value) -> Value | None:
        if new.op is not prims.WHERE or old not in finite:
            return None
        shut, _, gradient = new.inputs
        if (found := _open_range(shut)) is None:
            return None
        x, high = found
        if target.slow_comparisons:
            return gradient * is_positive(x if high == math.inf else x * (high - x))
        return gradient * ops.cast(x > 0.0 if high == math.inf else (x > 0.0) & (x < high), FLOAT)

    return graph.rewrite(rule)


def _open_range(shut: Value) -> tuple[Value, float] | None:
    """`x` and `high`, if `shut` is false just where `0 < x < high`."""
    match shut:
        case Value(prims.LE, [x, Value(scalar=0)]) if x.dtype == FLOAT:
            return x, math.inf
        case Value(
            prims.OR,
            [Value(prims.LE, [x, Value(scalar=0)]), Value(prims.LE, [Value(scalar=high), same])],
        ) if x is same and x.dtype == FLOAT and high is not None and 1 <= high < math.inf:
            return x, high
    return None
