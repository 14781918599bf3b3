"""How a tile of each primitive's result is computed from tiles of its operands."""

from __future__ import annotations

from collections.abc import Sequence

from trainmod.ir import ops
from trainmod.ir import primitives as prims
from trainmod.ir.convolution import gradients
from trainmod.ir.value import Value
from trainmod.passes.tiling import draws
from trainmod.passes.tiling.heads import STATISTICS
from trainmod.passes.tiling.splits import Part, Split, Tile, reshaped

_ALONG_LAST_AXIS = (prims.SOFTMAX, prims.LOG_SOFTMAX, prims.TOPK)
_ALONG_ONE_AXIS = (prims.ARGMAX, prims.CUMSUM, prims.SLICE, prims.CONCAT)


def operands(value: Value, split: Split) -> list[Part] | None:
    """What a tile of `value` is computed from, or None if it is not parallel along `split`."""
    if value.op is prims.RESHAPE and (grid := draws.grid_of(value, split)):
        return [(x, None) for x in grid]
    splits = _operand_splits(value, split)
    return None if splits is None else list(zip(value.inputs, splits, strict=True))


def _operand_splits(value: Value, split: Split) -> Sequence[Split | None] | None:
    axis = split.axis
    alike = [split] * len(value.inputs)
    match value:
        case Value(op, inputs) if op in prims.ELEMENTWISE or op in (prims.EXPAND, prims.CHECK):
            return [_broadcast(x, value.rank, split) for x in inputs]
        case Value(prims.RESHAPE, [x]):
            moved = reshaped(split, value.shape, x.shape)
            return None if moved is None else [moved]
        case Value(prims.TRANSPOSE, _, {"perm": perm}):
            return [split.at(perm[axis])]
        case Value(prims.MATMUL, _, flips) if axis == value.rank - 2:
            return [split.at(axis + 1) if flips["transpose_a"] else split, None]
        case Value(prims.MATMUL, _, flips) if axis == value.rank - 1:
            return [None, split.at(axis - 1) if flips["transpose_b"] else split]
        case Value(prims.MATMUL):
            return alike
        case Value(op, _, {"axes": axes}) if op in prims.REDUCTIONS and axis not in axes:
            return alike
        case Value(op) if op in _ALONG_LAST_AXIS and axis != value.rank - 1:
            return alike
        case Value(op, [_, *head]) if op is STATISTICS and axis != value.rank - 1:
            return [split, *(None for _ in head)]
        case Value(op) if op in _ALONG_ONE_AXIS and axis != value["axis"]:
            return alike
        case Value(prims.PAD, _, {"pads": pads}) if pads[axis] == (0, 0):
            return alike
        case Value(prims.TAKE):
            return [None, split.at(0)] if axis == value["axis"] else [split, None]
        case Value(prims.GATHER):
            return [None, split] if axis == value["axis"] else alike
        case Value(prims.SCATTER) if axis != value["axis"]:
            return alike
        case Value(prims.ADD_ROWS) if axis == 1:
            return [split, None, split]
        case Value(prims.SCATTER | prims.ADD_ROWS) if split.is_plain and _adds(value):
            return [split, None, None]
        case Value(prims.CONV | prims.MAX_POOL, [_, *weights]) if axis == 0:
            return [split, *(None for _ in weights)]
        case Value(gradients.INPUT_GRADIENT) if axis == 0:
            return [split, None]
        case Value(prims.MAX_POOL_GRADIENT) if axis == 0:
            return alike
    return None


def _adds(value: Value) -> bool:
    return value.op is prims.ADD_ROWS or bool(value["add"])


def _broadcast(x: Value, rank: int, split: Split) -> Split | None:
    axis = split.axis - (rank - x.rank)
    return None if axis < 0 or x.shape[axis] == 1 else split.at(axis)


def compute(value: Value, split: Split, tile: Tile, inputs: Sequence[Value]) -> Value:
    """One tile of `value`, from that tile of each of its `operands`."""
    shape = split.tile_shape(value.shape, tile.count)
    match value.op, inputs:
        case prims.RESHAPE, [x]:
            return ops.reshape(x, shape)
        case prims.RESHAPE, _:
            return draws.compute(draws.Grid(*inputs), value.shape, split, tile)
        case prims.EXPAND, [x]:
            return ops.expand(x, shape)
        case prims.TRANSPOSE, [x]:
            return ops.transpose(x, value["perm"])
        case prims.SCATTER, [x, index, source] if split.axis == value["axis"]:
            index, inside = local_index(index, tile)
            return value.with_inputs([x, index, ops.where(inside, source, 0)])
        case prims.ADD_ROWS, [x, index, source] if split.axis == 0:
            index, inside = local_index(index, tile)
            return ops.add_rows(x, index, ops.where(ops.along(inside, 0, 2), source, 0))
    return value.with_inputs(inputs)


def local_index(index: Value, tile: Tile) -> tuple[Value, Value]:
    """`index` counted from the start of `tile`, or 0 outside it; and where it is inside."""
    inside = (index >= tile.start) & (index < tile.start + tile.count)
    return ops.where(inside, index - tile.start, 0), inside
