"""Expand trained convolutions and max pools, and leave frozen ones to the runtime's kernels.

A runtime packs a convolution's weight once, so it would never see an update. Expanded, the forward
pass also shares its work with the backward pass.
"""

from __future__ import annotations

import math
from collections.abc import Set

from trainmod.ir import dims, ops, pooling
from trainmod.ir import primitives as prims
from trainmod.ir.convolution import direct
from trainmod.ir.convolution.gradients import INPUT_GRADIENT, WEIGHT_GRADIENT
from trainmod.ir.graph import Graph
from trainmod.ir.value import Value
from trainmod.ir.windows import Windows, as_one_image, lies_by_pixel
from trainmod.passes.checked import graph_pass, has_channels_first
from trainmod.passes.convolution_forms import Forms, windows_of
from trainmod.passes.finite_gradients import finite_gradients

# From this many entries on, a product with a mask is worth the exactness that it gives up.
_LARGE = 1 << 14


@graph_pass(
    requires=[has_channels_first],
    removes=[prims.MAX_POOL_GRADIENT, INPUT_GRADIENT, WEIGHT_GRADIENT],
)
def expand_image_operators(graph: Graph, small_products: bool = False) -> Graph:
    """Write each trained convolution, max pool and their gradients as gathers and products.

    `small_products` is whether the runtime is quick at a batch of many tiny matrix products.
    """
    trained = graph.dependents(prims.STATE)
    varying = graph.dependents(prims.INPUT, prims.STATE, prims.SIZE, prims.ARANGE)
    finite = {x for x in finite_gradients(graph, varying) if _is_large_image(x)}
    form_of = Forms(graph, varying, small_products=small_products).of

    def rule(new: Value, old: Value) -> Value | None:
        match new:
            case Value(prims.CONV, [x, weight]) if old.inputs[1] in varying:
                return form_of(old).forward(x, weight, windows_of(new), new["groups"])
            case Value(op, operands, attrs) if op is INPUT_GRADIENT:
                if old.inputs[1] not in varying:
                    return direct.input_gradient(*operands, **attrs, may_be_frozen=True)
                return form_of(old).input_gradient(*operands, **attrs)
            case Value(op, operands, attrs) if op is WEIGHT_GRADIENT:
                return form_of(old).weight_gradient(*operands, **attrs)
            case Value(prims.MAX_POOL, [x]) if old in trained:
                source = as_one_image(x) if lies_by_pixel(x) else x
                return ops.reshape(pooling.maximum(source, windows_of(new)), new.shape)
            case Value(prims.MAX_POOL_GRADIENT, [gradient, x], window):
                windows = Windows(x.shape[2:], gradient.shape[2:], **window)
                divide = _divider(old, windows, finite)
                if lies_by_pixel(x):
                    gradient, x = as_one_image(gradient), as_one_image(x)
                return ops.reshape(
                    pooling.maximum_gradient(gradient, x, windows, divide), new.shape
                )
            case Value(prims.WHERE, [shut, Value(scalar=0), gradient]) if old in finite:
                mask = _open_entries(shut)
                return None if mask is None else gradient * mask
        return None

    return graph.rewrite(rule)


def _is_large_image(x: Value) -> bool:
    return x.rank == 4 and dims.example_of(dims.numel(x.shape)) >= _LARGE


def _divider(spread: Value, windows: Windows, finite: Set[Value]) -> pooling.Divider:
    """The quickest way that is safe to divide a max pool's gradient among its taps."""
    if spread not in finite:
        return pooling.exactly
    is_unmasked = spread.inputs[1].op is prims.CONV and not windows.sources().reads_padding
    return pooling.by_product if is_unmasked else pooling.by_guarded_product


def _open_entries(shut: Value) -> Value | None:
    """1 where a ReLU or a ReLU6 passes its gradient, and 0 where it is `shut`."""
    match shut:
        case Value(prims.LE, [y, Value(scalar=0)]):
            return pooling.is_positive(y)
        case Value(
            prims.OR,
            [Value(prims.LE, [x, Value(scalar=0)]), Value(prims.LE, [Value(scalar=high), same])],
        ) if x is same and high is not None and 1 <= high < math.inf:
            return pooling.is_positive(x * (high - x))
    return None
