"""Convolutions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainmod.frontends.onnx.operators.indexing import along
from trainmod.frontends.onnx.operators.registry import operator
from trainmod.frontends.onnx.operators.windows import Window, padded

_CONVOLUTIONS = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
_TRANSPOSED = {1: F.conv_transpose1d, 2: F.conv_transpose2d, 3: F.conv_transpose3d}


@operator("Conv", weights=["weight", "bias"])
def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **options: Any,
) -> Tensor:
    window = Window.over(x.shape[2:], weight.shape[2:], **options)
    padding = window.before
    if not window.is_symmetric:
        x, padding = padded(x, window.before, window.after), [0] * len(padding)
    function = _CONVOLUTIONS[len(padding)]
    return function(x, weight, bias, window.strides, padding, window.dilations, group)


@operator("ConvTranspose", weights=["weight", "bias"])
def convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **options: Any,
) -> Tensor:
    sizes, rank = x.shape[2:], x.ndim - 2
    window = Window.over(sizes, weight.shape[2:], **options)
    extra = output_padding or [0] * rank
    whole = _TRANSPOSED[rank](x, weight, None, window.strides, 0, 0, group, window.dilations)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-rank:] or [n * s for n, s in zip(sizes, window.strides, strict=True)]
        totals = [n + e - w for n, e, w in zip(whole.shape[2:], extra, wanted, strict=True)]
        cuts = [torch.sym_max(total, 0) for total in totals]
        window = window.padded_by(cuts, more_after=auto_pad == "SAME_UPPER")
        extra = [e + cut - total for e, cut, total in zip(extra, cuts, totals, strict=True)]
    after = [e - n for e, n in zip(extra, window.after, strict=True)]
    result = padded(whole, [-n for n in window.before], after)
    return result if bias is None else result + along(bias, 1, x.ndim)


@operator("Col2Im", numbers=["image_shape", "block_shape"])
def columns_to_image(x: Tensor, image_shape: Any, block_shape: Any, **options: Any) -> Tensor:
    window = Window.over(image_shape, block_shape, **options)
    rank, taps = len(block_shape), math.prod(block_shape)
    sizes = [a + n + b for a, n, b in zip(window.before, image_shape, window.after, strict=True)]
    steps = list(zip(sizes, window.spans, window.strides, strict=True))
    counts = [(size - span) // stride + 1 for size, span, stride in steps]
    # Each tap of a block goes to its own place in it.
    places = torch.eye(taps, dtype=x.dtype).reshape(taps, 1, *block_shape)
    blocks = x.reshape(-1, taps, *counts)
    whole = _TRANSPOSED[rank](blocks, places, None, window.strides, 0, 0, 1, window.dilations)
    after = [n - m - cut for n, m, cut in zip(sizes, whole.shape[2:], window.after, strict=True)]
    return padded(whole, [-n for n in window.before], after).reshape(x.shape[0], -1, *image_shape)
