"""How a value that reduces the tiled axis is put together from one partial result a tile."""

from __future__ import annotations

from collections.abc import Sequence

from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.convolution import gradients
from trainmod.ir.value import INT, Value
from trainmod.passes.tiling import heads
from trainmod.passes.tiling.parallel import local_index
from trainmod.passes.tiling.splits import Part, Split, Tile


def reduced_axes(value: Value) -> tuple[Value, Sequence[int]]:
    """An operand, and the axes of it that `value` reduces in a way that can be done in parts."""
    match value:
        case Value(prims.MATMUL, [a, _]):
            return a, inner_axes(value)[:1]
        case Value(prims.SUM | prims.MEAN | prims.AMAX | prims.AMIN, [x]):
            return x, value["axes"]
        case Value(prims.GATHER | prims.ARGMAX, [x, *_]):
            return x, [value["axis"]]
        case Value(heads.STATISTICS, [x, *_]):
            return x, [value.rank - 1]
        case Value(prims.ADD_ROWS, [Value(scalar=0), index, _]):
            return index, [0]
        case Value(gradients.WEIGHT_GRADIENT, [gradient, _]):
            return gradient, [0]
    return value, []


def inner_axes(product: Value) -> tuple[int, int]:
    """The axis of each operand that a matrix product sums over."""
    rows, columns = product.rank - 2, product.rank - 1
    return rows if product["transpose_a"] else columns, columns if product["transpose_b"] else rows


def operands(value: Value, split: Split) -> list[Part] | None:
    """What a partial result is computed from, if the reduced operand can be cut by `split`."""
    match value:
        case Value(prims.MATMUL, [a, b]):
            return [(a, split), (b, split.at(inner_axes(value)[1]))]
        case Value(gradients.WEIGHT_GRADIENT, [gradient, x]):
            return [(gradient, split), (x, split)]
        case Value(prims.ADD_ROWS, [zeros, index, source]):
            return [(zeros, None), (index, split), (source, split)]
        case Value(prims.GATHER | prims.ARGMAX | heads.STATISTICS) if not split.is_plain:
            return None
        case Value(heads.STATISTICS, [x, head]):
            return [(x, split), (head, split.at(0))]
    first, *others = value.inputs
    return [(first, split), *((x, None) for x in others)]


class Total:
    """`value`, gathered tile after tile. What is as large as `value` is kept as a running total."""

    def __init__(self, value: Value, split: Split) -> None:
        self._value, self._split = value, split
        self._kept: list[Value] = []
        self._statistics: heads.Statistics | None = None

    def add(self, tile: Tile, inputs: Sequence[Value]) -> list[Value]:
        """Take in one tile of the `operands`, and return what must be computed while it exists."""
        value, x = self._value, inputs[0]
        match value.op, self._kept:
            case heads.STATISTICS, _:
                self._statistics = heads.Statistics.of(inputs, self._statistics)
                return self._statistics.values()
            case prims.ARGMAX, _:
                index = value.with_inputs(inputs)
                self._kept += [ops.gather(x, index, value["axis"]), index + tile.start]
                return self._kept[-2:]
            case prims.GATHER, kept:
                index, inside = local_index(inputs[1], tile)
                part = ops.gather(x, index, value["axis"])
                total = ops.cast(ops.where(inside, part, kept[0]), x.dtype) if kept else part
            case prims.AMAX | prims.AMIN, kept:
                extreme = ops.maximum if value.op is prims.AMAX else ops.minimum
                part = value.with_inputs(inputs)
                total = extreme(kept[0], part) if kept else part
            case op, kept:
                part = Value(prims.SUM if op is prims.MEAN else op, inputs, **value.attrs)
                if tile.may_be_spare:
                    is_real = ops.as_value(self._split.extent, INT) > tile.place
                    part = ops.where(is_real, part, 0)
                total = kept[0] + part if kept else part
        self._kept = [total]
        return [total]

    def result(self) -> Value:
        value, kept = self._value, self._kept
        if self._statistics is not None:
            return self._statistics.pack()
        match value.op:
            case prims.ARGMAX:
                axis = value["axis"]
                best = ops.argmax(ops.concat(kept[::2], axis), axis)
                return ops.gather(ops.concat(kept[1::2], axis), best, axis)
            case prims.MEAN:
                return kept[0] / dims.numel(value.inputs[0].shape[i] for i in value["axes"])
        return kept[0]
