"""Add up many numbers in stages. The runtimes keep one running float32 total, which drifts."""

from __future__ import annotations

import math

from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.primitive import Primitive
from trainmod.ir.value import FLOAT, Value
from trainmod.passes.checked import graph_pass

_LONGEST_RUN = 8192
_SHORTEST_RUN = 64


@graph_pass()
def stage_long_sums(graph: Graph) -> Graph:
    """Split each long float sum or mean into one over blocks, and one over their results."""

    def rule(value: Value) -> Value | None:
        match value:
            case Value(prims.SUM | prims.MEAN, [x], {"axes": axes}) if value.dtype == FLOAT:
                return ops.reshape(_staged(value.op, x, axes), value.shape)
        return None

    return graph.replace(rule)


def _staged(op: Primitive, x: Value, axes: tuple[int, ...]) -> Value:
    lengths = [dims.example_of(x.shape[axis]) for axis in axes]
    if math.prod(lengths) <= _LONGEST_RUN:
        return ops.reduce(op, x, axes)
    if len(axes) > 1:
        splits = [n for n in range(1, len(axes)) if math.prod(lengths[n:]) >= _SHORTEST_RUN]
        outer = max(splits, default=1)
        return _staged(op, _staged(op, x, axes[outer:]), axes[:outer])
    axis, size = axes[0], x.shape[axes[0]]
    divisors = (n for n in range(math.isqrt(lengths[0]), 1, -1) if dims.divides(n, size))
    if (blocks := next(divisors, None)) is None:
        return ops.reduce(op, x, axes)
    split = (*x.shape[:axis], blocks, dims.floor_div(size, blocks), *x.shape[axis + 1 :])
    return ops.reduce(op, ops.reduce(op, ops.reshape(x, split), [axis + 1]), [axis])
