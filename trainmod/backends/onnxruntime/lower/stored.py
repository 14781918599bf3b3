"""Products with stored matrices, on the kernels that ONNX Runtime has for them."""

from __future__ import annotations

import numpy as np

from trainmod.arrays import Array
from trainmod.backends.onnxruntime.format.edit import MICROSOFT
from trainmod.backends.onnxruntime.lower import integers
from trainmod.backends.onnxruntime.lower.raw_node import node
from trainmod.ir import dims, ops, prefix
from trainmod.ir.graph import Graph
from trainmod.ir.stored import MIDDLE, NORMAL_LEVELS, Block, StoredMatrix
from trainmod.ir.value import FLOAT, INT, Value
from trainmod.passes.expand_stored import Expander, Tile, expand_stored, level_table, row_scales

_UINT8, _INT32 = np.dtype(np.uint8), np.dtype(np.int32)
# So many digits of 7 bits hold all of a float32's precision.
# With fewer, a row that is not rotated keeps enough of its small entries beside an outlier.
_DIGITS, _APPROXIMATE_DIGITS = 4, 2
# Up to this many rows, a product with each of so many digits is quicker than expanding the matrix.
_FEW_ROWS = {_DIGITS: 8, _APPROXIMATE_DIGITS: 192}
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
        self._integers = integers.IntegerProducts()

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

    def centred(self, codes: Value) -> Value:
        inputs = [codes, ops.constant(1, FLOAT), ops.constant(MIDDLE, _UINT8)]
        return node("DequantizeLinear", inputs, codes.shape)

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
        if not self._suits_integers(x, matrix, transposed=transposed):
            return super().multiply(x, matrix, rows, transposed=transposed)
        (block,), scales = matrix.blocks, row_scales(matrix, rows)
        assert scales is not None
        is_read_in_place = transposed and rows == block.rows
        codes = self.tile(matrix, block, rows, after=None if is_read_in_place else x).codes
        if not matrix.by_columns:
            return self._integers.on_the_left(x, codes, _digit_count(matrix)) * scales
        if is_read_in_place and x.shape[0] == 1:
            return self._integers.one_row_on_the_right(x, block.codes, scales)
        if transposed:
            return self._integers.on_the_right(x, codes, scales)
        one = ops.constant(1, FLOAT)
        return self._integers.on_the_right(x * scales, ops.transpose(codes, (1, 0)), one)

    def _suits_integers(self, x: Value, matrix: StoredMatrix, *, transposed: bool) -> bool:
        if matrix.row_scales is None or x.shape[1] > integers.DEEPEST:
            return False
        if matrix.by_columns:
            return True
        rows = prefix.at_most(x.shape[0])
        is_known = self._trusts_examples or dims.is_static(rows)
        if not (transposed and is_known and matrix.blocks[0].codes.dtype == _UINT8):
            return False
        return dims.example_of(rows) <= _FEW_ROWS[_digit_count(matrix)]


def _digit_count(matrix: StoredMatrix) -> int:
    return _APPROXIMATE_DIGITS if matrix.approximate else _DIGITS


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
