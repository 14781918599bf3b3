"""Max pooling over uneven windows, and along one axis without fixing its length."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from trainmod.frontends.torch import compat


def _maxima_from(x: Tensor, starts: list[Tensor], lasts: list[Tensor], taps: Any) -> Any:
    """Max pooling over windows that lie unevenly, one axis at a time and the last first.

    For each axis, a window is `taps` entries from its start, but goes no further than its last.
    """
    image, positions = x.shape[-len(starts) :], None
    for i in reversed(range(len(starts))):
        axis, trailing = i - len(starts), (1,) * (len(starts) - 1 - i)
        index = (starts[i][..., None] + torch.arange(taps[i])).minimum(lasts[i][..., None])
        if index.ndim == 2:
            windows = x.index_select(axis, index.flatten())
        else:
            spread = index.view(*index.shape[:-2], *(1,) * i, index.shape[-2] * taps[i], *trailing)
            windows = x.gather(axis, spread.expand(*x.shape[:axis], -1, *x.shape[axis:][1:]))
        x, tap = windows.unflatten(axis, index.shape[-2:]).max(axis)
        place = tap + starts[i].view(*index.shape[:-2], *(1,) * i, index.shape[-2], *trailing)
        inner = 0 if positions is None else positions.gather(axis, place)
        positions = place * math.prod(image[i + 1 :]) + inner
    return x, positions


def adaptive_max_pool(x: Tensor, pooled: list[int]) -> Any:
    if all(isinstance(count, int) and count == 1 for count in pooled):
        shape = (*x.shape[: -len(pooled)], *pooled)
        return tuple(result.view(shape) for result in x.flatten(-len(pooled)).max(-1))
    starts, lasts, taps = [], [], []
    for size, count in zip(x.shape[-len(pooled) :], pooled, strict=True):
        starts.append(torch.arange(count) * size // count)
        lasts.append(((torch.arange(count) + 1) * size - 1) // count)
        longest = (size + count - 1) // count
        taps.append(longest if compat.statically_known_true(size % count == 0) else longest + 1)
    return _maxima_from(x, starts, lasts, taps)


def fractional_max_pool(x: Tensor, kernel: list[int], pooled: list[int], draws: Tensor) -> Any:
    rank, starts = len(pooled), []
    draws = draws[: x.shape[0]] if x.ndim == rank + 2 else draws[0]
    by_axis = draws[..., None].unbind(-2)
    if rank == 2:  # the 2-D kernel takes the width's draw first
        by_axis = by_axis[::-1]
    for i, draw in enumerate(by_axis):
        room, place = x.shape[i - rank] - kernel[i], torch.arange(pooled[i])
        step = torch.scalar_tensor(room) / max(pooled[i] - 1, 1)
        start = ((place + draw) * step).long() - (draw * step).long()
        starts.append(torch.where(place == pooled[i] - 1, room, start))
    return _maxima_from(x, starts, [s + k for s, k in zip(starts, kernel, strict=True)], kernel)


def max_pool1d(
    x: Tensor,
    kernel: Any,
    stride: Any = (),
    padding: Any = (0,),
    dilation: Any = (1,),
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    options = (1, *kernel), (1, *(stride or kernel)), (0, *padding), (1, *dilation)
    values, positions = torch.ops.aten.max_pool2d_with_indices(x.unsqueeze(-2), *options, ceil_mode)
    return values.squeeze(-2), positions.squeeze(-2)


SUBSTITUTES = compat.by_overload(
    {
        "max_pool1d.default": lambda *args: max_pool1d(*args)[0],
        "max_pool1d_with_indices.default": max_pool1d,
        "adaptive_max_pool1d.default": adaptive_max_pool,
        "adaptive_max_pool2d.default": adaptive_max_pool,
        "adaptive_max_pool3d.default": adaptive_max_pool,
        "fractional_max_pool2d.default": fractional_max_pool,
        "fractional_max_pool3d.default": fractional_max_pool,
    }
)
