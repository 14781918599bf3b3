"""A bias and a clamp done inside the product or convolution before them."""

from __future__ import annotations

from collections.abc import Sequence

from trainmod.exporter.ir import dims, ops
from trainmod.exporter.ir.value import FLOAT, Value, count_uses, rewrite


def fuse(results: Sequence[Value]) -> list[Value]:
    uses = count_uses(results)

    def only_use(old: Value) -> bool:
        return uses[old] == 1 and (old.op != "reshape" or only_use(old.inputs[0]))

    def rule(value: Value, old: Value) -> Value | None:
        if value.op not in ("add", "clamp"):
            return None
        for position, operand in enumerate(value.inputs):
            product = operand.inputs[0] if operand.op == "reshape" else operand
            if (
                product.op in ("matmul", "linear", "conv")
                and "bounds" not in product.attrs
                and operand.shape == value.shape
                and only_use(old.inputs[position])
            ):
                if value.op == "clamp":
                    fused = _with_bounds(product, value["low"], value["high"])
                else:
                    fused = _with_bias(product, value.inputs[1 - position])
                if fused is not None:
                    return ops.reshape(fused, value.shape)
        return None

    return rewrite(results, rule)


def _as_layer(product: Value, inputs: Sequence[Value], **attrs: object) -> Value | None:
    if product.op == "matmul" and product.rank > 2:
        return None
    op = "conv" if product.op == "conv" else "linear"
    return Value(op, inputs, product.shape, FLOAT, **product.attrs, **attrs)


def _with_bounds(product: Value, low: float, high: float) -> Value | None:
    return _as_layer(product, product.inputs, bounds=(low, high)) if low < high else None


def _with_bias(product: Value, bias: Value) -> Value | None:
    width = product.shape[-1]
    if len(product.inputs) > 2 or bias.shape[-1:] != (width,) or dims.numel(bias.shape) != width:
        return None
    fixed = bias.inputs[0] if bias.op == "reshape" else bias
    # A bias is packed with its weight: both once, or both on every call.
    if (fixed.op == "constant") != (product.op == "conv" or product.inputs[1].op == "constant"):
        return None
    if fixed.op == "constant":
        return _as_layer(product, (*product.inputs, ops.constant(fixed["array"].reshape(-1))))
    return _as_layer(product, (*product.inputs, ops.reshape(bias, (width,))))
