"""Reductions and running sums."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainmod.frontends.onnx.operators.registry import Call, operator
from trainmod.frontends.onnx.values import (
    always,
    listed,
    single,
)


def _extreme(x: Tensor, axes: list[int], keep: bool, *, is_max: bool) -> Tensor:
    if x.dtype is torch.bool:
        return x.any(axes, keep) if is_max else x.all(axes, keep)
    if any(always(x.shape[axis] == 0) for axis in axes):
        limits = None if x.is_floating_point() else torch.iinfo(x.dtype)
        least, greatest = (limits.min, limits.max) if limits else (-math.inf, math.inf)
        return torch.full_like(x.sum(axes, keep), least if is_max else greatest, dtype=x.dtype)
    return x.amax(axes, keep) if is_max else x.amin(axes, keep)


def _product(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    for axis in sorted(axes, reverse=True):
        x = x.prod(axis, keep)
    return x


def _floats(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.double()


_REDUCTIONS: dict[str, Callable[[Tensor, list[int], bool], Tensor]] = {
    "ReduceSum": torch.sum,
    "ReduceMean": lambda x, axes, keep: _floats(x).mean(axes, keep),
    "ReduceMax": functools.partial(_extreme, is_max=True),
    "ReduceMin": functools.partial(_extreme, is_max=False),
    "ReduceProd": _product,
    "ReduceL1": lambda x, axes, keep: x.abs().sum(axes, keep),
    "ReduceL2": lambda x, axes, keep: torch.linalg.vector_norm(_floats(x), 2, axes, keep),
    "ReduceSumSquare": lambda x, axes, keep: x.square().sum(axes, keep),
    "ReduceLogSum": lambda x, axes, keep: x.sum(axes, keep).log(),
    "ReduceLogSumExp": torch.logsumexp,
}


@operator(*_REDUCTIONS, numbers=["axes"])
def reduce(
    x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0, call: Call
) -> Tensor:
    function = _REDUCTIONS[call.node.op]
    chosen = [] if axes is None else [axis % x.ndim for axis in listed(axes)]
    if not chosen and not noop_with_empty_axes:
        chosen = list(range(x.ndim))
    if not chosen:  # torch would take that for all axes
        return function(x[None], [0], False).to(x.dtype)
    return function(x, chosen, bool(keepdims)).to(x.dtype)


@operator("ArgMax", "ArgMin")
def arg_extreme(
    x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0, call: Call
) -> Tensor:
    find = torch.argmax if call.node.op == "ArgMax" else torch.argmin
    if select_last_index:
        return x.shape[axis] - 1 - find(x.flip(axis), axis, bool(keepdims))
    return find(x, axis, bool(keepdims))


@operator("CumSum", "CumProd", numbers=["axis"])
def running(x: Tensor, axis: Any, *, exclusive: int = 0, reverse: int = 0, call: Call) -> Tensor:
    axis, is_sum = single(axis), call.node.op == "CumSum"
    x = x.flip(axis) if reverse else x
    if exclusive:
        start = torch.full_like(x.narrow(axis, 0, 1), 0 if is_sum else 1)
        x = torch.cat([start, x], axis).narrow(axis, 0, x.shape[axis])
    result = (x.cumsum(axis) if is_sum else x.cumprod(axis)).to(x.dtype)
    return result.flip(axis) if reverse else result
