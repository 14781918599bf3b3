"""An embedding's gradient without a scatter, which every runtime does one element at a time."""

from __future__ import annotations

from trainmod.exporter.ir import dims, ops
from trainmod.exporter.ir.value import FLOAT, INT, Value, rewrite

# Matching every index with every other is quadratic. Past this, a scatter is the cheaper.
_MOST_MATCHED = 1024


def expand_row_sums(roots: list[Value]) -> list[Value]:
    return rewrite(roots, lambda new, _: _expand(*new.inputs) if new.op == "add_rows" else None)


def _expand(table: Value, index: Value, source: Value) -> Value | None:
    rows, count = table.shape[0], index.shape[0]
    if ops.scalar_of(table) != 0 or not dims.is_static(rows):
        return None
    if rows <= min(dims.example_of(count), _MOST_MATCHED):
        return _sums_for(ops.arange(rows), index, source)
    if dims.is_static(count) and count <= _MOST_MATCHED:
        return _spread(_sums_for(index, index, source), index, rows)
    if dims.example_of(count) * 4 > rows:
        return None
    # Scatter into as many rows as there are indices, not into the whole table.
    slots = ops.take(_slots(index, rows), index, 0)
    return _spread(ops.add_rows(ops.full(source.shape, 0.0), slots, source), index, rows)


def _sums_for(wanted: Value, index: Value, source: Value) -> Value:
    matches = ops.eq(ops.along(wanted, 0, 2), ops.along(index, 1, 2))
    return ops.matmul(ops.cast(matches, FLOAT), source)


def _slots(index: Value, rows: int) -> Value:
    """For each row of the table, a position in `index` that names it, or else one past the end."""
    count = index.shape[0]
    return ops.scatter(ops.full((rows,), count, INT), index, ops.arange(count), 0, add=False)


def _spread(sums: Value, index: Value, rows: int) -> Value:
    return ops.take(ops.pad_axis(sums, 0, 0, 1), _slots(index, rows), 0)
