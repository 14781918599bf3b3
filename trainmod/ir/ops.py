"""Builders for the primitives. They take Python numbers and negative axes, and skip no-ops."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from trainmod.ir import dims
from trainmod.ir import primitives as prims
from trainmod.ir.dims import Dim
from trainmod.ir.primitive import BOOL, FLOAT, INT, Primitive, with_size
from trainmod.ir.primitive import DType as DType
from trainmod.ir.primitive import broadcast_shapes as broadcast_shapes
from trainmod.ir.value import Operand as Operand
from trainmod.ir.value import Value, promoted
from trainmod.ir.value import as_value as as_value
from trainmod.ir.value import binary as binary
from trainmod.ir.value import cast as cast
from trainmod.ir.value import constant as constant
from trainmod.ir.value import unary as unary
from trainmod.ir.value import widen as widen

maximum = functools.partial(binary, prims.MAXIMUM)
minimum = functools.partial(binary, prims.MINIMUM)
trunc_div = functools.partial(binary, prims.TRUNC_DIV)
eq = functools.partial(binary, prims.EQ)

floor = functools.partial(unary, prims.FLOOR)
exp = functools.partial(unary, prims.EXP)
log = functools.partial(unary, prims.LOG)
sqrt = functools.partial(unary, prims.SQRT)
sigmoid = functools.partial(unary, prims.SIGMOID)
gate = functools.partial(unary, prims.GATE)
tanh = functools.partial(unary, prims.TANH)


def full(shape: Iterable[Dim], fill: Operand, dtype: DType = FLOAT) -> Value:
    return expand(as_value(fill, dtype), shape)


def arange(size: Dim) -> Value:
    size = dims.dim(size)
    if dims.is_static(size):
        return constant(np.arange(size, dtype=INT))
    return Value(prims.ARANGE, size=size)


def gelu(x: Value, approximate: bool) -> Value:
    return Value(prims.GELU, [x], approximate=approximate)


def normal_cdf(x: Value) -> Value:
    return unary(prims.ERF, x * math.sqrt(0.5)) * 0.5 + 0.5


def clamp(x: Value, low: float = -math.inf, high: float = math.inf) -> Value:
    return Value(prims.CLAMP, [x], low=float(low), high=float(high))


def is_relu(x: Value) -> bool:
    return x.op is prims.CLAMP and (x["low"], x["high"]) == (0, math.inf)


def is_positive_and_finite(x: Value) -> bool:
    """Whether a clamp keeps `x` from zero and from infinity, where quick square roots fail."""
    return x.op is prims.CLAMP and 0 < x["low"] <= x["high"] < math.inf


def where(condition: Value, a: Operand, b: Operand) -> Value:
    dtype = promoted(a, b)
    condition, a, b = cast(condition, BOOL), as_value(a, dtype), as_value(b, dtype)
    if dtype == BOOL:
        return (condition & a) | (~condition & b)
    return Value(prims.WHERE, [condition, a, b])


def reduce(op: Primitive, x: Value, axes: Iterable[int]) -> Value:
    """Reduce `axes`, each of which is kept with size 1."""
    x = widen(x)
    kept = tuple(sorted({axis % x.rank for axis in axes if x.shape[axis] != 1}))
    return Value(op, [x], axes=kept) if kept else x


def argmax(x: Value, axis: int) -> Value:
    return Value(prims.ARGMAX, [widen(x)], axis=axis % x.rank)


def topk(x: Value, count: Dim) -> Value:
    return Value(prims.TOPK, [widen(x)], count=dims.dim(count))


def cumsum(x: Value, axis: int) -> Value:
    return Value(prims.CUMSUM, [widen(x)], axis=axis % x.rank)


def softmax(x: Value, op: Primitive = prims.SOFTMAX) -> Value:
    return Value(op, [x])


def reshape(x: Value, shape: Iterable[Dim]) -> Value:
    sizes = dims.shape_of(shape)
    if -1 in sizes:
        rest = dims.numel(size for size in sizes if size != -1)
        sizes = with_size(sizes, sizes.index(-1), dims.floor_div(dims.numel(x.shape), rest))
    if x.op is prims.RESHAPE:
        x = x.inputs[0]
    return x if sizes == x.shape else Value(prims.RESHAPE, [x], shape=sizes)


def with_rank(x: Value, rank: int) -> Value:
    """Add leading axes of size 1, up to `rank`."""
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def along(x: Value, axis: int, rank: int) -> Value:
    """A vector laid along `axis`, to broadcast against a tensor of that rank."""
    return reshape(x, with_size((1,) * rank, axis % rank, dims.numel(x.shape)))


def expand(x: Value, shape: Iterable[Dim]) -> Value:
    sizes = dims.shape_of(shape)
    x = with_rank(x, len(sizes))
    return x if sizes == x.shape else Value(prims.EXPAND, [x], shape=sizes)


def transpose(x: Value, perm: Iterable[int]) -> Value:
    order = tuple(int(axis) % x.rank for axis in perm)
    if x.op is prims.TRANSPOSE:
        x, order = x.inputs[0], tuple(x["perm"][axis] for axis in order)
    moved = [axis for axis in order if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(x, (x.shape[axis] for axis in order))
    return Value(prims.TRANSPOSE, [x], perm=order)


def swaps_last_two(x: Value) -> bool:
    """Whether `x` is the transpose of a matrix, or of each in a batch."""
    last = x.rank - 1
    return x.op is prims.TRANSPOSE and x["perm"] == (*range(last - 1), last, last - 1)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    order.insert(destination % x.rank, order.pop(source))
    return transpose(x, order)


def slice_(x: Value, axis: int, start: Dim, count: Dim, step: int = 1) -> Value:
    axis, start, count = axis % x.rank, dims.dim(start), dims.dim(count)
    if start == 0 and count == x.shape[axis]:
        return x
    return Value(prims.SLICE, [x], axis=axis, start=start, count=count, step=step)


def concat(xs: Sequence[Value], axis: int) -> Value:
    axis %= xs[0].rank
    xs = [x for x in xs if x.shape[axis] != 0] or xs[:1]
    return xs[0] if len(xs) == 1 else Value(prims.CONCAT, xs, axis=axis)


def pad(x: Value, pads: Sequence[tuple[Dim, Dim]], value: float = 0) -> Value:
    """Add `(before, after)` entries to each axis. A fixed negative amount crops."""
    added = []
    for axis, (before, after) in enumerate(pads):
        cut_before, cut_after = _fixed_crop(before), _fixed_crop(after)
        x = slice_(x, axis, cut_before, x.shape[axis] - cut_before - cut_after)
        added.append(dims.shape_of((before + cut_before, after + cut_after)))
    if all(pair == (0, 0) for pair in added):
        return x
    return Value(prims.PAD, [x], pads=tuple(added), value=value)


def _fixed_crop(padding: Dim) -> Dim:
    padding = dims.dim(padding)
    return max(-padding, 0) if dims.is_static(padding) else 0


def pad_axis(x: Value, axis: int, before: Dim, after: Dim, value: float = 0) -> Value:
    pads = [(before, after) if i == axis % x.rank else (0, 0) for i in range(x.rank)]
    return pad(x, pads, value)


def trim(x: Value, count: Value, axis: int) -> Value:
    return Value(prims.TRIM, [x, count], axis=axis)


def check(index: Value, size: Dim) -> Value:
    """`index` as int64. The run fails unless all of it is in [0, size)."""
    return Value(prims.CHECK, [cast(index, INT)], size=dims.dim(size))


def take(x: Value, index: Value, axis: int) -> Value:
    """Pick entries of `axis` by an index of any rank, as `numpy.take` does."""
    axis %= x.rank
    taken = Value(prims.TAKE, [x, reshape(index, (dims.numel(index.shape),))], axis=axis)
    return reshape(taken, (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))


def gather(x: Value, index: Value, axis: int) -> Value:
    return Value(prims.GATHER, [x, index], axis=axis % x.rank)


def scatter(x: Value, index: Value, source: Value, axis: int, *, add: bool) -> Value:
    inputs = [widen(x), index, widen(cast(source, x.dtype))]
    return cast(Value(prims.SCATTER, inputs, axis=axis % x.rank, add=add), x.dtype)


def add_rows(x: Value, index: Value, source: Value) -> Value:
    return Value(prims.ADD_ROWS, [x, index, source])


def matmul(a: Value, b: Value, *, transpose_a: bool = False, transpose_b: bool = False) -> Value:
    return Value(prims.MATMUL, [a, b], transpose_a=transpose_a, transpose_b=transpose_b)
