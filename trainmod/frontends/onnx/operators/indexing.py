"""Reading and writing by index, sorting, and selections whose size depends on values."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from trainmod.frontends.onnx.operators.registry import Call, operator
from trainmod.frontends.onnx.values import (
    Known,
    Size,
    as_tensor,
    single,
)

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


def _from_front(index: Tensor, size: Size) -> Tensor:
    index = index.long()
    return torch.where(index < 0, index + size, index)


@operator("Gather", moves=["weight"], raw=["indices"], weights=["weight"])
def gather(weight: Tensor, indices: Any, *, axis: int = 0) -> Tensor:
    axis %= weight.ndim
    if isinstance(indices, Known) and not indices.shape:
        return weight.select(axis, indices.tolist())
    index = as_tensor(indices).long()
    picked = weight[(*[slice(None)] * axis, index.reshape(-1))]
    return picked.reshape([*weight.shape[:axis], *index.shape, *weight.shape[axis + 1 :]])


@operator("GatherElements", moves=["x"])
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_front(indices, x.shape[axis]))


@operator("GatherND", moves=["x"])
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    outer = indices.shape[:-1]
    batch = [along(torch.arange(outer[axis]), axis, len(outer)) for axis in range(batch_dims)]
    picked = x[tuple(index[None] for index in (*batch, *indices.long().unbind(-1)))]
    return picked[0]


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, shaped to broadcast along one axis of a tensor of this rank."""
    return vector.reshape([vector.numel() if i == axis % rank else 1 for i in range(rank)])


@operator("ScatterElements", "Scatter")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    index = _from_front(indices, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, index, updates)
    if reduction == "add":
        return x.scatter_add(axis, index, updates)
    return x.scatter_reduce(axis, index, updates, _REDUCTIONS[reduction])


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    depth = indices.shape[-1]
    row = indices.new_zeros(indices.shape[:-1], dtype=torch.int64)
    for size, index in zip(x.shape, indices.unbind(-1), strict=False):
        row = row * size + _from_front(index, size)
    width = math.prod(x.shape[depth:])
    rows, updates = (
        x.reshape(math.prod(x.shape[:depth]), width),
        updates.reshape(row.numel(), width),
    )
    index = row.reshape(-1, 1).expand(updates.shape)
    return scatter_elements(rows, index, updates, reduction=reduction).reshape(x.shape)


@operator("TensorScatter")
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    index = along(torch.arange(update.shape[axis]), axis, cache.ndim)
    if starts is not None:
        index = index + along(starts, 0, cache.ndim)
    if mode == "circular":
        index = index % cache.shape[axis]
    return cache.scatter(axis, index.expand(update.shape), update)


@operator("OneHot", numbers=["depth"], fixed=["indices", "values"])
def one_hot(indices: Tensor, depth: Any, values: Tensor, *, axis: int = -1, call: Call) -> Tensor:
    count = torch.sym_int(single(depth))
    index = _from_front(indices, count) if call.node.opset >= 11 else indices.long()
    is_on = index.unsqueeze(axis) == along(torch.arange(count), axis, index.ndim + 1)
    return torch.where(is_on, values[1], values[0])


@operator("ReverseSequence", moves=["x"])
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    time = along(torch.arange(x.shape[time_axis]), time_axis, x.ndim)
    ends = along(lengths.long(), batch_axis, x.ndim)
    return x.gather(time_axis, torch.where(time < ends, ends - 1 - time, time).expand(x.shape))


@operator("TopK", numbers=["k"])
def top_k(
    x: Tensor, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    # Of equal entries the first comes first, which torch.topk does not promise.
    values, indices = x.sort(dim=axis, descending=bool(largest), stable=True)
    return values.narrow(axis, 0, single(k)), indices.narrow(axis, 0, single(k))


@operator("NonZero")
def non_zero(x: Tensor) -> Tensor:
    return x.nonzero().t()


@operator("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    index = condition.nonzero()[:, 0]
    return x.flatten().index_select(0, index) if axis is None else x.index_select(axis, index)


@operator("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, ...]:
    x = x.flatten() if axis is None else x
    _, inverse, counts = x.detach().unique(return_inverse=True, return_counts=True, dim=axis)
    places = torch.arange(inverse.shape[0])
    first = torch.zeros_like(counts).scatter_reduce(0, inverse, places, "amin", include_self=False)
    if not sorted:
        first, order = first.sort()
        inverse, counts = order.argsort()[inverse], counts[order]
    return x.index_select(axis or 0, first), first, inverse, counts
