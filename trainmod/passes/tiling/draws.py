"""A tile of dropout's draws, with the very numbers that the whole tensor has there.

`ir.random` lays the draws out in a grid of fixed width, whose rows seldom end where a tile does.
"""

from __future__ import annotations

from typing import NamedTuple

from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.evaluate import evaluate
from trainmod.ir.graph import walk
from trainmod.ir.value import Value
from trainmod.passes.tiling.splits import Split, Tile, quotient


class Grid(NamedTuple):
    """Entry (i, j) is the fractional part of `rows[i] @ columns[j]`, plus `offsets[i]`."""

    rows: Value
    columns: Value
    offsets: Value


def grid_of(value: Value, split: Split) -> Grid | None:
    """The grid that `value` reshapes, if `split` cuts it into long runs that begin inside rows."""
    (x,) = value.inputs
    match x:
        case Value(prims.SLICE, [Value(prims.RESHAPE, [whole], {"shape": (_,)})], {"start": 0}):
            x = whole if x["step"] == 1 else x
    match x:
        case Value(
            prims.ADD,
            [Value(prims.SUB, [product, Value(prims.FLOOR, [floored])]), Value(shape=(_, 1))],
        ) if product is floored and _is_grid(product, x.inputs[1]):
            before, after = split.around(value.shape)
            if quotient(after, product.shape[1]) is None and (before == 1 or after != 1):
                rows, columns = product.inputs
                return Grid(rows, columns, x.inputs[1])
    return None


def _is_grid(product: Value, offsets: Value) -> bool:
    match product:
        case Value(prims.MATMUL, _, {"transpose_a": False, "transpose_b": True}, shape=(rows, _)):
            return bool(rows == offsets.shape[0]) and dims.is_static(product.shape[1])
    return False


def compute(grid: Grid, shape: dims.Shape, split: Split, tile: Tile) -> Value:
    """One tile of the first entries of `grid`, seen in `shape`.

    The tile is some runs of entries. Each run gets the grid's rows that it touches, with the
    columns rotated so that it starts at the first. Those that wrap around belong to the next row.
    """
    width = grid.columns.shape[0]
    runs, after = split.around(shape)
    length = dims.dim(tile.count * after)
    height = dims.ceil_div(length, width)
    starts = (ops.along(ops.arange(runs), 0, 2) * split.extent + tile.start) * after
    first_row = ops.trunc_div(starts, width)
    row = _folded(ops.minimum(first_row + ops.arange(height + 1), grid.rows.shape[0] - 1))
    column = starts - first_row * width + ops.arange(width)
    columns = ops.take(grid.columns, _folded(ops.where(column < width, column, column - width)), 0)
    product = ops.matmul(ops.take(grid.rows, row, 0), columns, transpose_b=True)
    entries = product - ops.floor(product) + ops.take(grid.offsets, row, 0)
    wraps = _folded(ops.reshape(column >= width, (runs, 1, width)))
    entries = ops.where(wraps, ops.slice_(entries, 1, 1, height), ops.slice_(entries, 1, 0, height))
    entries = ops.slice_(ops.reshape(entries, (runs, height * width)), 1, 0, length)
    return ops.reshape(entries, split.tile_shape(shape, tile.count))


def _folded(index: Value) -> Value:
    """`index` as a constant, unless it depends on a dynamic size."""
    if any(x.op in (prims.SIZE, prims.ARANGE) for x in walk([index])):
        return index
    return ops.constant(evaluate([index])[0])
