"""Matrix products in the form that XNNPACK runs fastest."""

from __future__ import annotations

from trainmod.backends.executorch.lower import own_primitives as own
from trainmod.backends.executorch.lower import reductions
from trainmod.backends.executorch.lower.sizes import Sizes
from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import Value
from trainmod.passes.checked import graph_pass

# XNNPACK's widest kernels compute this many columns at once, needed or not.
_COLUMNS = 32
# The multiply-adds that take as long as it does to pack or transpose one element.
_MOVE = 30
_DEEP = 8192


@graph_pass()
def orient_products(graph: Graph, sizes: Sizes) -> Graph:
    return graph.replace(lambda x: _orient(x, sizes) if x.op is prims.MATMUL else None)


def _orient(value: Value, sizes: Sizes) -> Value:
    """`value`, a matmul, or the transpose of its transpose if that moves less data.

    XNNPACK reads the left side as it lies, and packs the right on each call unless it is constant.
    """
    a, b = value.inputs
    flip_a, flip_b = value["transpose_a"], value["transpose_b"]
    *_, rows, columns = sizes.shape(value)
    inner = a.shape[-2 if flip_a else -1]
    depth = sizes.bound(inner)
    if inner == 1:
        return (_swap(a) if flip_a else a) * (_swap(b) if flip_b else b)
    if value.rank == 2 and not flip_b and (piece := _piece(inner, rows)):
        left = ops.reshape(a, (-1, piece, a.shape[1]) if flip_a else (a.shape[0], -1, piece))
        left = ops.transpose(left, (0, 2, 1) if flip_a else (1, 0, 2))
        parts = ops.matmul(left, ops.reshape(b, (inner // piece, piece, b.shape[1])))
        return ops.reshape(reductions.total(ops.reduce(prims.SUM, parts, [0]), sizes), value.shape)

    def cost(left_flipped: bool, right: Value, m: int, n: int) -> int:
        padded = n + -n % _COLUMNS
        packed = right.op is prims.CONSTANT and right.rank == 2
        moved = left_flipped * m * depth + (not packed) * padded * depth
        return m * padded * depth + _MOVE * moved

    turned = cost(not flip_b, a, columns, rows) + _MOVE * rows * columns * (min(rows, columns) > 1)
    if turned < 0.8 * cost(flip_a, b, rows, columns):
        return _swap(_product(b, a, not flip_b, not flip_a))
    return _product(a, b, flip_a, flip_b)


def _piece(depth: dims.Dim, rows: int) -> int | None:
    """The length of the pieces to sum a very deep product in. XNNPACK would leave the cache."""
    if not dims.is_static(depth) or depth < _DEEP:
        return None
    return next((n for n in range(512, max(2 * rows, 127), -1) if depth % n == 0), None)


def _swap(x: Value) -> Value:
    return ops.move_axis(x, -1, -2)


def _product(a: Value, b: Value, flip_a: bool, flip_b: bool) -> Value:
    product = ops.matmul(_swap(a) if flip_a else a, b, False, flip_b)
    if b.op is prims.CONSTANT and b.rank == 2:
        return Value(own.LINEAR, product.inputs, transpose_b=flip_b, bounds=None)
    if product.rank > 3:
        left, right = (ops.reshape(x, (-1, *x.shape[-2:])) for x in product.inputs)
        return ops.reshape(ops.matmul(left, right, False, flip_b), product.shape)
    return product
