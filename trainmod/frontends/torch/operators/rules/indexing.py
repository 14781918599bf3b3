"""Reading and writing by index. Every index that comes from a model is checked."""

from __future__ import annotations

from typing import Any

from trainmod.frontends.torch.operators.rules.registry import Result, rule
from trainmod.ir import dims, ops
from trainmod.ir.ops import Operand
from trainmod.ir.value import BOOL, FLOAT, INT, Value


@rule("embedding")
def embedding(out: Result, table: Value, ids: Value, *_: object) -> Value:
    return ops.take(table, ops.check(ids, table.shape[0]), 0)


@rule("embedding_dense_backward")
def embedding_backward(
    out: Result, gradient: Value, ids: Value, rows: int, padding: int, by_frequency: bool
) -> Value:
    index = ops.reshape(ops.check(ids, rows), (-1,))
    gradient = ops.reshape(gradient, (index.shape[0], out.shape[1]))
    if by_frequency:
        ones = ops.full(index.shape, 1.0)
        counts = ops.scatter(ops.full((rows,), 0.0), index, ones, 0, add=True)
        gradient = gradient / ops.along(ops.take(counts, index, 0), 0, 2)
    if padding >= 0:
        gradient = ops.where(ops.along(ops.eq(index, padding), 0, 2), 0.0, gradient)
    return ops.add_rows(ops.full(out.shape, 0.0), index, gradient)


def _at_least_1d(x: Value) -> Value:
    return ops.with_rank(x, max(x.rank, 1))


@rule("index_select")
def index_select(out: Result, x: Value, axis: int, index: Value) -> Value:
    x = _at_least_1d(x)
    return ops.reshape(ops.take(x, ops.check(_at_least_1d(index), x.shape[axis]), axis), out.shape)


def _crop(x: Value, shape: dims.Shape, but: int | None = None) -> Value:
    for axis, size in enumerate(shape):
        x = x if axis == but else ops.slice_(x, axis, 0, size)
    return x


@rule("gather")
def gather(out: Result, x: Value, axis: int, index: Value, *_: object) -> Value:
    if 0 in index.shape:  # which may then have any rank
        return ops.full(out.shape, 0, x.dtype)
    x, index = _at_least_1d(x), _at_least_1d(index)
    axis %= x.rank
    picked = ops.gather(_crop(x, index.shape, axis), ops.check(index, x.shape[axis]), axis)
    return ops.reshape(picked, out.shape)


def _scatter(out: Result, x: Value, axis: int, index: Value, source: Operand, add: bool) -> Value:
    if 0 in index.shape:
        return x
    x, index, source = _at_least_1d(x), _at_least_1d(index), ops.as_value(source, x.dtype)
    axis %= x.rank
    source = _crop(source, index.shape) if source.rank else ops.expand(source, index.shape)
    part = _crop(x, index.shape, axis)
    part = ops.scatter(part, ops.check(index, x.shape[axis]), source, axis, add=add)
    if part.shape != x.shape:
        pads = [(0, whole - size) for whole, size in zip(x.shape, part.shape, strict=True)]
        part = ops.where(ops.pad(ops.full(part.shape, 1.0), pads), ops.pad(part, pads), x)
    return ops.reshape(part, out.shape)


@rule("scatter")
def scatter(
    out: Result, x: Value, axis: int, index: Value, source: Operand, how: Any = None
) -> Any:
    if how not in (None, "add"):
        return NotImplemented
    return _scatter(out, x, axis, index, source, add=how == "add")


@rule("scatter_add")
def scatter_add(out: Result, x: Value, axis: int, index: Value, source: Value) -> Value:
    return _scatter(out, x, axis, index, source, add=True)


class _Selection:
    """Advanced indexing, as picking rows of a matrix whose rows run over the indexed axes."""

    def __init__(self, x: Value, indices: list[Value | None]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        if any(index.dtype.itemsize == 1 for index in given.values()):
            raise NotImplementedError("a boolean mask selects a data-dependent number of entries")
        self.axes = list(given)
        self.others = [axis for axis in range(x.rank) if axis not in given]
        self.rest = tuple(x.shape[axis] for axis in self.others)
        self.rows = ops.constant(0, INT)
        for axis, index in given.items():
            size = x.shape[axis]
            wrapped = ops.check(ops.where(index < 0, index + size, index), size)
            self.rows = self.rows * size + wrapped
        self.count = dims.numel(x.shape[axis] for axis in self.axes)
        # Indexed axes that are neighbours stay in place; others go first.
        self.adjacent = self.axes == list(range(self.axes[0], self.axes[-1] + 1))
        place = self.axes[0] if self.adjacent else 0
        rank = self.rows.rank
        # The result's axes, as positions in (*rows.shape, *rest).
        self.order = list(range(rank, rank + len(self.rest)))
        self.order[place:place] = range(rank)


@rule("index", "_unsafe_index")
def index(out: Result, x: Value, indices: list[Value | None]) -> Value:
    picked = _Selection(x, indices)
    if picked.adjacent:
        first = picked.axes[0]
        merged = (*x.shape[:first], picked.count, *x.shape[picked.axes[-1] + 1 :])
        return ops.take(ops.reshape(x, merged), picked.rows, first)
    x = ops.reshape(ops.transpose(x, picked.axes + picked.others), (picked.count, *picked.rest))
    return ops.take(x, picked.rows, 0)


@rule("index_put", "_unsafe_index_put", "_index_put_impl")
def index_put(
    out: Result, x: Value, indices: list[Value | None], source: Value, add: bool, *_: object
) -> Value:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype == BOOL:
        axis, mask = given[0]
        trailing = x.rank - axis - mask.rank
        if all(size == 1 for size in source.shape[: max(source.rank - trailing, 0)]):
            source = ops.reshape(source, source.shape[max(source.rank - trailing, 0) :])
            mask = ops.reshape(mask, mask.shape + (1,) * trailing)
            return ops.where(mask, x + source if add else source, x)
    picked = _Selection(x, indices)
    whole = picked.rows.shape + picked.rest
    source = ops.reshape(source, source.shape[max(source.rank - len(whole), 0) :])
    source = ops.expand(source, (whole[axis] for axis in picked.order))
    source = ops.transpose(source, _inverse(picked.order))
    rows, width = ops.reshape(picked.rows, (-1,)), dims.numel(picked.rest)
    source = ops.reshape(source, (rows.shape[0], width))
    moved = ops.transpose(x, picked.axes + picked.others)
    matrix = ops.reshape(moved, (picked.count, width))
    if add and x.dtype == FLOAT:
        matrix = ops.add_rows(matrix, rows, source)
    else:
        places = ops.expand(ops.along(rows, 0, 2), source.shape)
        matrix = ops.scatter(matrix, places, source, 0, add=add)
    return ops.transpose(ops.reshape(matrix, moved.shape), _inverse(picked.axes + picked.others))


def _inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _put_along_axis(
    out: Result, x: Value, axis: int, index: Value, source: Value, add: bool
) -> Value:
    x = _at_least_1d(x)
    indices = [None] * (axis % x.rank) + [ops.check(_at_least_1d(index), x.shape[axis])]
    return ops.reshape(index_put(out, x, indices, _at_least_1d(source), add), out.shape)


@rule("index_add")
def index_add(out: Result, x: Value, axis: int, index: Value, source: Value, alpha: float) -> Value:
    return _put_along_axis(out, x, axis, index, source * alpha, add=True)


@rule("index_copy")
def index_copy(out: Result, x: Value, axis: int, index: Value, source: Value) -> Value:
    return _put_along_axis(out, x, axis, index, source, add=False)
