"""Normalisations."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from trainmod.frontends.onnx.graph import UnsupportedError
from trainmod.frontends.onnx.operators.registry import Call, operator
from trainmod.frontends.onnx.values import (
    always,
)


@operator(
    "BatchNormalization",
    "com.microsoft.BatchNormInternal",
    weights=["weight", "bias"],
    fixed=["running_mean", "running_var"],
    is_pure=False,
)
def batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int | None = None,
    spatial: int = 1,
    call: Call,
) -> tuple[Tensor, ...]:
    """The batch's statistics are used only if the file says so, and then not in eval mode."""
    if not spatial:
        raise UnsupportedError("it has spatial=0")
    if training_mode is None:
        is_old_or_internal = call.node.opset < 14  # other domains' opsets are that low too
        training_mode = is_old_or_internal and len(call.node.outputs) > 1
    is_stored = all(map(call.runner.is_stored, call.node.inputs[3:]))
    rows = x[:, None] if x.ndim == 1 else x
    if not training_mode or (is_stored and not call.runner.training):
        result = F.batch_norm(rows, running_mean, running_var, weight, bias, eps=epsilon)
        return result.reshape(x.shape), *(running_mean, running_var) * 2
    result = F.batch_norm(rows, None, None, weight, bias, training=True, eps=epsilon)
    # Unlike torch, ONNX keeps the variance without Bessel's correction.
    variance, mean = torch.var_mean(rows.detach(), [0, *range(2, rows.ndim)], correction=0)
    new_mean = running_mean * momentum + mean * (1 - momentum)
    new_var = running_var * momentum + variance * (1 - momentum)
    if is_stored:
        running_mean.copy_(new_mean)
        running_var.copy_(new_var)
    return result.reshape(x.shape), new_mean, new_var, mean, variance


@operator("InstanceNormalization", weights=["weight", "bias"])
def instance_norm(x: Tensor, weight: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return group_norm(x, weight, bias, num_groups=x.shape[1], epsilon=epsilon)


@operator("GroupNormalization", weights=["weight", "bias"])
def group_norm(
    x: Tensor, weight: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5
) -> Tensor:
    # Before opset 21 there is one weight for each group, not for each channel.
    repeats = x.shape[1] // weight.shape[0]
    weight, bias = (w[:, None].expand(-1, repeats).flatten() for w in (weight, bias))
    return torch.group_norm(x, num_groups, weight, bias, epsilon)


@operator("LayerNormalization", weights=["weight", "bias"])
def layer_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    call: Call,
) -> tuple[Tensor, ...]:
    shape = x.shape[axis:]
    given = [w for w in (weight, bias) if w is not None]
    if all(
        w.ndim == len(shape) and all(always(a == b) for a, b in zip(w.shape, shape, strict=True))
        for w in given
    ):
        result = F.layer_norm(x, shape, weight, bias, epsilon)
    else:
        result = F.layer_norm(x, shape, eps=epsilon) * weight
        result = result if bias is None else result + bias
    if not (call.wants(1) or call.wants(2)):
        return (result,)
    variance, mean = torch.var_mean(x, list(range(-len(shape), 0)), correction=0, keepdim=True)
    return result, mean, (variance + epsilon).rsqrt()


@operator("RMSNormalization", "SimplifiedLayerNormalization", weights=["weight"])
def rms_norm(x: Tensor, weight: Tensor, *, axis: int = -1, epsilon: float = 1e-5) -> Tensor:
    return F.rms_norm(x, list(x.shape[axis:]), eps=epsilon) * weight


@operator("LpNormalization")
def lp_normalize(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(x, p, axis, keepdim=True)
    return x / torch.where(norm == 0, 1.0, norm)


@operator("LRN")
def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    squares = F.pad(x.square().movedim(1, -1), [(size - 1) // 2, size // 2])
    means = squares.unfold(-1, size, 1).mean(-1).movedim(-1, 1)
    return x / (bias + alpha * means).pow(beta)
