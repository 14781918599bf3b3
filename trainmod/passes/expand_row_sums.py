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
    if not any(value.op is prims.ADD_ROWS for value in graph):
        return graph
    uses = graph.uses()
    graph = graph.rewrite(lambda new, old: _joined(new, [uses[x] for x in old.inputs]))
    return graph.replace(lambda new: _expand(*new.inputs) if new.op is prims.ADD_ROWS else None)


def added_rows(table: Value) -> tuple[Value, ...]:
    """The index and the source, if `table` is rows added to zeros, in either form. Else nothing."""
    match table:
        case Value(prims.RESHAPE, [matrix]):
            return added_rows(matrix)
        case Value(prims.ADD_ROWS, [Value(scalar=0), index, source]) if 0 not in source.shape:
            return index, source
        case Value(prims.TAKE, [Value(prims.PAD, [sums]) as padded, slots], {"axis": 0}):
            is_spread = padded["pads"] == ((0, 1), (0, 0)) and padded["value"] == 0
            match added_rows(sums):
                case [Value(prims.TAKE, [taken_from, index]), source] if taken_from is slots:
                    are_slots = _are_alike(_slots(index, table.shape[0]), slots)
                    if is_spread and are_slots and sums.shape == source.shape:
                        return index, source
    return ()


def _are_alike(a: Value, b: Value) -> bool:
    """Whether two values are computed in the same way."""
    if a is b or a.shape != b.shape:
        return a is b
    if a.scalar is not None:
        return bool(a.scalar == b.scalar)
    if a.op is b.op is prims.CONSTANT:
        return np.array_equal(a["array"], b["array"])
    return a.op is b.op and a.attrs == b.attrs and all(map(_are_alike, a.inputs, b.inputs))


def _joined(value: Value, uses: list[int]) -> Value | None:
    """One `add_rows` for the sum of two, as when a table is looked up twice."""
    match value:
        case Value(
            prims.ADD,
            [
                Value(prims.ADD_ROWS, [Value(scalar=0) as zeros, *first]),
                Value(prims.ADD_ROWS, [Value(scalar=0) as others, *second]),
            ],
        ) if zeros.shape == others.shape and uses == [1, 1]:
            index, source = map(_stacked, first, second)
            if _are_few(index.shape[0], zeros.shape[0]):
                return ops.add_rows(zeros, index, source)
    return None


def _stacked(first: Value, second: Value) -> Value:
    is_stack = first.op is prims.CONCAT and first["axis"] == 0
    return ops.concat([*(first.inputs if is_stack else [first]), second], 0)


def _are_few(count: dims.Dim, rows: dims.Dim) -> bool:
    return dims.is_static(rows) and dims.example_of(count) * 4 <= rows


def _expand(table: Value, index: Value, source: Value) -> Value | None:
    rows, count = table.shape[0], index.shape[0]
    if table.scalar != 0 or not dims.is_static(rows):
        return None
    if index.op is prims.CONSTANT and len(np.unique(index["array"])) == count:
        return _spread(source, index, rows)
    if not _are_few(count, rows):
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
