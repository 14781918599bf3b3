"""Matrix products."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from trainmod.frontends.onnx.operators.registry import operator

# Not one of ONNX's: a node that calls a submodule.
LAYER = "Linear"


@operator(LAYER, raw=["layer"])
def call_layer(x: Tensor, layer: nn.Module) -> Any:
    return layer(x)


@operator("MatMul", weights=["x", "weight"])
def matmul(x: Tensor, weight: Tensor) -> Tensor:
    return x @ weight


@operator("Gemm", weights=["x", "weight", "bias"])
def gemm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    result = (x.mT if transA and x.ndim > 1 else x) @ (weight.mT if transB else weight)
    result = result if alpha == 1 else alpha * result
    if bias is not None and beta != 0:
        result = result + (bias if beta == 1 else beta * bias)
    return result.to(x.dtype)


@operator("Einsum")
def einsum(*xs: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *xs).to(xs[0].dtype)


@operator("Det")
def determinant(x: Tensor) -> Tensor:
    result: Tensor = torch.linalg.det(x)
    return result
