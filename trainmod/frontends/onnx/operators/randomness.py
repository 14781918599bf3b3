"""Dropout and random numbers. They are torch's draws."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from onnx import TensorProto
from torch import Tensor

from trainmod.frontends.onnx import dtypes
from trainmod.frontends.onnx.graph import UnsupportedError
from trainmod.frontends.onnx.operators.registry import Call, operator
from trainmod.frontends.onnx.values import (
    is_traced,
)


def _refuse_seed(seed: float | None) -> None:
    if seed is not None:
        raise UnsupportedError("it asks for the numbers of one seed, which differ between runtimes")


@operator("Dropout", settings=["ratio", "training_mode"], is_pure=False)
def dropout(
    x: Tensor, ratio: Any = None, training_mode: Any = False, *, seed: int | None = None, call: Call
) -> tuple[Tensor, Tensor | None]:
    """It drops only if the file says so, and then not in eval mode, unless an input says so."""
    ratio = 0.5 if ratio is None else ratio
    if isinstance(training_mode, Tensor):
        ratio = ratio * training_mode
        if is_traced(ratio) or ratio != 0:
            _refuse_seed(seed)
    elif not (training_mode and call.runner.training):
        return x, torch.ones_like(x, dtype=torch.bool) if call.wants(1) else None
    if not isinstance(ratio, Tensor) and not call.wants(1):
        return F.dropout(x, ratio), None
    is_kept = torch.rand_like(x) >= ratio
    return x * is_kept / (1 - ratio), is_kept


def _layout(like: Any, shape: Sequence[int], dtype: int | None, call: Call) -> dict[str, Any]:
    """The shape and type of a draw: those that are given, or else those of `like`."""
    default = call.dtype(TensorProto.FLOAT) if like is None else like.dtype
    return {
        "size": list(shape if like is None else like.shape),
        "dtype": default if dtype is None else call.dtype(dtype),
    }


@operator("RandomNormal", "RandomNormalLike", raw=["like"], fixed=["like"], is_pure=False)
def normal(
    like: Any = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    call: Call,
) -> Any:
    _refuse_seed(seed)
    return torch.randn(**_layout(like, shape, dtype, call)) * scale + mean


@operator("RandomUniform", "RandomUniformLike", raw=["like"], fixed=["like"], is_pure=False)
def uniform(
    like: Any = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    call: Call,
) -> Any:
    _refuse_seed(seed)
    return torch.rand(**_layout(like, shape, dtype, call)) * (high - low) + low


@operator("Bernoulli", is_pure=False)
def bernoulli(
    p: Tensor, *, dtype: int | None = None, seed: float | None = None, call: Call
) -> Tensor:
    _refuse_seed(seed)
    return (torch.rand_like(p) < p).to(p.dtype if dtype is None else call.dtype(dtype))


@operator("Multinomial", is_pure=False)
def multinomial(
    logits: Tensor,
    *,
    dtype: int = TensorProto.INT32,
    sample_size: int = 1,
    seed: float | None = None,
) -> Tensor:
    _refuse_seed(seed)
    return logits.softmax(1).multinomial(sample_size, replacement=True).to(dtypes.dtype_of(dtype))
