"""Expand trained convolutions and max pools, and leave frozen ones to the runtime's kernels.

A runtime packs a convolution's weight once, so it would never see an update. Expanded, the forward
pass also shares its work with the backward pass.
"""

from __future__ import annotations

from trainmod.ir import ops, pooling
from trainmod.ir import primitives as prims
from trainmod.ir.convolution import direct
from trainmod.ir.convolution.gradients import INPUT_GRADIENT, WEIGHT_GRADIENT
from trainmod.ir.graph import Graph
from trainmod.ir.value import Value
from trainmod.ir.windows import Windows, as_one_image, lies_by_pixel
from trainmod.passes.checked import graph_pass, has_channels_first
from trainmod.passes.convolution_forms import Forms, windows_of
from trainmod.passes.finite_gradients import finite_gradients
from trainmod.passes.target import Target

_GRADIENTS = (prims.MAX_POOL_GRADIENT, INPUT_GRADIENT, WEIGHT_GRADIENT)
_IMAGE_OPERATORS = (prims.CONV, prims.MAX_POOL, *_GRADIENTS)


@graph_pass(requires=[has_channels_first], removes=_GRADIENTS)
def expand_image_operators(graph: Graph, target: Target) -> Graph:
    """Write each trained convolution, max pool and their gradients as gathers and products."""
    if not any(value.op in _IMAGE_OPERATORS for value in graph):
        return graph
    trained = graph.dependents(prims.STATE)
    varying = graph.dependents(prims.INPUT, prims.STATE, prims.SIZE, prims.ARANGE)
    finite = set() if target.has_budget else finite_gradients(graph)
    form_of = Forms(graph, varying, target).of

    def rule(new: Value, old: Value) -> Value | None:
        match new:
            case Value(prims.CONV, [x, weight]) if old.inputs[1] in varying:
                return form_of(old).forward(x, weight, windows_of(new), new["groups"])
            case Value(op, [gradient, weight], attrs) if op is INPUT_GRADIENT:
                if old.inputs[1] not in varying:
                    return direct.input_gradient(gradient, weight, **attrs, may_be_frozen=True)
                return form_of(old).input_gradient(gradient, weight, **attrs)
            case Value(op, [gradient, x], attrs) if op is WEIGHT_GRADIENT:
                return form_of(old).weight_gradient(gradient, x, **attrs)
            case Value(prims.MAX_POOL, [x]) if old in trained:
                source = as_one_image(x) if lies_by_pixel(x) else x
                return ops.reshape(pooling.maximum(source, windows_of(new)), new.shape)
            case Value(prims.MAX_POOL_GRADIENT, [gradient, x], window):
                windows = Windows(x.shape[2:], gradient.shape[2:], **window)
                divide = _divider(old, windows, target) if old in finite else pooling.exactly
                if lies_by_pixel(x):
                    gradient, x = as_one_image(gradient), as_one_image(x)
                return ops.reshape(
                    pooling.maximum_gradient(gradient, x, windows, divide), new.shape
                )
        return None

    return graph.rewrite(rule)


def _divider(spread: Value, windows: Windows, target: Target) -> pooling.Divider:
    """The quickest way to divide a max pool's gradient among its taps, if that is finite."""
    if not target.slow_comparisons:
        return pooling.by_comparison
    is_unmasked = spread.inputs[1].op is prims.CONV and not windows.sources().reads_padding
    return pooling.by_difference if is_unmasked else pooling.by_guarded_difference
