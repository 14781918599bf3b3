"""Compute an embedding's gradient without a scatter into its whole table, which would copy it.

It is not a product with a one-hot matrix, which would spread one row's infinity to all as NaN.
"""

from __future__ import annotations

import numpy as np

from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import INT, Value
from trainmod.passes.checked import graph_pass


@graph_pass()
def expand_row_sums(graph: Graph) -> Graph:
    """Replace an `add_rows` of a few rows to a table of zeros by a gather of their sums."""
    return graph.replace(lambda new: _expand(*new.inputs) if new.op is prims.ADD_ROWS else None)


def _expand(table: Value, index: Value, source: Value) -> Value | None:
    rows, count = table.shape[0], index.shape[0]
    if table.scalar != 0 or not dims.is_static(rows):
        return None
    if index.op is prims.CONSTANT and len(np.unique(index["array"])) == count:
        return _spread(source, index, rows)
    if dims.example_of(count) * 4 > rows:
        return None
    # Scatter into as many rows as there are indices, not into the whole table.
    slots = ops.take(_slots(index, rows), index, 0)
    return _spread(ops.add_rows(ops.full(source.shape, 0.0), slots, source), index, rows)


def _slots(index: Value, rows: int) -> Value:
    """For each row of the table, a position in `index` that names it, or else one past the end."""
    count = index.shape[0]
    return ops.scatter(ops.full((rows,), count, INT), index, ops.arange(count), 0, add=False)


def _spread(sums: Value, index: Value, rows: int) -> Value:
    return ops.take(ops.pad_axis(sums, 0, 0, 1), _slots(index, rows), 0)
