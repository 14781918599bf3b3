"""Fake quantisation, whose gradient passes straight through the rounding."""

from __future__ import annotations

from trainmod.frontends.torch.operators.rules.registry import Result, rule
from trainmod.ir import ops
from trainmod.ir import primitives as prims
from trainmod.ir.ops import Operand
from trainmod.ir.value import Value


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
