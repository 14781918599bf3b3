"""Products with stored matrices, on the kernels that ONNX Runtime has for them."""

from __future__ import annotations

import numpy as np

from trainmod.arrays import Array
from trainmod.backends.onnxruntime.format.edit import MICROSOFT
from trainmod.backends.onnxruntime.lower.raw_node import node
from trainmod.ir import dims, ops, prefix
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.stored import NORMAL_LEVELS, Block, StoredMatrix
from trainmod.ir.value import FLOAT, INT, Value
from trainmod.passes.expand_stored import Expander, Tile, expand_stored, level_table, row_scales

_UINT8, _INT32 = np.dtype(np.uint8), np.dtype(np.int32)
# Activations are rounded to [-64, 64]. With more, a pair of products overflows 16 bits on AVX2.
_REACH = 64
# So many digits of 7 bits hold all of a float32's precision.
# With fewer, a row that is not rotated keeps enough of its small entries beside an outlier.
_DIGITS, _APPROXIMATE_DIGITS = 4, 2
# Up to this many rows, a product with each of so many digits is quicker than expanding the matrix.
_FEW_ROWS = {_DIGITS: 8, _APPROXIMATE_DIGITS: 192}
# A longer sum of products of bytes could overflow 32 bits.
_DEEPEST = 1 << 16
# MatMulBnb4's sizes of a group, and its name for NormalFloat4.
_GROUPS = (16, 32, 64, 128, 256)
_NF4 = 1


def expand(graph: Graph, *, in_order: bool = False) -> Graph:
    """`graph` with no stored matrix left. `in_order` says that its session keeps its order."""
    expander = _OnnxExpander(in_order=in_order, trusts_examples=not has_loss(graph))
    return expand_stored(graph, expander)


def has_loss(graph: Graph) -> bool:
    return any(dims.numel(x.shape) == 1 for x in graph.results[:1])


class _OnnxExpander(Expander):
    """With `trusts_examples`, a dynamic number of rows is taken to be near the example's.

    That suits a decoder's step. The batches of training are often far larger than their example.
    """

    def __init__(self, *, in_order: bool, trusts_examples: bool) -> None:
        super().__init__()
        self._in_order = in_order
        self._trusts_examples = trusts_examples
        self._zeros: dict[Value, Value] = {}
        self._digits: dict[tuple[Value, int], tuple[Value, Value]] = {}

    def after(self, codes: Value, earlier: Value) -> Value:
        """Reshape to [0, 0], which keeps the shape, by zeros that are computed from `earlier`.

        Any session would otherwise fold the expansion, merge it with another, or run it first.
        """
        if self._in_order:
            return codes
        if earlier not in self._zeros:
            size = node("Size", [earlier], (), INT)
            self._zeros[earlier] = size * ops.constant([0, 0], INT)
        return node("Reshape", [codes, self._zeros[earlier]], codes.shape, codes.dtype)

    def look_up(self, levels: Array, codes: Value) -> Value:
        """Gather each column of the table by itself, as Gather is slow on such short rows."""
        table = level_table(levels)
        index = ops.cast(ops.reshape(codes, (1, dims.numel(codes.shape))), _INT32)
        index = ops.concat([index] * table.shape[1], 0)
        columns = ops.transpose(table, (1, 0))
        return ops.transpose(node("GatherElements", [columns, index], index.shape, axis=1), (1, 0))

    def multiply_tile(
        self, x: Value, matrix: StoredMatrix, block: Block, rows: range, *, transposed: bool
    ) -> Value:
        group = 0 if block.scales is None else len(block.columns) // block.scales.shape[1]
        if matrix.levels is not NORMAL_LEVELS or block.offsets is not None or group not in _GROUPS:
            return super().multiply_tile(x, matrix, block, rows, transposed=transposed)
        tile = self.tile(matrix, block, rows, after=None if rows == block.rows else x)
        if transposed:
            return _nf4_product(x, tile, len(rows), group)
        # The CPU's kernel ignores transB=0. As one column, times 1, the tile comes out expanded.
        one = self.after(ops.constant([[1]], FLOAT), x)
        floats = _nf4_product(one, tile, len(rows) * len(block.columns), group)
        return ops.matmul(x, ops.reshape(floats, (len(rows), len(block.columns))))

    def multiply(self, x: Value, matrix: StoredMatrix, rows: range, *, transposed: bool) -> Value:
        count = self._digit_count(x, matrix, transposed=transposed)
        if count is None:
            return super().multiply(x, matrix, rows, transposed=transposed)
        (block,), scales = matrix.blocks, row_scales(matrix, rows)
        assert scales is not None
        is_read_in_place = transposed and rows == block.rows
        if is_read_in_place and matrix.rotated and x.shape[0] == 1:
            return self._row_product(x, block.codes, scales)
        if is_read_in_place:  # with any zeros that follow the codes
            scales = ops.pad_axis(scales, 0, 0, block.codes.shape[1] - len(rows))
            y = self._integer_product(x, ops.constant(block.codes), scales, count)
            return ops.slice_(y, 1, 0, len(rows))
        codes = self.tile(matrix, block, rows, after=x).codes
        if transposed:
            return self._integer_product(x, codes, scales, count)
        one = ops.constant(1, FLOAT)
        return self._integer_product(x * scales, ops.transpose(codes, (1, 0)), one, 1)

    def _digit_count(self, x: Value, matrix: StoredMatrix, *, transposed: bool) -> int | None:
        """How many digits to round `x` to for an integer product, or None for a float one."""
        if not matrix.by_columns or x.shape[1] > _DEEPEST:
            return None
        if matrix.rotated:
            return 1
        rows = prefix.at_most(x.shape[0])
        if not transposed or not (self._trusts_examples or dims.is_static(rows)):
            return None
        count = _APPROXIMATE_DIGITS if matrix.approximate else _DIGITS
        return count if dims.example_of(rows) <= _FEW_ROWS[count] else None

    def _row_product(self, x: Value, codes: Array, scales: Value) -> Value:
        """`x @ codes * scales` for one rounded row, as in a decoder step.

        Only with no zero point and no scale does the kernel read the codes without packing them.
        """
        digits, step = self._digits_of(x, 1)
        sums = node("MatMulInteger", [digits, ops.constant(codes)], (1, codes.shape[1]), _INT32)
        sums = sums - ops.constant(_REACH * codes.sum(0, dtype=_INT32), _INT32)
        return ops.cast(sums, FLOAT) * scales * step

    def _digits_of(self, x: Value, count: int) -> tuple[Value, Value]:
        if (x, count) not in self._digits:
            self._digits[x, count] = _digits(x, count)
        return self._digits[x, count]

    def _integer_product(self, x: Value, codes: Value, scales: Value, count: int) -> Value:
        """`x @ codes * scales`, with each row of `x` rounded to `count` digits."""
        digits, steps = self._digits_of(x, count)
        rows, columns = x.shape[0], codes.shape[1]
        unit, zero = ops.constant(1, FLOAT), ops.constant(_REACH, _UINT8)
        if rows == 1 and count > 1:  # the kernel's one scale can be the row's step
            inputs = [digits, codes, steps, scales, zero]
            y = node("MatMulIntegerToFloat", inputs, (count, columns), domain=MICROSOFT)
            return ops.matmul(ops.constant(_places(count), FLOAT), y)
        inputs = [digits, codes, unit, scales, zero]
        y = node("MatMulIntegerToFloat", inputs, (digits.shape[0], columns), domain=MICROSOFT)
        if count > 1:
            places = ops.constant(_places(count), FLOAT)
            y = ops.matmul(places, ops.reshape(y, (count, rows * columns)))
        return ops.reshape(y, (rows, columns)) * steps


