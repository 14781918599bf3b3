"""`grid_sample`, as gathers of whole rows of channels."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import torch
from torch import Tensor

from trainmod.frontends.torch.operators.composites.resampling import cubic_weights

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _brought_inside(at: Tensor, size: Any, padding: int, align_corners: bool) -> Tensor:
    if padding == _ZEROS:
        return at
    if padding == _REFLECTION:
        low = 0.0 if align_corners else -0.5
        span = torch.scalar_tensor(size - 1 if align_corners else size, dtype=at.dtype).clamp_min(1)
        distance = torch.where(at < low, low - at, at - low)
        turns = (distance / span).floor().detach()
        rest = distance - turns * span
        at = torch.where(turns - 2 * (turns / 2).floor() == 0, rest, span - rest) + low
    # Unlike a clamp, this passes no gradient on the border itself.
    last = torch.scalar_tensor(size - 1, dtype=at.dtype)
    return torch.where(at <= 0, 0.0, torch.where(at >= last, last, at))


def _taps(
    at: Tensor, size: Any, mode: int, padding: int, align_corners: bool
) -> list[tuple[Tensor, Tensor]]:
    """Along one axis, the pixels that a point reads and their weights."""
    at = (at + 1) / 2 * (size - 1) if align_corners else ((at + 1) * size - 1) / 2
    if mode == _CUBIC:
        floor = at.floor().detach()
        places = [_brought_inside(floor + i, size, padding, align_corners) for i in range(-1, 3)]
        weights = cubic_weights(at - floor)
    elif mode == _LINEAR:
        at = _brought_inside(at, size, padding, align_corners)
        floor = at.floor().detach()
        places, weights = [floor, floor + 1], [floor + 1 - at, at - floor]
    else:
        places, weights = (
            [_brought_inside(at, size, padding, align_corners).round().detach()],
            [at * 0 + 1],
        )
    taps = []
    for place, weight in zip(places, weights, strict=True):
        inside = (place >= 0) & (place < size)
        taps.append((torch.where(inside, place, 0.0).long(), weight * inside))
    return taps


def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    batch, channels, *image = x.shape
    if grid.shape[0] != batch or grid.shape[-1] != len(image) or grid.ndim != x.ndim:
        raise ValueError(f"a grid of shape {grid.shape} does not fit an input of {x.shape}")
    rows = x.movedim(1, -1).reshape(batch * math.prod(image), channels)
    points = grid.flatten(1, -2).unbind(-1)[::-1]
    axes = [
        _taps(at, size, mode, padding, align_corners)
        for at, size in zip(points, image, strict=True)
    ]
    sources, weights = [], []
    for corner in itertools.product(*axes):
        row = torch.arange(batch)[:, None]
        for (place, _), size in zip(corner, image, strict=True):
            row = row * size + place
        sources.append(row)
        weights.append(functools.reduce(torch.mul, (weight for _, weight in corner)))
    # One gather for all the corners, so that its gradient is one scatter.
    shares = torch.stack(weights)[..., None]
    corners = rows.index_select(0, torch.stack(sources).flatten())
    total = (corners.view(*shares.shape[:-1], channels) * shares).sum(0)
    return total.view(*grid.shape[:-1], channels).movedim(-1, 1).contiguous()
