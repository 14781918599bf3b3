"""Quantised tensors and products. A gradient passes straight through the rounding."""

from __future__ import annotations

from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor

from trainmod.frontends.onnx import dtypes
from trainmod.frontends.onnx.operators.convolution import convolve
from trainmod.frontends.onnx.operators.indexing import along
from trainmod.frontends.onnx.operators.registry import operator
from trainmod.frontends.onnx.values import (
    Levels,
    as_tensor,
)


def _floats(x: Any) -> Tensor:
    return x.floats if isinstance(x, Levels) else as_tensor(x).float()


def _spread(factor: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point for the whole tensor, each index or each block, to broadcast to `x`."""
    if block_size:
        return factor.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    if factor.numel() == 1:
        return factor.reshape(())
    return along(factor, axis, x.ndim) if factor.ndim == 1 else factor


def _centred(x: Any, zero: Any, axis: int, block_size: int = 0) -> Tensor:
    levels = _floats(x)
    return levels if zero is None else levels - _spread(_floats(zero), levels, axis, block_size)


def _rounded(exact: Tensor, zero: Tensor | float, code: int) -> Levels:
    """The levels nearest to `exact + zero`. Where they saturate there is no gradient."""
    dtype, least, greatest = dtypes.levels_of(code)
    level = exact.detach().round() + zero
    kept = level.clamp(least, greatest)
    return Levels(torch.where(level == kept, kept + (exact - exact.detach()), kept), dtype)


@operator("QuantizeLinear", "com.microsoft.QuantizeLinear", fixed=["scale", "zero"])
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Levels:
    code = output_dtype or dtypes.code_of(torch.uint8 if zero is None else zero.dtype)
    offset = 0.0 if zero is None else _spread(zero.float(), x, axis, block_size)
    return _rounded(x / _spread(scale, x, axis, block_size), offset, code)


@operator(
    "DequantizeLinear", "com.microsoft.DequantizeLinear", raw=["x"], fixed=["x", "scale", "zero"]
)
def dequantize(
    x: Any,
    scale: Tensor,
    zero: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    levels = _centred(x, zero, axis, block_size)
    result = levels * _spread(scale, levels, axis, block_size)
    return result.to(dtypes.dtype_of(output_dtype) if output_dtype else scale.dtype)


@operator("DynamicQuantizeLinear")
def quantize_dynamically(x: Tensor) -> tuple[Levels, Tensor, Tensor]:
    low, high = x.detach().min().clamp(max=0), x.detach().max().clamp(min=0)
    scale = torch.where(high == low, 1.0, (high - low) / 255)
    zero = (-low / scale).round().clamp(0, 255)
    return _rounded(x / scale, zero, TensorProto.UINT8), scale, zero.to(torch.uint8)


_PRODUCT = {"raw": ["x", "weight"], "fixed": ["x", "weight", "x_zero", "weight_zero"]}
_SCALED_PRODUCT = _PRODUCT | {
    "fixed": [*_PRODUCT["fixed"], "x_scale", "weight_scale", "scale", "zero", "bias"]
}


@operator("MatMulInteger", **_PRODUCT)
def integer_matmul(x: Any, weight: Any, x_zero: Any = None, weight_zero: Any = None) -> Levels:
    return Levels(_centred(x, x_zero, -2) @ _centred(weight, weight_zero, -1), torch.int32)


@operator("ConvInteger", **_PRODUCT)
def integer_convolution(
    x: Any, weight: Any, x_zero: Any = None, weight_zero: Any = None, **options: Any
) -> Levels:
    result = convolve(_centred(x, x_zero, 1), _centred(weight, weight_zero, 0), **options)
    return Levels(result, torch.int32)


@operator("QLinearMatMul", **_SCALED_PRODUCT)
def quantised_matmul(
    x: Any,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Any,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Levels:
    sums = integer_matmul(x, weight, x_zero, weight_zero).floats
    factor = _spread(x_scale, sums, -2) * _spread(weight_scale, sums, -1) / scale
    return _rounded(sums * factor, zero.float(), dtypes.code_of(zero.dtype))


@operator("QLinearConv", **_SCALED_PRODUCT)
def quantised_convolution(
    x: Any,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Any,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **options: Any,
) -> Levels:
    sums = integer_convolution(x, weight, x_zero, weight_zero, **options).floats
    sums = sums if bias is None else sums + along(bias.float(), 1, sums.ndim)
    factor = x_scale * _spread(weight_scale, sums, 1) / scale
    return _rounded(sums * factor, zero.float(), dtypes.code_of(zero.dtype))
