"""Expanding stored matrices on XNNPACK, as ExecuTorch's own casts are slow."""

from __future__ import annotations

import numpy as np

from trainmod.backends.executorch.lower import own_primitives as own
from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.stored import Block, StoredMatrix
from trainmod.ir.value import FLOAT, Value
from trainmod.passes.expand_stored import Expander, expand_stored

# Added to a small whole number, this leaves that number in the low bits of the sum.
_ALIGNER = np.float32(2**23)


def expand(graph: Graph) -> Graph:
    """`graph` with no stored matrix left."""
    return expand_stored(graph, _XnnpackExpander())


class _XnnpackExpander(Expander):
    def centred(self, codes: Value) -> Value:
        return Value(own.CENTRED, [codes])

    def look_up(self, table: Value, codes: Value) -> Value:
        flat = ops.cast(ops.reshape(codes, (dims.numel(codes.shape),)), FLOAT)
        aligner = ops.constant(_ALIGNER)
        return Value(own.LOOKUP, [table, Value(own.BITS_ABOVE, [flat + aligner, aligner])])

    def multiply_tile(
        self, x: Value, matrix: StoredMatrix, block: Block, rows: range, *, transposed: bool
    ) -> Value:
        if x.shape[0] != 1 or not (transposed and matrix.by_columns):
            return super().multiply_tile(x, matrix, block, rows, transposed=transposed)
        # For one row, packing the tile for a product takes longer than multiplying and summing.
        codes = self.tile(matrix, block, rows, after=x).codes
        return ops.reduce(prims.SUM, ops.cast(codes, FLOAT) * ops.along(x, 0, 2), [0])
