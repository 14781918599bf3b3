"""A convolution of a few channels, whose pixels are too short to gather one by one.

With the batch last, each entry of a window is a row as long as the batch.
"""

from __future__ import annotations

import numpy as np

from trainmod.arrays import Array
from trainmod.ir import ops
from trainmod.ir.convolution import direct
from trainmod.ir.value import Value
from trainmod.ir.windows import Windows, from_pixels, to_pixels, to_planes

input_gradient = direct.input_gradient


def forward(x: Value, weight: Value, windows: Windows, groups: int) -> Value:
    batch, channels = x.shape[0], weight.shape[0]
    kernels = ops.reshape(weight, (channels, -1))
    product = ops.matmul(_patches(x, windows), kernels, transpose_a=True, transpose_b=True)
    rows = ops.reshape(product, (1, windows.count, batch * channels))
    rows = ops.take(rows, ops.constant(np.argsort(_order(windows))), 1)
    return from_pixels(rows, (batch, channels, *windows.places))


def weight_gradient(gradient: Value, x: Value, windows: Windows, groups: int) -> Value:
    batch, channels = gradient.shape[:2]
    rows = ops.take(to_pixels(gradient), ops.constant(_order(windows)), 1)
    total = ops.matmul(_patches(x, windows), ops.reshape(rows, (windows.count * batch, channels)))
    return ops.reshape(ops.transpose(total, (1, 0)), (channels, x.shape[1], *windows.kernel))


def _patches(x: Value, windows: Windows) -> Value:
    """[batch, channels, *image] as [channels * taps, windows * batch]."""
    batch, channels = x.shape[:2]
    index, reads_padding = windows.sources()
    index = ops.transpose(ops.take(index, ops.constant(_order(windows)), 0), (1, 0))
    patches = ops.take(ops.pad_axis(to_planes(x), 1, 0, int(reads_padding)), index, 1)
    return ops.reshape(patches, (channels * windows.taps, windows.count * batch))


def _order(windows: Windows) -> Array:
    """The windows as a 2 x 2 pool reads them, so that one which follows has nothing to gather."""
    corners = np.ravel_multi_index(tuple(np.indices(windows.places) % 2), (2, 2))
    return np.argsort(corners.reshape(-1), kind="stable")
