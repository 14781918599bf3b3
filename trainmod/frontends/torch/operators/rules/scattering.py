"""Writes by index that combine or fill, in terms of the plain gathers and scatters."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from trainmod.frontends.torch import compat
from trainmod.frontends.torch.operators.rules.registry import decomposition


def scatter_extreme(x: Tensor, axis: int, index: Tensor, source: Tensor, largest: bool) -> Tensor:
    """Each entry that is written to gets the most extreme of what is written there.

    Of several writes to one place the last stays, so they are made in order of size.
    """
    keys = source
    if not largest:
        keys = -source if source.is_floating_point() else ~source
    order = keys.argsort(dim=axis, stable=True)
    return x.scatter(axis, index.gather(axis, order), source.gather(axis, order))


def _scatter_product(x: Tensor, axis: int, index: Tensor, source: Tensor) -> Tensor:
    def total(terms: Tensor) -> Tensor:
        return torch.zeros_like(x, dtype=terms.dtype).scatter_add(axis, index, terms)

    if not x.is_floating_point():
        raise NotImplementedError("it multiplies integers")
    sign = 1 - 2 * (total((source < 0).long()) & 1)
    return x * sign * total(source.abs().log()).exp()


@decomposition("scatter_reduce")
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, *, include_self: bool = True
) -> Tensor:
    if 0 in index.shape:
        return x.clone()
    shape = x.shape
    x, index, source = (t if t.ndim else t[None] for t in (x, index, source))
    source = source[tuple(slice(size) for size in index.shape)]
    if how in ("amax", "amin"):
        written = scatter_extreme(x, dim, index, source, how == "amax")
        combine = torch.maximum if how == "amax" else torch.minimum
        return (combine(x, written) if include_self else written).reshape(shape)
    start = x if include_self else x.scatter(dim, index, int(how == "prod"))
    if how == "prod":
        return _scatter_product(start, dim, index, source).reshape(shape)
    total = start.scatter_add(dim, index, source)
    if how == "mean":
        counts = torch.full_like(x, include_self).scatter_add(dim, index, torch.ones_like(source))
        rounding = None if x.is_floating_point() else "floor"
        total = total.div(counts.clamp_min(1), rounding_mode=rounding)
    return total.reshape(shape)


@decomposition("scatter")
def scatter_multiply(x: Tensor, dim: int, index: Tensor, source: Any, **_: Any) -> Tensor:
    source = source if isinstance(source, Tensor) else x.new_full(index.shape, source)
    return scatter_reduce(x, dim, index, source, "prod")


@decomposition("index_reduce")
def index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, *how: str, **more: Any) -> Any:
    source = source if source.ndim else source[None]
    trailing = source.ndim - 1 - dim % source.ndim
    index = index.long().view(-1, *(1,) * trailing).expand(source.shape)
    return scatter_reduce(x, dim, index, source, *how, **more)


@decomposition("take")
def take(x: Tensor, index: Tensor) -> Tensor:
    if not index.numel():
        return x.new_zeros(index.shape)
    return x.reshape(-1)[index.flatten()].view(index.shape)


@decomposition("put")
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    if not index.numel():
        return x.clone()
    return x.reshape(-1).index_put((index.flatten(),), source.flatten(), accumulate).view(x.shape)


@decomposition("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    # Entry 0 is what the places outside the mask read.
    table = torch.constant_pad_nd(source.flatten(), (1, 0))
    index = torch.where(mask, mask.flatten().cumsum(0).view(mask.shape), 0)
    return torch.where(mask, table[index], x)


@decomposition("masked_scatter_backward")
def masked_scatter_backward(gradient: Tensor, mask: Tensor, shape: list[int]) -> Tensor:
    mask = mask.expand(gradient.shape).flatten()
    index, size = torch.where(mask, mask.cumsum(0), 0), math.prod(shape)
    return gradient.new_zeros(size + 1).scatter(0, index, gradient.flatten())[1:].view(shape)


@decomposition("max_unpool2d", "max_unpool3d")
def max_unpool(x: Tensor, index: Tensor, image: list[int], *_: Any) -> Tensor:
    outer = x.shape[: -len(image)]
    index, x = index.flatten(len(outer)), x.flatten(len(outer))
    return x.new_zeros(*outer, math.prod(image)).scatter(-1, index, x).view(*outer, *image)


@decomposition("as_strided_scatter")
def strided_scatter(x: Tensor, source: Tensor, shape: Any, strides: Any, offset: Any = None) -> Any:
    if compat.view_base(x) is not None or not x.is_contiguous():
        raise NotImplementedError("it is given a view of other storage")
    x = x.clone()
    x.as_strided(shape, strides, offset).copy_(source)
    return x


@decomposition("repeat_interleave")
def repeat_interleave(counts: Tensor, *, output_size: int) -> Tensor:
    return torch.searchsorted(counts.cumsum(0), torch.arange(output_size), right=True)


@decomposition("histc")
def histc(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    if low == high:
        raise NotImplementedError("its range must be given")
    x = x.flatten()
    inside = (x >= low) & (x <= high)
    place = torch.where(inside, (x - low) * bins / (high - low), 0).long().clamp_max(bins - 1)
    return x.new_zeros(bins).scatter_add(0, place, inside.to(x.dtype))
