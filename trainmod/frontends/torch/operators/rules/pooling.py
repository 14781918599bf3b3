"""Max and average pooling."""

from __future__ import annotations

from typing import Any

from trainmod.frontends.torch.operators.rules.convolution import (
    Sizes,
    as_image_operator,
    fits_image_operator,
    windows_of,
)
from trainmod.frontends.torch.operators.rules.registry import Result, rule
from trainmod.ir import dims, ops, pooling
from trainmod.ir import primitives as prims
from trainmod.ir.value import FLOAT, INT, Value
from trainmod.ir.windows import Windows, fold, from_rows, to_rows, unfold, with_spare_window


def _batched(x: Value, rank: int) -> Value:
    return ops.with_rank(x, rank + 2)


def _windows(
    x: Value,
    pooled: dims.Shape,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes = (1,),
) -> Windows:
    rank = x.rank - 2
    return windows_of(x.shape[2:], pooled[-rank:], kernel, stride or kernel, padding, dilation)


def _divisors(windows: Windows, count_padding: bool, divisor: int | None) -> Any:
    """What each window's sum is divided by, as [windows, 1]."""
    if divisor is not None:
        return float(divisor)
    total = ops.constant(1, INT)
    for axis, size in enumerate(windows.image):
        padding = windows.padding[axis]
        start = ops.arange(windows.places[axis]) * windows.stride[axis] - padding
        end = ops.minimum(start + windows.kernel[axis], size + padding if count_padding else size)
        covered = end - (start if count_padding else ops.maximum(start, 0))
        total = total * ops.along(covered, axis, len(windows.image))
    return ops.reshape(ops.cast(total, FLOAT), (windows.count, 1))


def _adaptive_weights(size: dims.Dim, pooled: dims.Dim) -> Value:
    """[size, pooled]: each entry's share in each average."""
    window, entry = ops.along(ops.arange(pooled), 1, 2), ops.along(ops.arange(size), 0, 2)
    start = ops.trunc_div(window * size, pooled)
    end = ops.trunc_div((window + 1) * size + (pooled - 1), pooled)
    inside = (start <= entry) & (entry < end)
    return inside / (end - start)


def along_axes(x: Value, matrices: list[Value], *, transposed: bool = False) -> Value:
    """Multiply each of the last axes of `x` by its matrix: a separable linear resampling."""
    for axis, matrix in enumerate(matrices, x.rank - len(matrices)):
        last = ops.move_axis(x, axis, -1)
        flat = ops.reshape(last, (dims.numel(last.shape[:-1]), last.shape[-1]))
        product = ops.matmul(flat, matrix, transpose_b=transposed)
        x = ops.move_axis(ops.reshape(product, (*last.shape[:-1], product.shape[1])), -1, axis)
    return x


def _register(rank: int) -> None:
    @rule(f"max_pool{rank}d_with_indices")
    def max_pool(
        outs: list[Result],
        x: Value,
        kernel: Sizes,
        stride: Sizes,
        padding: Sizes,
        dilation: Sizes,
        *_: object,
    ) -> list[Value]:
        x = _batched(x, rank)
        x = ops.widen(x) if x.dtype.itemsize >= 4 else ops.cast(x, FLOAT)
        windows = _windows(x, outs[0].shape, kernel, stride, padding, dilation)
        if x.dtype == FLOAT and fits_image_operator(windows):
            y = as_image_operator(prims.MAX_POOL, [x], windows, x.shape[1], kernel=windows.kernel)
        else:
            y = pooling.maximum(x, windows)
        return [ops.reshape(v, outs[0].shape) for v in (y, pooling.positions(x, windows))]

    @rule(f"max_pool{rank}d_with_indices_backward")
    def max_pool_backward(
        out: Result,
        gradient: Value,
        x: Value,
        kernel: Sizes,
        stride: Sizes,
        padding: Sizes,
        dilation: Sizes,
        *_: object,
    ) -> Value:
        gradient, x = _batched(gradient, rank), _batched(x, rank)
        windows = _windows(x, gradient.shape, kernel, stride, padding, dilation)
        spread = Value(
            prims.MAX_POOL_GRADIENT,
            [gradient, x],
            kernel=windows.kernel,
            stride=windows.stride,
            padding=windows.padding,
            dilation=windows.dilation,
        )
        return ops.reshape(spread, out.shape)

    @rule(f"avg_pool{rank}d")
    def average_pool(
        out: Result,
        x: Value,
        kernel: Sizes,
        stride: Sizes,
        padding: Sizes,
        _ceil_mode: bool,
        count_padding: bool,
        divisor: int | None,
    ) -> Value:
        x = _batched(x, rank)
        windows = _windows(x, out.shape, kernel, stride, padding)
        total = ops.reduce(prims.SUM, unfold(to_rows(x), windows), [2])
        total = ops.reshape(total, (x.shape[0], windows.count, x.shape[1]))
        rows = total / _divisors(windows, count_padding, divisor)
        return ops.reshape(from_rows(rows, (*x.shape[:2], *windows.places)), out.shape)

    @rule(f"avg_pool{rank}d_backward")
    def average_pool_backward(
        out: Result,
        gradient: Value,
        x: Value,
        kernel: Sizes,
        stride: Sizes,
        padding: Sizes,
        _ceil_mode: bool,
        count_padding: bool,
        divisor: int | None,
    ) -> Value:
        gradient, x = _batched(gradient, rank), _batched(x, rank)
        windows = _windows(x, gradient.shape, kernel, stride, padding)
        rows = with_spare_window(
            to_rows(gradient) / _divisors(windows, count_padding, divisor), windows
        )
        batch, count, channels = rows.shape
        patches = ops.reshape(rows, (batch, count, 1, channels))
        patches = ops.expand(patches, (batch, count, windows.taps, channels))
        return ops.reshape(from_rows(fold(patches, windows), x.shape), out.shape)

    @rule(f"_adaptive_avg_pool{rank}d")
    def adaptive_average(out: Result, x: Value, *_: object) -> Value:
        return along_axes(x, list(map(_adaptive_weights, x.shape[-rank:], out.shape[-rank:])))

    @rule(f"_adaptive_avg_pool{rank}d_backward")
    def adaptive_average_backward(out: Result, gradient: Value, x: Value) -> Value:
        matrices = list(map(_adaptive_weights, x.shape[-rank:], gradient.shape[-rank:]))
        return along_axes(gradient, matrices, transposed=True)


_register(2)
_register(3)
