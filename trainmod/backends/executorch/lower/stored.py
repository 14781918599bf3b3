"""Expanding stored matrices on XNNPACK, as ExecuTorch's own casts are slow."""

from __future__ import annotations

import functools
from collections import Counter

import numpy as np

from trainmod.arrays import Array
from trainmod.backends.executorch.lower import own_primitives as own
from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.stored import Block, StoredMatrix
from trainmod.ir.value import FLOAT, Value
from trainmod.passes.expand_stored import Expander, expand_stored, level_table

# Added to a small whole number, this leaves that number in the low bits of the sum.
_ALIGNER = np.float32(2**23)
# A lookup takes as long for four levels as for two, but their table takes 1 MB. So many bytes of
# matrices are worth that.
_WORTH_FOURS = 16 << 20
_LOWEST = -(2**15)


def expand(graph: Graph) -> Graph:
    """`graph` with no stored matrix left."""
    held: Counter[bytes] = Counter()
    for matrix in {x["matrix"] for x in graph if x.op is prims.STORED}:
        if matrix.levels is not None:
            held[matrix.levels.tobytes()] += matrix.nbytes
    common = {levels for levels, size in held.items() if size >= _WORTH_FOURS}
    return expand_stored(graph, _XnnpackExpander(common))


class _XnnpackExpander(Expander):
    """The codes of matrices whose levels are `common` are looked up two bytes at a time."""

    def __init__(self, common: set[bytes]) -> None:
        super().__init__()
        self._common = common

    def look_up(self, levels: Array, codes: Value) -> Value:
        count = dims.numel(codes.shape)
        if codes.op is prims.CONSTANT and count % 2 == 0 and levels.tobytes() in self._common:
            words = ops.cast(ops.constant(codes["array"].reshape(-1).view("<i2")), own.INT32)
            index = Value(own.BITS_ABOVE, [words, ops.constant(_LOWEST, own.INT32)])
            return Value(own.LOOKUP, [ops.constant(_fours(levels.tobytes())), index])
        flat, aligner = ops.cast(ops.reshape(codes, (count,)), FLOAT), ops.constant(_ALIGNER)
        index = Value(own.BITS_ABOVE, [flat + aligner, aligner])
        return Value(own.LOOKUP, [level_table(levels), index])

    def multiply_tile(
        self, x: Value, matrix: StoredMatrix, block: Block, rows: range, *, transposed: bool
    ) -> Value:
        if x.shape[0] != 1 or not (transposed and matrix.by_columns):
            return super().multiply_tile(x, matrix, block, rows, transposed=transposed)
        # For one row, packing the tile for a product takes longer than multiplying and summing.
        codes = self.tile(matrix, block, rows, after=x).codes
        return ops.reduce(prims.SUM, ops.cast(codes, FLOAT) * ops.along(x, 0, 2), [0])


@functools.cache
def _fours(levels: bytes) -> Array:
    """A row for each int16 from the lowest, of the four levels that its bytes stand for."""
    pairs = level_table(np.frombuffer(levels, FLOAT))["array"]
    words = np.arange(_LOWEST, -_LOWEST, dtype="<i2")
    return pairs[words.view(np.uint8)].reshape(len(words), 4)
