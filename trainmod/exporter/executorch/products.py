"""Matrix products in the form that XNNPACK runs fastest."""

from __future__ import annotations

from trainmod.exporter.executorch.sizes import Sizes
from trainmod.exporter.ir import ops
from trainmod.exporter.ir.value import FLOAT, Value

# XNNPACK's widest kernels compute this many columns at once, needed or not.
_COLUMNS = 32
# The multiply-adds that take as long as it does to pack or transpose one element.
_MOVE = 30


def orient(value: Value, sizes: Sizes) -> Value:
    """`value`, a matmul, or the transpose of its transpose if that moves less data.

    XNNPACK reads the left side as it lies, and packs the right on each call unless it is constant.
    """
    a, b = value.inputs
    flip_a, flip_b = value["transpose_a"], value["transpose_b"]
    *_, rows, columns = sizes.shape(value)
    depth = sizes.shape(a)[-2 if flip_a else -1]

    def cost(left_flipped: bool, right: Value, m: int, n: int) -> int:
        padded = n + -n % _COLUMNS
        packed = right.op == "constant" and right.rank == 2
        moved = left_flipped * m * depth + (not packed) * padded * depth
        return m * padded * depth + _MOVE * moved

    turned = cost(not flip_b, a, columns, rows) + _MOVE * rows * columns * (min(rows, columns) > 1)
    if turned < 0.8 * cost(flip_a, b, rows, columns):
        return _swap(_product(b, a, not flip_b, not flip_a))
    return _product(a, b, flip_a, flip_b)


def _swap(x: Value) -> Value:
    return ops.move_axis(x, -1, -2)


def _product(a: Value, b: Value, flip_a: bool, flip_b: bool) -> Value:
    product = ops.matmul(_swap(a) if flip_a else a, b, False, flip_b)
    if b.op == "constant" and b.rank == 2:
        return Value("linear", product.inputs, product.shape, FLOAT, transpose_b=flip_b)
    if product.rank > 3:
        left, right = (ops.reshape(x, (-1, *x.shape[-2:])) for x in product.inputs)
        return ops.reshape(ops.matmul(left, right, False, flip_b), product.shape)
    return product
