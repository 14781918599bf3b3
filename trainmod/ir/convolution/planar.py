"""Depthwise and pointwise convolutions of small images that lie as [channels, pixels, batch].

A pointwise weight is the left operand of its product, which no runtime packs. A depthwise one
becomes a matrix for each channel, with a tap's weight where that tap joins a pixel to a window.
The rest is zeros, so an infinity or NaN spreads over its channel of the image as NaN.
"""

from __future__ import annotations

from trainmod.ir import dims, ops
from trainmod.ir.value import FLOAT, Value
from trainmod.ir.windows import Windows, from_planes, to_planes


def forward(x: Value, weight: Value, windows: Windows, groups: int) -> Value:
    if groups == 1:
        product = ops.matmul(ops.reshape(weight, weight.shape[:2]), _by_channel(x))
    else:
        product = ops.matmul(_matrices(weight, _joins(windows)), to_planes(x))
    return from_planes(product, (x.shape[0], weight.shape[0], *windows.places))


def input_gradient(gradient: Value, weight: Value, windows: Windows, groups: int) -> Value:
    if groups == 1:
        matrix = ops.reshape(weight, weight.shape[:2])
        product = ops.matmul(matrix, _by_channel(gradient), transpose_a=True)
    else:
        turned = ops.transpose(_joins(windows), (0, 2, 1))
        product = ops.matmul(_matrices(weight, turned), to_planes(gradient))
    return from_planes(product, (gradient.shape[0], weight.shape[1] * groups, *windows.image))


def weight_gradient(gradient: Value, x: Value, windows: Windows, groups: int) -> Value:
    if groups == 1:
        total = ops.matmul(_by_channel(gradient), _by_channel(x), transpose_b=True)
    else:
        pairs = ops.matmul(to_planes(gradient), to_planes(x), transpose_b=True)
        joins = ops.reshape(_joins(windows), (windows.taps, -1))
        total = ops.matmul(ops.reshape(pairs, (groups, -1)), joins, transpose_b=True)
    return ops.reshape(total, (gradient.shape[1], x.shape[1] // groups, *windows.kernel))


def _by_channel(x: Value) -> Value:
    return ops.reshape(to_planes(x), (x.shape[1], dims.numel((x.shape[0], *x.shape[2:]))))


def _joins(windows: Windows) -> Value:
    """[taps, windows, pixels]: 1 where that tap of the window is on the pixel, and else 0."""
    under = ops.reshape(ops.transpose(windows.sources().pixel, (1, 0)), (windows.taps, -1, 1))
    return ops.cast(ops.eq(under, ops.arange(dims.numel(windows.image))), FLOAT)


def _matrices(weight: Value, joins: Value) -> Value:
    """For each channel, the sum of `joins` over the taps, each times its weight."""
    taps, channels = joins.shape[0], weight.shape[0]
    flat = ops.matmul(ops.reshape(weight, (channels, taps)), ops.reshape(joins, (taps, -1)))
    return ops.reshape(flat, (channels, *joins.shape[1:]))
