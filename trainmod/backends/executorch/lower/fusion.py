"""A bias and a clamp done inside the product or convolution before them."""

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
    uses = graph.uses()

    def only_use(old: Value) -> bool:
        return uses[old] == 1 and (old.op is not prims.RESHAPE or only_use(old.inputs[0]))

    def rule(value: Value, old: Value) -> Value | None:
        if value.op not in (prims.ADD, prims.CLAMP):
            return None
        for position, operand in enumerate(value.inputs):
            product = operand.inputs[0] if operand.op is prims.RESHAPE else operand
            if (
                product.op in (prims.MATMUL, own.LINEAR, own.XNN_CONV)
                and product.attrs.get("bounds") is None
                and operand.shape == value.shape
                and only_use(old.inputs[position])
            ):
                if value.op is prims.CLAMP:
                    fused = _with_bounds(product, value["low"], value["high"])
                else:
                    fused = _with_bias(product, value.inputs[1 - position])
                if fused is not None:
                    return ops.reshape(fused, value.shape)
        return None

    return graph.rewrite(rule)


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
    fixed = bias.inputs[0] if bias.op is prims.RESHAPE else bias
    # A bias is packed with its weight: both once, or both on every call.
    if (fixed.op is prims.CONSTANT) != (
        product.op is own.XNN_CONV or product.inputs[1].op is prims.CONSTANT
    ):
        return None
    if fixed.op is prims.CONSTANT:
        return _as_layer(product, (*product.inputs, ops.constant(fixed["array"].reshape(-1))))
    return _as_layer(product, (*product.inputs, ops.reshape(bias, (width,))))
