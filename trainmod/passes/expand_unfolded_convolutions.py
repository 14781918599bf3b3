"""A runtime's convolution needs constant weights, and one that others read too may not fold."""

from __future__ import annotations

import numpy as np

from trainmod.ir import ops
from trainmod.ir import primitives as prims
from trainmod.ir.convolution import direct
from trainmod.ir.graph import Graph
from trainmod.ir.value import Value
from trainmod.passes.checked import graph_pass
from trainmod.passes.convolution_forms import windows_of


@graph_pass()
def expand_unfolded_convolutions(graph: Graph) -> Graph:
    """Expand each frozen convolution whose weights did not fold into constants."""

    def rule(value: Value) -> Value | None:
        if value.op is not prims.CONV:
            return None
        x, *weights = value.inputs
        weights = [_as_constant(weight) for weight in weights]
        if all(weight.op is prims.CONSTANT for weight in weights):
            return value.with_inputs([x, *weights])
        last = value["channels_last"]
        x, weight = (ops.move_axis(v, -1, 1) if last else v for v in value.inputs[:2])
        y = direct.forward(x, weight, windows_of(value), value["groups"])
        y = y + ops.along(weights[1], 1, 4) if weights[1:] else y
        return ops.move_axis(y, 1, -1) if last else y

    return graph.replace(rule)


def _as_constant(x: Value) -> Value:
    """Write out a tensor of one repeated number, such as a new bias, which folding does not."""
    return x if x.scalar is None else ops.constant(np.full(x.shape, x.scalar, x.dtype))
