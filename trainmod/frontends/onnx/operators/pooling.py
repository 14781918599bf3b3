"""Pooling."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainmod.frontends.onnx.graph import UnsupportedError
from trainmod.frontends.onnx.operators.convolution import convolve
from trainmod.frontends.onnx.operators.registry import Call, operator
from trainmod.frontends.onnx.operators.windows import Window, padded
from trainmod.frontends.onnx.values import (
    Size,
)

_MAX_POOLS: dict[int, Callable[..., Any]] = {1: F.max_pool1d, 2: F.max_pool2d, 3: F.max_pool3d}
_AVERAGE_POOLS: dict[int, Callable[..., Any]] = {1: F.avg_pool1d, 2: F.avg_pool2d, 3: F.avg_pool3d}


def _is_torchs(window: Window) -> bool:
    """Whether torch's pools can do the padding."""
    pairs = zip(window.before, window.kernel, strict=True)
    return window.is_symmetric and all(2 * amount <= size for amount, size in pairs)


def _overhang(x: Tensor, window: Window, ceil_mode: int) -> list[Size]:
    """How far the last window reaches past the padding. It may not start past the image."""
    amounts = []
    for axis, size in enumerate(x.shape[2:]):
        stride, before = window.strides[axis], window.before[axis]
        room = before + size + window.after[axis] - window.spans[axis]
        last = torch.sym_min((room + stride - 1) // stride, (before + size - 1) // stride)
        amounts.append(torch.sym_max(last * stride - room, 0) if ceil_mode else 0)
    return amounts


def _with_padding(x: Tensor, window: Window, ceil_mode: int, value: float) -> Tensor:
    overhang = _overhang(x, window, ceil_mode)
    after = [a + b for a, b in zip(window.after, overhang, strict=True)]
    return padded(x, window.before, after, value)


def _sums(x: Tensor, window: Window) -> Tensor:
    """The sum of each window of an image that is already padded."""
    if set(window.dilations) == {1}:
        means: Tensor = _AVERAGE_POOLS[x.ndim - 2](x, window.kernel, window.strides)
        return means * math.prod(window.kernel)
    ones = x.new_ones(x.shape[1], 1, *window.kernel)
    return convolve(x, ones, group=x.shape[1], strides=window.strides, dilations=window.dilations)


@operator("MaxPool", moves=["x"])
def max_pool(
    x: Tensor, *, ceil_mode: int = 0, storage_order: int = 0, call: Call, **options: Any
) -> Any:
    window = Window.over(x.shape[2:], **options)
    pool = functools.partial(
        _MAX_POOLS[x.ndim - 2],
        kernel_size=window.kernel,
        stride=window.strides,
        dilation=window.dilations,
    )
    floats = x if x.is_floating_point() else x.float()
    if _is_torchs(window) and not call.wants(1):
        return pool(floats, padding=window.before, ceil_mode=bool(ceil_mode)).to(x.dtype)
    image = _with_padding(floats, window, ceil_mode, -math.inf)
    if not call.wants(1):
        return pool(image).to(x.dtype)
    result, chosen = pool(image, return_indices=True)
    # Each entry's index in the whole of `x`, where the spatial axes may count in reverse.
    spatial = list(range(2, x.ndim))
    order = [0, 1, *(spatial[::-1] if storage_order else spatial)]
    places = torch.arange(x.numel()).reshape([x.shape[axis] for axis in order]).permute(order)
    places = _with_padding(places, window, ceil_mode, 0).flatten(2)
    return result.to(x.dtype), places.gather(2, chosen.flatten(2)).reshape(chosen.shape)


@operator("AveragePool")
def average_pool(
    x: Tensor, *, ceil_mode: int = 0, count_include_pad: int = 0, **options: Any
) -> Any:
    window = Window.over(x.shape[2:], **options)
    if _is_torchs(window) and set(window.dilations) == {1} and x.ndim < 5:
        pool = _AVERAGE_POOLS[x.ndim - 2]
        return pool(
            x,
            window.kernel,
            window.strides,
            window.before,
            bool(ceil_mode),
            bool(count_include_pad),
        )
    if ceil_mode and count_include_pad and set(window.dilations) != {1}:
        raise UnsupportedError("runtimes differ on dilations with ceil_mode and count_include_pad")
    counted = padded(x.new_ones(1, 1, *x.shape[2:]), window.before, window.after, count_include_pad)
    counted = padded(counted, [0] * len(window.kernel), _overhang(x, window, ceil_mode))
    return _sums(_with_padding(x, window, ceil_mode, 0), window) / _sums(counted, window)


@operator("LpPool")
def lp_pool(x: Tensor, *, p: int = 2, ceil_mode: int = 0, **options: Any) -> Tensor:
    window = Window.over(x.shape[2:], **options)
    return _sums(_with_padding(x.abs().pow(p), window, ceil_mode, 0), window).pow(1 / p)


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.ndim)), keepdim=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.ndim)), keepdim=True)


@operator("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Any:
    return torch.linalg.vector_norm(x, p, list(range(2, x.ndim)), keepdim=True)


@operator("MaxUnpool", numbers=["output_shape"])
def max_unpool(x: Tensor, indices: Tensor, output_shape: Any = None, **options: Any) -> Tensor:
    window = Window.over(x.shape[2:], **options)
    axes = zip(x.shape[2:], window.strides, window.kernel, window.before, window.after, strict=True)
    sizes = [(n - 1) * stride + k - before - after for n, stride, k, before, after in axes]
    shape = output_shape or [*x.shape[:2], *sizes]
    return x.new_zeros(math.prod(shape)).scatter(0, indices.flatten(), x.flatten()).reshape(shape)
