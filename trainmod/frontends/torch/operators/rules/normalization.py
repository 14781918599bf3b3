"""Layer, group and batch normalisation.

A backward rule builds the normalised input again; merging equal values makes it the forward one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from trainmod.frontends.torch.operators.rules.registry import Result, rule
from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.counts import counts_in
from trainmod.ir.value import FLOAT, Value


def _rstd(variance: Value, eps: float) -> Value:
    return 1.0 / ops.sqrt(variance + eps)


def _statistics(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    mean = ops.reduce(prims.MEAN, x, axes)
    centred = x - mean
    return mean, ops.reduce(prims.MEAN, centred * centred, axes)


def _normalised(x: Value, mean: Value, rstd: Value) -> Value:
    return (x - mean) * rstd


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _input_gradient(gradient: Value, x_hat: Value, rstd: Value, axes: Sequence[int]) -> Value:
    dot = ops.reduce(prims.MEAN, gradient * x_hat, axes)
    projection = x_hat * dot
    return (gradient - ops.reduce(prims.MEAN, gradient, axes) - projection) * rstd


def _per_channel(x: Value, *vectors: Value | None) -> list[Any]:
    return [None if v is None else ops.along(v, 1, x.rank) for v in vectors]


def _all_but_channels(x: Value) -> list[int]:
    return [0, *range(2, x.rank)]


def _shaped(outs: Sequence[Result | None], *values: Value) -> list[Value | None]:
    return [
        None if out is None else ops.reshape(value, out.shape)
        for out, value in zip(outs, values, strict=True)
    ]


@rule("native_layer_norm")
def layer_norm(
    outs: list[Result], x: Value, shape: list[int], weight: Any, bias: Any, eps: float
) -> Any:
    mean, variance = _statistics(x, range(x.rank - len(shape), x.rank))
    rstd = _rstd(variance, eps)
    return [_affine(_normalised(x, mean, rstd), weight, bias), mean, rstd]


@rule("native_layer_norm_backward")
def layer_norm_backward(
    outs: list[Result],
    gradient: Value,
    x: Value,
    shape: list[int],
    mean: Value,
    rstd: Value,
    weight: Any,
    *_: object,
) -> Any:
    outer, inner = range(x.rank - len(shape)), range(x.rank - len(shape), x.rank)
    x_hat = _normalised(x, mean, rstd)
    return _shaped(
        outs,
        _input_gradient(_affine(gradient, weight, None), x_hat, rstd, inner),
        ops.reduce(prims.SUM, gradient * x_hat, outer),
        ops.reduce(prims.SUM, gradient, outer),
    )


def _grouped(x: Value, groups: int) -> Value:
    return ops.reshape(x, (x.shape[0], groups, x.shape[1] // groups, dims.numel(x.shape[2:])))


@rule("native_group_norm")
def group_norm(
    outs: list[Result],
    x: Value,
    weight: Any,
    bias: Any,
    _batch: object,
    _channels: object,
    _pixels: object,
    groups: int,
    eps: float,
) -> Any:
    mean, variance = _statistics(_grouped(x, groups), (2, 3))
    rstd = _rstd(variance, eps)
    x_hat = ops.reshape(_normalised(_grouped(x, groups), mean, rstd), x.shape)
    return _shaped(outs, _affine(x_hat, *_per_channel(x, weight, bias)), mean, rstd)


@rule("native_group_norm_backward")
def group_norm_backward(
    outs: list[Result], gradient: Value, x: Value, mean: Value, rstd: Value, weight: Any, *_: Any
) -> Any:
    groups = mean.shape[1]
    mean, rstd = (ops.reshape(v, (*v.shape, 1, 1)) for v in (mean, rstd))
    x_hat = _normalised(_grouped(x, groups), mean, rstd)
    weighted = _grouped(_affine(gradient, *_per_channel(x, weight, None)), groups)
    return _shaped(
        outs,
        _input_gradient(weighted, x_hat, rstd, (2, 3)),
        ops.reduce(prims.SUM, gradient * ops.reshape(x_hat, x.shape), _all_but_channels(x)),
        ops.reduce(prims.SUM, gradient, _all_but_channels(x)),
    )


@rule("native_batch_norm", "_native_batch_norm_legit")
def batch_norm(outs: list[Result], x: Value, weight: Any, bias: Any, *options: Any) -> Any:
    # One overload has no running statistics.
    *running, training, momentum, eps = options
    weight, bias, *running = _per_channel(x, weight, bias, *running)
    if not training:
        # One product and one sum, which fold into a frozen convolution before them.
        running_mean, running_variance = running
        scale = _affine(_rstd(running_variance, eps), weight, None)
        shift = _affine(-running_mean, scale, bias)
        return [_affine(x, scale, shift), *(ops.full(out.shape, 0.0) for out in outs[1:])]
    mean, variance = _statistics(x, _all_but_channels(x))
    rstd = _rstd(variance, eps)
    results: list[Any] = _shaped(
        outs, _affine(_normalised(x, mean, rstd), weight, bias), mean, rstd
    )
    size = dims.numel(x.shape[axis] for axis in _all_but_channels(x))
    count = ops.as_value(size, FLOAT)
    unbiased = variance * (count / ops.maximum(count - 1.0, 1.0))
    for position, old, new in zip((3, 4), running, (mean, unbiased), strict=False):
        if old is not None:
            moved = old * (1 - momentum) + new * momentum
            if counts_in(size):  # an empty selection leaves the statistics alone
                moved = ops.where(count > 0, moved, old)
            results.append((position, ops.reshape(moved, (-1,))))
    return results


@rule("_native_batch_norm_legit_no_training")
def frozen_batch_norm(outs: list[Result], *args: Any) -> Any:
    return batch_norm(outs, *args[:5], False, *args[5:])


@rule("native_batch_norm_backward")
def batch_norm_backward(
    outs: list[Result],
    gradient: Value,
    x: Value,
    weight: Any,
    running_mean: Any,
    running_variance: Any,
    mean: Any,
    rstd: Any,
    training: bool,
    eps: float,
    *_: object,
) -> Any:
    if not training:
        mean, rstd = running_mean, _rstd(running_variance, eps)
    weight, mean, rstd = _per_channel(x, weight, mean, rstd)
    axes = _all_but_channels(x)
    x_hat = _normalised(x, mean, rstd)
    dot, total = (ops.reduce(prims.SUM, v, axes) for v in (gradient * x_hat, gradient))
    if training:
        count = dims.numel(x.shape[axis] for axis in axes)
        gradient = gradient - total / count
        gradient = gradient - x_hat * (dot / count)
    return _shaped(outs, gradient * _affine(rstd, weight, None), dot, total)
