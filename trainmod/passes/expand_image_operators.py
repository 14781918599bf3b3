"""Expand trained convolutions and max pools, and leave frozen ones to the runtime's kernels.

A runtime packs a convolution's weight once, so it would never see an update. Expanded, the forward
pass also shares its windows with the backward pass.
"""

from __future__ import annotations

import numpy as np

from trainmod.ir import ops, pooling
from trainmod.ir import primitives as prims
from trainmod.ir.convolution import direct
from trainmod.ir.graph import Graph
from trainmod.ir.value import Value
from trainmod.ir.windows import Windows
from trainmod.passes.checked import graph_pass


@graph_pass(removes=[prims.MAX_POOL_GRADIENT])
def expand_image_operators(graph: Graph) -> Graph:
    """Write each trained convolution, max pool and its gradient as gathers and products.

    Constants must be folded already, so that a frozen weight is a constant.
    """
    trained = graph.dependents(prims.STATE)

    def rule(new: Value, old: Value) -> Value | None:
        match new:
            case Value(prims.CONV, [x, *weights]):
                weights = [_as_constant(weight) for weight in weights]
                is_frozen = all(weight.op is prims.CONSTANT for weight in weights)
                return new.with_inputs([x, *weights]) if is_frozen else _expand(new)
            case Value(prims.MAX_POOL) if old in trained:
                return _expand(new)
            case Value(prims.MAX_POOL_GRADIENT, [gradient, x], window):
                windows = Windows(x.shape[2:], gradient.shape[2:], **window)
                return pooling.maximum_gradient(gradient, x, windows, pooling.exactly)
        return None

    return graph.rewrite(rule)


def _as_constant(x: Value) -> Value:
    """Write out a tensor of one repeated number, such as a new bias, which folding does not."""
    return x if x.scalar is None else ops.constant(np.full(x.shape, x.scalar, x.dtype))


def _expand(value: Value) -> Value:
    channels_last = value["channels_last"]
    x, *weights = (
        ops.move_axis(v, -1, 1) if channels_last and v.rank == 4 else v for v in value.inputs
    )
    windows = Windows(
        image=x.shape[2:],
        places=value["places"],
        kernel=weights[0].shape[2:] if weights else value["kernel"],
        stride=value["stride"],
        padding=tuple(before for before, _ in value["padding"]),
        dilation=value["dilation"],
    )
    if weights:
        weight, *bias = weights
        y = direct.forward(x, weight, windows, value["groups"])
        y = y + ops.along(bias[0], 1, 4) if bias else y
    else:
        y = pooling.maximum(x, windows)
    return ops.move_axis(y, 1, -1) if channels_last else y
