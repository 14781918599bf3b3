"""Sums, extremes and running totals."""

from __future__ import annotations

from typing import Any

from trainmod.frontends.torch.operators.rules.registry import Result, rule
from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.primitive import Primitive
from trainmod.ir.value import BOOL, FLOAT, Value


def axes_of(x: Value, axes: Any) -> list[int]:
    """Read PyTorch's `dim` argument, where nothing means every axis."""
    if isinstance(axes, int):
        axes = [axes]
    if x.rank == 0 or not isinstance(axes, list) or not axes:
        return list(range(x.rank))
    return [axis % x.rank for axis in axes]


def _register_reduction(op: Primitive, of_nothing: float) -> None:
    @rule(op.name)
    def reduce(out: Result, x: Value, axes: Any = None, *_: object) -> Value:
        if 0 in x.shape:
            return ops.full(out.shape, of_nothing, out.dtype)
        return ops.reshape(ops.reduce(op, ops.cast(x, out.dtype), axes_of(x, axes)), out.shape)


_register_reduction(prims.SUM, of_nothing=0)
_register_reduction(prims.MEAN, of_nothing=float("nan"))
_register_reduction(prims.PROD, of_nothing=1)
_register_reduction(prims.AMAX, of_nothing=0)
_register_reduction(prims.AMIN, of_nothing=0)


def _count(out: Result, x: Value, axes: Any) -> Value:
    return ops.reshape(ops.reduce(prims.SUM, ops.cast(x, FLOAT), axes_of(x, axes)), out.shape)


@rule("any")
def any_(out: Result, x: Value, axes: Any = None, *_: object) -> Value:
    return _count(out, ops.cast(x, BOOL), axes) > 0.0


@rule("all", "_is_all_true")
def all_(out: Result, x: Value, axes: Any = None, *_: object) -> Value:
    return ops.eq(_count(out, ~x, axes), 0.0)


@rule("var_mean")
def var_mean(outs: list[Result], x: Value, axes: Any, correction: Any, *_: object) -> list[Value]:
    axes = axes_of(x, axes)
    mean = ops.reduce(prims.MEAN, x, axes)
    centred = x - mean
    count = dims.numel(x.shape[axis] for axis in axes)
    freedom = ops.maximum(ops.as_value(count, FLOAT) - (1 if correction is None else correction), 0)
    variance = ops.reduce(prims.SUM, centred * centred, axes) / freedom
    return [ops.reshape(result, outs[0].shape) for result in (variance, mean)]


@rule("var")
def var(out: Result, x: Value, axes: Any, correction: Any, *_: object) -> Value:
    variance, _mean = var_mean([out], x, axes, correction)
    return variance


def reversed_order(x: Value) -> Value:
    """Numbers that sort the other way round. The least integer has no negative."""
    return -x if x.dtype == FLOAT else -1 - x


def _register_extreme(name: str, largest: bool) -> None:
    def position(x: Value, axis: int) -> Value:
        return ops.argmax(x if largest else reversed_order(x), axis)

    @rule(f"arg{name}")
    def arg(out: Result, x: Value, axis: int | None, *_: object) -> Value:
        if axis is None or x.rank == 0:
            x, axis = ops.reshape(x, (-1,)), 0
        return ops.reshape(position(x, axis), out.shape)

    @rule(name)
    def extreme(out: Any, x: Value, other: Any = None, *_: object) -> Any:
        if isinstance(other, Value):
            return ops.binary(prims.MAXIMUM if largest else prims.MINIMUM, x, other)
        shape = out.shape if other is None else out[0].shape
        op = prims.AMAX if largest else prims.AMIN
        values = ops.reshape(ops.reduce(op, x, axes_of(x, other)), shape)
        return values if other is None else [values, arg(out[1], x, other)]


_register_extreme("max", largest=True)
_register_extreme("min", largest=False)


@rule("cumsum")
def cumsum(out: Result, x: Value, axis: int, *_: object) -> Value:
    return ops.cumsum(ops.cast(x, out.dtype), axis) if x.rank else x
