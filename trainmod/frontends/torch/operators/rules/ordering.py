"""Sorting, and what is read off a sorted axis. NaN is the largest, and ties keep their order."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainmod.frontends.torch.operators.rules.reductions import reversed_order
from trainmod.frontends.torch.operators.rules.registry import Result, decomposition, rule
from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.value import FLOAT, INT, Value


def order(x: Value, count: dims.Dim, descending: bool) -> Value:
    """The positions of the first `count` entries of the last axis, once it is sorted."""
    key = ops.widen(x)
    if key.dtype == FLOAT:
        # A runtime's sort is undefined on NaN.
        finite = ops.clamp(key, high=float(np.finfo(FLOAT).max))
        key = ops.where(_is_nan(key), math.inf, finite)
    return ops.topk(key if descending else reversed_order(key), count)


@rule("topk")
def topk(outs: list[Result], x: Value, k: Any, axis: int, largest: bool, *_: object) -> list[Value]:
    if x.rank == 0:
        return [x, ops.full((), 0, INT)]
    last = ops.move_axis(x, axis, -1)
    index = order(last, k, largest)
    return [ops.move_axis(result, -1, axis) for result in (ops.gather(last, index, -1), index)]


@rule("sort")
def sort(outs: list[Result], x: Value, *options: Any) -> list[Value]:
    *_, axis, descending = options  # one overload has `stable` before these
    if x.rank == 0 or x.shape[axis] in (0, 1):
        return [x, ops.full(x.shape, 0, INT)]
    last, size = ops.move_axis(x, axis, -1), x.shape[axis]
    index = order(last, size, descending)
    # Not every runtime's sort is stable, so each run of equal entries is put in order by position.
    values = ops.gather(last, index, -1)
    earlier, later = (ops.slice_(values, -1, start, size - 1) for start in (0, 1))
    is_new = ~(ops.eq(earlier, later) | (_is_nan(earlier) & _is_nan(later)))
    runs = ops.cumsum(ops.pad_axis(ops.cast(is_new, INT), -1, 1, 0), -1)
    index = ops.gather(index, order(runs * size + index, size, descending=False), -1)
    return [ops.move_axis(result, -1, axis) for result in (ops.gather(last, index, -1), index)]


def _is_nan(x: Value) -> Value:
    return ops.unary(prims.ISNAN, x)


def _picked(x: Tensor, axis: int, keepdim: bool, choose: Any) -> tuple[Tensor, Tensor]:
    """The entry and its position, where `choose` gives a rank from the sorted last axis."""
    if x.ndim == 0:
        return x.clone(), torch.zeros((), dtype=torch.int64)
    values, positions = x.movedim(axis, -1).sort(stable=True)
    rank = choose(values)
    value, position = (t.gather(-1, rank).movedim(-1, axis) for t in (values, positions))
    return (value, position) if keepdim else (value.squeeze(axis), position.squeeze(axis))


@decomposition("kthvalue")
def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    return _picked(x, dim, keepdim, lambda v: torch.full_like(v[..., :1], k - 1, dtype=torch.int64))


def _median(name: str, skips_nan: bool) -> None:
    def middle(values: Tensor) -> Tensor:
        numbers = (~values.isnan()).sum(-1, keepdim=True)
        rank = (numbers - 1).div(2, rounding_mode="trunc")
        return rank if skips_nan else torch.where(numbers < values.shape[-1], numbers, rank)

    @decomposition(name)
    def median(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is not None:
            return _picked(x, dim, keepdim, middle)
        return _picked(x.flatten(), 0, False, middle)[0] if x.numel() else x.new_full((), math.nan)


_median("median", skips_nan=False)
_median("nanmedian", skips_nan=True)


@decomposition("mode")
def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> Any:
    def end_of_longest_run(values: Tensor) -> Tensor:
        place = torch.arange(values.shape[-1])
        starts = torch.where(values != values.roll(1, -1), place, 0).cummax(-1).values
        return (place - starts).argmax(-1, keepdim=True)

    return _picked(x, dim, keepdim, end_of_longest_run)


def _count_before(edges: Tensor, x: Any, right: bool) -> Tensor:
    """By bisection, so that the memory is that of `x`, however many edges there are."""
    x = x if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=torch.result_type(edges, x))
    size = edges.shape[-1]
    if not isinstance(size, int):
        edges, x = edges.unsqueeze(-2) if edges.ndim > 1 else edges, x.unsqueeze(-1)
        return (~(edges > x if right else edges >= x)).sum(-1)
    count = torch.zeros_like(x, dtype=torch.int64)
    for bit in reversed(range(size.bit_length())):
        further = count + (1 << bit)
        index = further.clamp_max(size) - 1
        edge = edges.gather(-1, index) if edges.ndim > 1 else edges[index]
        count = torch.where((further <= size) & ~(edge > x if right else edge >= x), further, count)
    return count


@decomposition("searchsorted")
def searchsorted(
    edges: Tensor, x: Any, *, right: bool = False, side: Any = None, sorter: Any = None, **_: Any
) -> Tensor:
    edges = edges if sorter is None else edges.gather(-1, sorter)
    return _count_before(edges, x, right or side == "right")


@decomposition("bucketize")
def bucketize(x: Any, edges: Tensor, *, right: bool = False, **_: Any) -> Tensor:
    return _count_before(edges, x, right)
