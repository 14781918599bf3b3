"""`interpolate`, one axis at a time: a small matrix product, or gathers along a long axis.

Positions are computed in float32 and in PyTorch's order, so that they round to the same pixels.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trainmod.frontends.torch.compat import by_overload, optimization_hint, statically_known_true

# Up to this length, a dense product is faster than gathering and scattering.
_LONGEST_DENSE = 384

# (x, axis, the new size, the scale factor if one was given, align_corners) -> x, resampled
Resampler = Callable[[Tensor, int, Any, float | None, bool], Tensor]


def _step(size: Any, new: Any, factor: float | None, align_corners: bool) -> Tensor:
    """How far apart the result's entries lie in the input."""
    old, count = (torch.scalar_tensor(n, dtype=torch.float32) for n in (size, new))
    if align_corners:
        return torch.where(count > 1, (old - 1) / (count - 1).clamp_min(1), 0.0)
    return torch.scalar_tensor(1 / factor, dtype=torch.float32) if factor else old / count


def _sources(size: Any, new: Any, factor: float | None, align_corners: bool) -> Tensor:
    step, place = _step(size, new, factor, align_corners), torch.arange(new, dtype=torch.float32)
    return step * place if align_corners else step * (place + 0.5) - 0.5


def _is_short(size: Any) -> bool:
    return optimization_hint(size) <= _LONGEST_DENSE


def _multiplied(x: Tensor, axis: int, matrix: Tensor) -> Tensor:
    """`matrix` is [new size, old size]. Only whole rows of `x` are moved."""
    if axis == x.ndim - 1:
        return x @ matrix.t()
    moved = x.movedim(axis, 0)
    return (matrix @ moved.flatten(1)).view(matrix.shape[0], *moved.shape[1:]).movedim(0, axis)


