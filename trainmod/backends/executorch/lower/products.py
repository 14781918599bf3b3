"""Matrix products in the form that XNNPACK runs fastest."""

from __future__ import annotations

import functools
import operator

from trainmod.backends.executorch.lower import frozen, reductions
from trainmod.backends.executorch.lower import own_primitives as own
from trainmod.backends.executorch.lower.sizes import Sizes
from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.stored import cut
from trainmod.ir.value import Value
from trainmod.passes.checked import graph_pass

# XNNPACK's widest kernels compute this many columns at once, needed or not.
_COLUMNS = 32
# The multiply-adds that take as long as it does to pack or transpose one element.
_MOVE_COST = 30
_DEEP = 8192
# Up to this many multiply-adds, a product is done before XNNPACK has woken its threads.
_TINY = 512
# Up to this many rows, it is quicker to transpose a result than to pack a frozen matrix, or a
# tile of this many entries that was expanded from a stored one.
_FEW_ROWS, _LARGE_TILE = 256, 1 << 16
# The bytes of a frozen matrix that a product may pack whole, into memory that XNNPACK then keeps.
_LARGEST_PACKED = 32 << 20


@graph_pass()
def orient_products(graph: Graph, sizes: Sizes) -> Graph:
    """Put each matrix product in the form that XNNPACK runs fastest."""
    return graph.replace(lambda x: _orient(x, sizes) if x.op is prims.MATMUL else None)


def _orient(value: Value, sizes: Sizes) -> Value:
    """`value`, a matmul, or the transpose of its transpose if that moves less data.

    XNNPACK reads the left side as it lies, and packs the right on each call unless it is constant.
    """
    a, b = value.inputs
    transpose_a, transpose_b = value["transpose_a"], value["transpose_b"]
    *_, rows, columns = sizes.shape(value)
    inner = a.shape[-2] if transpose_a else a.shape[-1]
    depth = sizes.bound(inner)
    if inner == 1:
        return (_transposed(a) if transpose_a else a) * (_transposed(b) if transpose_b else b)
    is_tiny = dims.is_static(*a.shape, *b.shape) and rows * depth * columns <= _TINY
    if is_tiny and value.rank == 2 and b.op is not prims.CONSTANT:
        return _small_product(_transposed(a) if transpose_a else a, b, transpose_b)
    is_expanded = _is_expanded(b) and b.rank == 2 and sizes.count(b) > _LARGE_TILE
    if (frozen.is_unpacked(b) or is_expanded) and transpose_b and rows <= _FEW_ROWS:
        return _transposed(_product(b, a, False, not transpose_a))
    if frozen.is_unpacked(b) and sizes.nbytes(b) > _LARGEST_PACKED:
        return _in_tiles(_transposed(a) if transpose_a else a, b, transpose_b)
    if value.rank == 2 and not transpose_b and (piece := _piece_length(inner, rows)):
        if transpose_a:
            left = ops.transpose(ops.reshape(a, (-1, piece, a.shape[1])), (0, 2, 1))
        else:
            left = ops.transpose(ops.reshape(a, (a.shape[0], -1, piece)), (1, 0, 2))
        parts = ops.matmul(left, ops.reshape(b, (inner // piece, piece, b.shape[1])))
        return ops.reshape(reductions.total(ops.reduce(prims.SUM, parts, [0]), sizes), value.shape)

    def cost(right: Value, m: int, n: int, *, transposes_left: bool) -> int:
        padded = n + -n % _COLUMNS
        moved = m * depth if transposes_left else 0
        if not _is_packed_once(right):
            moved += padded * depth
        return m * padded * depth + _MOVE_COST * moved

    as_written = cost(b, rows, columns, transposes_left=transpose_a)
    swapped = cost(a, columns, rows, transposes_left=not transpose_b)
    if min(rows, columns) > 1:  # the result has to be transposed back
        swapped += _MOVE_COST * rows * columns
    if swapped < 0.8 * as_written:
        return _transposed(_product(b, a, not transpose_b, not transpose_a))
    return _product(a, b, transpose_a, transpose_b)


def _is_expanded(x: Value) -> bool:
    """Whether `x` is codes as floats, or their levels with any scales and offsets."""
    levels = x
    while levels.op in (prims.RESHAPE, prims.MUL, prims.ADD):
        levels = levels.inputs[0]
    return x.op is prims.CAST or levels.op is own.LOOKUP


def _in_tiles(a: Value, b: Value, transpose_b: bool) -> Value:
    """`a` times the fixed matrix `b`, cut along its longer side, to pack little at a time."""
    axis = int(b.shape[1] > b.shape[0])
    is_summed = axis == int(transpose_b)
    parts = []
    for run in cut(range(b.shape[axis]), across=b.shape[1 - axis]):
        left = ops.slice_(a, 1, run.start, len(run)) if is_summed else a
        tile = ops.slice_(b, axis, run.start, len(run))
        parts.append(ops.matmul(left, tile, transpose_b=transpose_b))
    return functools.reduce(operator.add, parts) if is_summed else ops.concat(parts, 1)


def _small_product(a: Value, b: Value, transpose_b: bool) -> Value:
    if transpose_b and a.shape[0] == 1:  # transposing a vector moves nothing
        return _transposed(Value(own.SMALL_PRODUCT, [b, _transposed(a)]))
    return Value(own.SMALL_PRODUCT, [a, _transposed(b) if transpose_b else b])


def _piece_length(depth: dims.Dim, rows: int) -> int | None:
    """The length of the pieces to sum a very deep product in. XNNPACK would leave the cache."""
    if not dims.is_static(depth) or depth < _DEEP:
        return None
    return next((n for n in range(512, max(2 * rows, 127), -1) if depth % n == 0), None)


def _is_packed_once(right: Value) -> bool:
    return right.op is prims.CONSTANT and right.rank == 2


def _transposed(x: Value) -> Value:
    return ops.move_axis(x, -1, -2)


def _product(a: Value, b: Value, transpose_a: bool, transpose_b: bool) -> Value:
    product = ops.matmul(_transposed(a) if transpose_a else a, b, transpose_b=transpose_b)
    if _is_packed_once(b):
        return Value(own.LINEAR, product.inputs, transpose_b=transpose_b, bounds=None)
    if product.rank > 3:
        left, right = (ops.reshape(x, (-1, *x.shape[-2:])) for x in product.inputs)
        return ops.reshape(ops.matmul(left, right, transpose_b=transpose_b), product.shape)
    return product