def _nf4_product(x: Value, tile: Tile, outputs: int, group: int) -> Value:
    """`x` times the transpose of `tile`, which is read as having `outputs` rows.

    The kernel expands the tile for itself. Unlike MatMulNBits, it keeps no packed copy.
    """
    assert tile.scales is not None
    return node(
        "MatMulBnb4",
        [x, tile.codes, tile.scales],
        (x.shape[0], outputs),
        domain=MICROSOFT,
        N=outputs,
        K=x.shape[1],
        block_size=group,
        quant_type=_NF4,
    )


def _digits(x: Value, count: int) -> tuple[Value, Value]:
    """Each row of `x` over its step, as bytes: the first digits of all rows, then the next.

    Also the steps, which carry any NaN or infinity into the product.
    """
    rows, columns = x.shape
    steps, zero = _peaks(x) * (1 / _REACH), ops.constant(_REACH, _UINT8)
    column = steps if rows == 1 else ops.reshape(steps, (rows, 1))
    if count == 1:
        inputs = [x, steps, ops.expand(zero, (rows,))]
        return node("QuantizeLinear", inputs, x.shape, _UINT8, axis=0), column
    base = 2 * _REACH
    units = ops.constant([[base**i] for i in range(count)], FLOAT)
    # Row i holds the first i + 1 digits as one number. Every step from here on is exact.
    prefixes = ops.unary(prims.ROUND, ops.reshape(x / column, (1, rows * columns)) * units)
    last_digit = ops.constant(np.eye(count) - base * np.eye(count, k=-1), FLOAT)
    digits = ops.reshape(ops.matmul(last_digit, prefixes), (count * rows, columns))
    inputs = [digits, ops.constant(1, FLOAT), zero]
    return node("QuantizeLinear", inputs, digits.shape, _UINT8), column


def _places(count: int) -> Array:
    """A row of what each digit is worth, beside the first."""
    return np.array([[(2 * _REACH) ** -i for i in range(count)]])


def _peaks(x: Value) -> Value:
    """The greatest magnitude in each row, or enough to make its step a normal float."""
    least, shape = ops.constant(np.finfo(FLOAT).tiny * _REACH, FLOAT), x.shape[:1]
    # ReduceMax skips a NaN. The mean, which is never greater, keeps it in fewer nodes than `amax`.
    inputs = [abs(x), ops.constant([1], INT)]
    found = [node(kind, inputs, shape, keepdims=0) for kind in ("ReduceMax", "ReduceMean")]
    return node("Max", [*found, least], shape)
