"""Fake quantisation, whose gradient passes straight through the rounding."""

from __future__ import annotations

import math
from typing import Any

from trainmod.errors import ExportError
from trainmod.frontends.torch.operators.rules.registry import Result, rule
from trainmod.ir import ops
from trainmod.ir import primitives as prims
from trainmod.ir.ops import Operand
from trainmod.ir.value import BOOL, Value

_LEAST_SCALE = 6.1e-5


@rule("fake_quantize_per_tensor_affine_cachemask")
def per_tensor(
    outs: list[Result], x: Value, scale: Operand, zero: Operand, low: int, high: int
) -> list[Value]:
    level = ops.unary(prims.ROUND, x * (1.0 / ops.as_value(scale, x.dtype))) + zero
    kept = ops.clamp(level, low, high)
    return [(kept - zero) * scale, ops.eq(kept, level)]


@rule("fake_quantize_per_channel_affine_cachemask")
def per_channel(
    outs: list[Result], x: Value, scale: Value, zero: Value, axis: int, low: int, high: int
) -> list[Value]:
    scale, zero = ops.along(scale, axis, x.rank), ops.along(zero, axis, x.rank)
    return per_tensor(outs, x, scale, zero, low, high)


@rule("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
def switchable(
    outs: list[Result], x: Value, scale: Value, zero: Value, is_on: Value, low: int, high: int
) -> list[Value]:
    rounded = per_tensor(outs, x, ops.reshape(scale, ()), ops.reshape(zero, ()), low, high)
    return _switched(is_on, x, *rounded)


def _switched(switch: Value, x: Value, rounded: Value, is_inside: Value) -> list[Value]:
    is_on = ops.cast(ops.reshape(switch, ()), BOOL)
    return [ops.where(is_on, rounded, x), is_inside | ~is_on]


@rule("_fused_moving_avg_obs_fq_helper")
def observed(
    outs: list[Result],
    x: Value,
    observes: Value,
    rounds: Value,
    least: Value,
    most: Value,
    scale: Value,
    zero: Value,
    rate: float,
    low: int,
    high: int,
    axis: int,
    by_channel: bool,
    symmetric: bool,
) -> list[Any]:
    """Move the running range towards that of `x`, choose a scale and zero for it, and round."""
    if 0 in least.shape:
        raise ExportError(
            "an observer of quantisation-aware training has not seen a batch, so its buffers do "
            "not have their sizes yet. Run the prepared model once before the export."
        )
    others = [i for i in range(x.rank) if not (by_channel and i == axis % x.rank)]
    ends = []
    for op, old in ((prims.AMIN, least), (prims.AMAX, most)):
        now = ops.reshape(ops.reduce(op, x, others), old.shape)
        moved = ops.where(ops.eq(abs(old), math.inf), now, old + rate * (now - old))
        ends.append(ops.where(ops.reshape(observes, ()), moved, old))
    chosen = _scale_and_zero(ends[0], ends[1], low, high, symmetric)
    scale, zero = (
        ops.where(ops.reshape(rounds, ()), ops.reshape(new, old.shape), old)
        for new, old in zip(chosen, (scale, zero), strict=True)
    )
    if by_channel:
        rounded = per_channel(outs, x, scale, zero, axis, low, high)
    else:
        rounded = per_tensor(outs, x, ops.reshape(scale, ()), ops.reshape(zero, ()), low, high)
    return [*_switched(rounds, x, *rounded), *enumerate((*ends, scale, zero), start=3)]


def _scale_and_zero(
    least: Value, most: Value, low: int, high: int, symmetric: bool
) -> tuple[Value, Value]:
    """As PyTorch's fused kernel chooses them. The range is widened to hold 0."""
    levels = high - low
    least, most = ops.clamp(least, high=0), ops.clamp(most, low=0)
    is_centred = (least < 0) & (most > 0) & symmetric
    centred = ops.maximum(least / -(levels // 2 + 1), most / (levels // 2))
    scale = ops.where(is_centred, centred, (most - least) / levels)
    scale = ops.where(ops.eq(1 / scale, math.inf), 0.1, scale)
    zero = ops.where(is_centred, (low + high) / 2, low - least / scale)
    return ops.clamp(scale, low=_LEAST_SCALE), ops.unary(prims.ROUND, ops.clamp(zero, low, high))