def _blended(x: Tensor, axis: int, first: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """The sum of each weight times the entry that many past `first`, or the nearest there is."""
    size = x.shape[axis]
    taps = [((first + i).clamp(0, size - 1), weight) for i, weight in enumerate(weights)]
    if _is_short(size):
        terms = [(index[:, None] == torch.arange(size)) * w[:, None] for index, w in taps]
        return _multiplied(x, axis, functools.reduce(torch.add, terms))
    shape = (-1,) + (1,) * (x.ndim - 1 - axis)
    return functools.reduce(torch.add, (x.index_select(axis, i) * w.view(shape) for i, w in taps))


class _Pick(torch.autograd.Function):
    """`index_select`, with a product in place of the scatter in its backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: int, index: Tensor) -> Tensor:
        ctx.axis, ctx.index, ctx.size = axis, index, x.shape[axis]
        return x.index_select(axis, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        matrix = (torch.arange(ctx.size)[:, None] == ctx.index).to(gradient.dtype)
        return _multiplied(gradient, ctx.axis, matrix), None, None


def _nearest(offset: float, x: Tensor, axis: int, new: Any, factor: float | None, _: bool) -> Any:
    size = x.shape[axis]
    if not offset and statically_known_true(new == size):
        return x
    times = optimization_hint(new) // optimization_hint(size)
    if not offset and statically_known_true(new == 2 * size):
        factor = 2.0  # whatever was asked for, as in PyTorch
    repeats = factor in (None, times) and statically_known_true(new == times * size)
    if repeats and (axis < x.ndim - 1 or not _is_short(size)):
        shape = (*x.shape[: axis + 1], times, *x.shape[axis + 1 :])
        return x.unsqueeze(axis + 1).expand(shape).flatten(axis, axis + 1)
    place = torch.arange(new, dtype=torch.float32) + offset
    index = (place * _step(size, new, factor, False)).floor().long().clamp_max(size - 1)
    return _Pick.apply(x, axis, index) if _is_short(size) else torch.index_select(x, axis, index)


def _linear(x: Tensor, axis: int, new: Any, factor: float | None, align_corners: bool) -> Tensor:
    if statically_known_true(new == x.shape[axis]):
        return x
    source = _sources(x.shape[axis], new, factor, align_corners).clamp_min(0)
    t = source - source.floor()
    return _blended(x, axis, source.floor().long(), (1 - t, t))


def _cubic_kernel(distance: Tensor, a: float) -> Tensor:
    d = distance.abs()
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
    return torch.where(d < 1, near, torch.where(d < 2, far, 0.0))


def cubic_weights(t: Tensor) -> list[Tensor]:
    """Of the four entries around a point that lies `t` past the second."""
    a = -0.75
    near = [((a + 2) * d - (a + 3)) * d * d + 1 for d in (t, 1 - t)]
    far = [(((d - 5) * d + 8) * d - 4) * a for d in (t + 1, 2 - t)]
    return [far[0], *near, far[1]]


def _cubic(x: Tensor, axis: int, new: Any, factor: float | None, align_corners: bool) -> Tensor:
    source = _sources(x.shape[axis], new, factor, align_corners)
    return _blended(x, axis, source.floor().long() - 1, cubic_weights(source - source.floor()))


def _antialiased(
    kernel: Callable[[Tensor], Tensor],
    x: Tensor,
    axis: int,
    new: Any,
    factor: float | None,
    align_corners: bool,
) -> Tensor:
    size = x.shape[axis]
    if statically_known_true(new == size):
        return x
    step = _step(size, new, factor, align_corners)
    centres = step * (torch.arange(new)[:, None] + 0.5)
    weights = kernel((torch.arange(size) + 0.5 - centres) / step.clamp_min(1))
    return _multiplied(x, axis, weights / weights.sum(1, keepdim=True))


def _interpolate(name: str, x: Tensor, sizes: Any, *options: Any) -> Tensor:
    if not x.is_floating_point() and "nearest" not in name:
        raise NotImplementedError(f"{name} of integers is not supported")
    align_corners, *factors = (False, *options) if "nearest" in name else options
    # They come as one list, or one by one with the last perhaps left out.
    factors = factors[0] if factors and isinstance(factors[0], list) else factors
    if sizes is None:
        sizes = [
            size * int(factor) if factor % 1 == 0 else math.floor(size * factor)
            for size, factor in zip(x.shape[2:], factors, strict=True)
        ]
    result = x
    for axis in reversed(range(2, x.ndim)):
        factor = factors[axis - 2] if axis - 2 < len(factors) else None
        result = _RESAMPLERS[name](result, axis, sizes[axis - 2], factor, align_corners)
    return x.clone() if result is x else result.contiguous()


def _triangle_kernel(distance: Tensor) -> Tensor:
    return (1 - distance.abs()).clamp_min(0)


def _lanczos_kernel(distance: Tensor) -> Tensor:
    return torch.where(distance.abs() < 3, distance.sinc() * (distance / 3).sinc(), 0.0)


_RESAMPLERS: dict[str, Resampler] = {
    "upsample_nearest1d": functools.partial(_nearest, 0.0),
    "upsample_nearest2d": functools.partial(_nearest, 0.0),
    "upsample_nearest3d": functools.partial(_nearest, 0.0),
    "_upsample_nearest_exact1d": functools.partial(_nearest, 0.5),
    "_upsample_nearest_exact2d": functools.partial(_nearest, 0.5),
    "_upsample_nearest_exact3d": functools.partial(_nearest, 0.5),
    "upsample_linear1d": _linear,
    "upsample_bilinear2d": _linear,
    "upsample_trilinear3d": _linear,
    "upsample_bicubic2d": _cubic,
    "_upsample_bilinear2d_aa": functools.partial(_antialiased, _triangle_kernel),
    "_upsample_bicubic2d_aa": functools.partial(_antialiased, lambda d: _cubic_kernel(d, -0.5)),
    "_upsample_lanczos2d_aa": functools.partial(_antialiased, _lanczos_kernel),
}
SUBSTITUTES = by_overload(
    {
        f"{name}.{overload}": functools.partial(_interpolate, name)
        for name in _RESAMPLERS
        for overload in ("default", "vec")
    }
)
