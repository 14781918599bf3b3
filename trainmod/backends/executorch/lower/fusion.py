"""Fuse a bias and a clamp into the product or convolution before them."""

from __future__ import annotations

from collections.abc import Sequence

from trainmod.backends.executorch.lower import own_primitives as own
from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import Value
from trainmod.passes.checked import graph_pass


@graph_pass()
def fuse_layers(graph: Graph) -> Graph:
    """Rewrite `clamp(product + bias)`, or either half of it, as one XNNPACK node."""
    uses = graph.uses()

    def is_used_once(old: Value) -> bool:
        return uses[old] == 1 and (old.op is not prims.RESHAPE or is_used_once(old.inputs[0]))

    def rule(value: Value, old: Value) -> Value | None:
        if value.op not in (prims.ADD, prims.CLAMP):
            return None
        for position, operand in enumerate(value.inputs):
            product = _before_reshape(operand)
            is_broadcast = operand.shape != value.shape
            if is_broadcast or not _is_unclamped_product(product):
                continue
            if not is_used_once(old.inputs[position]):
                continue
            if value.op is prims.CLAMP:
                fused = _with_bounds(product, value["low"], value["high"])
            else:
                fused = _with_bias(product, bias=value.inputs[1 - position])
            if fused is not None:
                return ops.reshape(fused, value.shape)
        return None

    return graph.rewrite(rule)


def _before_reshape(x: Value) -> Value:
    return x.inputs[0] if x.op is prims.RESHAPE else x


def _is_unclamped_product(x: Value) -> bool:
    return x.op in (prims.MATMUL, own.LINEAR, own.XNN_CONV) and x.attrs.get("bounds") is None


def _as_layer(
    product: Value, inputs: Sequence[Value], bounds: tuple[float, float] | None = None
) -> Value | None:
    if product.op is own.XNN_CONV:
        return Value(own.XNN_CONV, inputs, **product.attrs | {"bounds": bounds})
    if product.rank > 2:
        return None
    return Value(own.LINEAR, inputs, transpose_b=product["transpose_b"], bounds=bounds)


def _with_bounds(product: Value, low: float, high: float) -> Value | None:
    return _as_layer(product, product.inputs, bounds=(low, high)) if low < high else None


def _with_bias(product: Value, bias: Value) -> Value | None:
    width = product.shape[-1]
    if len(product.inputs) > 2 or bias.shape[-1:] != (width,) or dims.numel(bias.shape) != width:
        return None
    x, weight = product.inputs
    source = _before_reshape(bias)
    # A bias is packed with its weight: both once, or both on every call.
    weight_is_constant = product.op is own.XNN_CONV or weight.op is prims.CONSTANT
    bias_is_constant = source.op is prims.CONSTANT
    if bias_is_constant != weight_is_constant:
        return None
    if bias_is_constant:
        return _as_layer(product, (x, weight, ops.constant(source["array"].reshape(-1))))
    return _as_layer(product, (x, weight, ops.reshape(bias, (width,))))
