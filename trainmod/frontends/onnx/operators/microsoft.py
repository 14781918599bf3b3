"""ONNX Runtime's own operators, which its quantisers and optimisers write."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainmod.frontends.onnx import dtypes
from trainmod.frontends.onnx.graph import UnsupportedError
from trainmod.frontends.onnx.operators.pooling import average_pool, global_average_pool
from trainmod.frontends.onnx.operators.products import gemm
from trainmod.frontends.onnx.operators.quantised import (
    dequantize,
    integer_matmul,
    quantize,
    quantize_dynamically,
)
from trainmod.frontends.onnx.operators.registry import Call, operator
from trainmod.frontends.onnx.values import (
    Levels,
)

_QUANTISATION = ["x_scale", "x_zero", "weight", "weight_scale", "weight_zero", "scale", "zero"]


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


@operator(
    "com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu", weights=["bias"]
)
def gelu(x: Tensor, bias: Tensor | None = None, *, call: Call) -> Tensor:
    is_fast = call.node.op.endswith("FastGelu")
    return F.gelu(_plus(x, bias), approximate="tanh" if is_fast else "none")


@operator("com.microsoft.QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * torch.sigmoid(alpha * x)


@operator("com.microsoft.FusedMatMul", weights=["x", "weight"])
def fused_matmul(
    x: Tensor, weight: Tensor, *, transBatchA: int = 0, transBatchB: int = 0, **options: Any
) -> Tensor:
    x = x.movedim(0, -2) if transBatchA else x
    return gemm(x, weight.movedim(0, -2) if transBatchB else weight, **options)


@operator("com.microsoft.SkipLayerNormalization", weights=["weight", "bias", "skip_bias"])
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    skip_bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = _plus(x + skip, skip_bias)
    variance, mean = torch.var_mean(total, -1, correction=0, keepdim=True)
    result = F.layer_norm(total, weight.shape, weight, bias, epsilon)
    return result, mean, (variance + epsilon).rsqrt(), total


@operator(
    "com.microsoft.MatMulIntegerToFloat", raw=["x", "weight"], fixed=_QUANTISATION, weights=["bias"]
)
def integer_matmul_to_float(
    x: Any,
    weight: Any,
    x_scale: Tensor,
    weight_scale: Tensor,
    x_zero: Any = None,
    weight_zero: Any = None,
    bias: Tensor | None = None,
) -> Tensor:
    return _plus(
        integer_matmul(x, weight, x_zero, weight_zero).floats * (x_scale * weight_scale), bias
    )


@operator("com.microsoft.DynamicQuantizeMatMul", fixed=_QUANTISATION, weights=["bias"])
def dynamic_matmul(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Any = None,
    bias: Tensor | None = None,
) -> Tensor:
    levels, scale, zero = quantize_dynamically(x)
    return integer_matmul_to_float(levels, weight, scale, weight_scale, zero, weight_zero, bias)


def _unpacked(packed: Tensor, bits: int) -> Tensor:
    """Each byte as its fields of `bits` bits, the lowest first, in floats."""
    shifted = (
        packed.float()[..., None] / torch.tensor([2.0**i for i in range(0, 8, bits)])
    ).floor()
    return (shifted - (shifted / 2**bits).floor() * 2**bits).flatten(-2)


@operator("com.microsoft.MatMulNBits", fixed=_QUANTISATION, weights=["bias"])
def packed_matmul(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    if groups is not None or 8 % bits:
        raise UnsupportedError("it has g_idx, or fields that do not divide a byte")
    levels = _unpacked(weight, bits).reshape(N, -1, block_size)
    zero: Any = 2 ** (bits - 1)
    if weight_zero is not None:
        zero = weight_zero if weight_zero.is_floating_point() else _unpacked(weight_zero, bits)
        zero = zero.reshape(N, -1, 1)[:, : levels.shape[1]]
    rows = ((levels - zero) * weight_scale.reshape(N, -1, 1)).flatten(1)[:, :K]
    return F.linear(x, rows.to(x.dtype), bias)


@operator("com.microsoft.QGemm", raw=["x", "weight"], fixed=[*_QUANTISATION, "bias"])
def quantised_gemm(
    x: Any,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Any,
    weight_scale: Tensor,
    weight_zero: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    **options: Any,
) -> Any:
    rows = dequantize(weight, weight_scale, weight_zero, axis=0 if options.get("transB") else 1)
    if bias is not None:
        bias = bias * (options.get("alpha", 1.0) * x_scale * weight_scale)
    result = gemm(dequantize(x, x_scale, x_zero), rows, bias, **options)
    return result if scale is None else quantize(result, scale, zero)


@operator(
    "com.microsoft.QLinearAdd", "com.microsoft.QLinearMul", raw=["x", "weight"], fixed=_QUANTISATION
)
def quantised_arithmetic(
    x: Any,
    x_scale: Tensor,
    x_zero: Any,
    weight: Any,
    weight_scale: Tensor,
    weight_zero: Any,
    scale: Tensor,
    zero: Any = None,
    *,
    call: Call,
) -> Levels:
    a, b = dequantize(x, x_scale, x_zero), dequantize(weight, weight_scale, weight_zero)
    result = a + b if call.node.op.endswith("Add") else a * b
    return quantize(result, scale, zero, output_dtype=dtypes.code_of(x.dtype))


_BETWEEN_QUANTISERS: dict[str, Callable[..., Tensor]] = {
    "com.microsoft.QLinearAveragePool": average_pool,
    "com.microsoft.QLinearGlobalAveragePool": global_average_pool,
    "com.microsoft.QLinearLeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "com.microsoft.QLinearSigmoid": torch.sigmoid,
}


@operator(*_BETWEEN_QUANTISERS, raw=["x"], fixed=_QUANTISATION)
def between_quantisers(
    x: Any,
    x_scale: Tensor,
    x_zero: Any,
    scale: Tensor,
    zero: Any = None,
    *,
    channels_last: int = 0,
    call: Call,
    **options: Any,
) -> Levels:
    function, floats = _BETWEEN_QUANTISERS[call.node.op], dequantize(x, x_scale, x_zero)
    if channels_last:
        result = function(floats.movedim(-1, 1), **options).movedim(1, -1)
    else:
        result = function(floats, **options)
    return quantize(result, scale, zero, output_dtype=dtypes.code_of(x.dtype))
