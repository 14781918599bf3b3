"""Any convolution and its two gradients, as products with its windows laid out (im2col)."""

from __future__ import annotations

from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.value import Value
from trainmod.ir.windows import (
    Windows,
    fold,
    from_rows,
    to_rows,
    unfold,
    unfold_planes,
    with_spare_window,
)


def _is_depthwise(weight: dims.Shape, groups: int) -> bool:
    return groups > 1 and weight[:2] == (groups, 1)


def _has_few_channels(weight: dims.Shape, groups: int) -> bool:
    return groups == 1 and weight[1] <= 4


def _weight_is_larger(weight: dims.Shape, rows: dims.Dim, groups: int) -> bool:
    """Whether it is less work to put the windows' taps last than the weight's channels."""
    return groups == 1 and dims.example_of(rows) < dims.example_of(weight[0])


def _taps_last(patches: Value) -> Value:
    """[batch, windows, taps, channels] as [batch * windows, channels * taps]."""
    moved = ops.transpose(patches, (0, 1, 3, 2))
    return ops.reshape(moved, (dims.numel(moved.shape[:2]), dims.numel(moved.shape[2:])))


def _as_it_lies(weight: Value) -> Value:
    return ops.reshape(weight, (weight.shape[0], dims.numel(weight.shape[1:])))


def _by_group(x: Value, rows: dims.Dim, taps: int, groups: int) -> Value:
    """[rows, taps, groups * width] as [groups, rows, taps * width], or without a lone group."""
    width = x.shape[-1] // groups
    if groups == 1:
        return ops.reshape(x, (rows, taps * width))
    moved = ops.transpose(ops.reshape(x, (rows, taps, groups, width)), (2, 0, 1, 3))
    return ops.reshape(moved, (groups, rows, taps * width))


def _from_groups(x: Value, taps: int, groups: int) -> Value:
    """[groups, rows, taps * width] as [rows, taps, groups, width]."""
    split = ops.reshape(x, (groups, x.shape[-2], taps, x.shape[-1] // taps))
    return ops.transpose(split, (1, 2, 0, 3))


def _kernels(weight: Value, groups: int) -> Value:
    """[groups, outputs a group, taps * inputs a group], or without a lone group."""
    matrix = (weight.shape[0] // groups, dims.numel(weight.shape[1:]))
    shape = matrix if groups == 1 else (groups, *matrix)
    return ops.reshape(ops.move_axis(weight, 1, -1), shape)


def _depthwise_kernels(weight: Value) -> Value:
    return ops.transpose(ops.reshape(weight, (weight.shape[0], -1)), (1, 0))


def forward(x: Value, weight: Value, windows: Windows, groups: int) -> Value:
    """Convolve `x` with `weight`."""
    if _has_few_channels(weight.shape, groups):
        planes = unfold_planes(x, windows)
        rows = ops.matmul(planes, _kernels(weight, groups), transpose_a=True, transpose_b=True)
    elif _is_depthwise(weight.shape, groups):
        patches = unfold(to_rows(x), windows)
        rows = ops.reduce(prims.SUM, patches * _depthwise_kernels(weight), [2])
    elif _weight_is_larger(weight.shape, x.shape[0] * windows.count, groups):
        columns = _taps_last(unfold(to_rows(x), windows))
        rows = ops.matmul(columns, _as_it_lies(weight), transpose_b=True)
    else:
        patches = unfold(to_rows(x), windows)
        columns = _by_group(patches, x.shape[0] * windows.count, windows.taps, groups)
        product = ops.matmul(columns, _kernels(weight, groups), transpose_b=True)
        rows = _from_groups(product, taps=1, groups=groups)
    return from_rows(rows, (x.shape[0], weight.shape[0], *windows.places))


def input_gradient(
    gradient: Value, weight: Value, windows: Windows, groups: int, *, may_be_frozen: bool = False
) -> Value:
    """The gradient of `forward` by its input, which is also a transposed convolution.

    A weight that `may_be_frozen` is read with its channels last, so that it is stored one way only.
    """
    rows = with_spare_window(to_rows(gradient), windows)
    batch, count, channels = rows.shape[0], rows.shape[1], weight.shape[1] * groups
    if _is_depthwise(weight.shape, groups):
        patches = ops.reshape(rows, (batch, count, 1, channels)) * _depthwise_kernels(weight)
    elif not may_be_frozen and _weight_is_larger(weight.shape, batch * windows.count, groups):
        product = ops.matmul(_by_group(rows, batch * count, 1, 1), _as_it_lies(weight))
        split = ops.reshape(product, (batch, count, channels, windows.taps))
        patches = ops.transpose(split, (0, 1, 3, 2))
    else:
        product = ops.matmul(_by_group(rows, batch * count, 1, groups), _kernels(weight, groups))
        patches = _from_groups(product, windows.taps, groups)
    patches = ops.reshape(patches, (batch, count, windows.taps, channels))
    return from_rows(fold(patches, windows), (batch, channels, *windows.image))


def weight_gradient(gradient: Value, x: Value, windows: Windows, groups: int) -> Value:
    """The gradient of `forward` by its weight."""
    shape = (gradient.shape[1], x.shape[1] // groups, *windows.kernel)
    rows = to_rows(gradient)
    count = x.shape[0] * windows.count
    if _has_few_channels(shape, groups):
        total = ops.matmul(unfold_planes(x, windows), _by_group(rows, count, 1, 1))
        total = ops.transpose(ops.reshape(total, (windows.taps, shape[1], shape[0])), (2, 1, 0))
        return ops.reshape(total, shape)
    patches = unfold(to_rows(x), windows)
    if _is_depthwise(shape, groups):
        products = patches * ops.reshape(rows, (*rows.shape[:2], 1, groups))
        total = ops.reshape(ops.reduce(prims.SUM, products, [0, 1]), (windows.taps, groups))
        return ops.reshape(ops.transpose(total, (1, 0)), shape)
    if _weight_is_larger(shape, count, groups):
        total = ops.matmul(_by_group(rows, count, 1, 1), _taps_last(patches), transpose_a=True)
        return ops.reshape(total, shape)
    columns = _by_group(patches, count, windows.taps, groups)
    total = ops.matmul(_by_group(rows, count, 1, groups), columns, transpose_a=True)
    return from_rows(total, shape)
