"""A 3 x 3 convolution and its gradients by Winograd's minimal filtering (Lavin and Gray, 2015).

A tile of m x m results takes (m + 2)² multiplications for each pair of channels, not 9 m², and
its inputs are laid out (m + 2)² / m² times over, not 9. Every transform is a matrix product, so
an infinity or NaN spreads over its tile as NaN.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from trainmod.arrays import Array
from trainmod.ir import dims, ops
from trainmod.ir.value import FLOAT, Value
from trainmod.ir.windows import Windows, fold, from_pixels, to_pixels, unfold

# The sides of the tiles. The smaller rounds as a direct sum does, and no result reads a pixel
# outside its window. So a window of zeros gives exactly zero, and a ReLU after it stays shut.
_FORWARD_SIDE = 2
BACKWARD_SIDE = 4
# For each side of tile, where its polynomials are evaluated, besides at infinity.
_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 0.5, -2)}


class _Transforms(NamedTuple):
    """Each matrix has a row for each point, and a column for each entry of its tile or kernel."""

    inputs: Array
    kernel: Array
    results: Array


@functools.cache
def _transforms(side: int) -> _Transforms:
    points = np.array(_POINTS[side], np.float64)
    others = [np.delete(points, i) for i in range(len(points))]
    inputs = np.array([*([0, *np.poly(roots)] for roots in others), np.poly(points)])[:, ::-1]
    scales = [*(np.prod(point - roots) for point, roots in zip(points, others, strict=True)), 1]

    def powers(count: int) -> Array:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    along_one_axis = inputs, powers(3) / np.array(scales)[:, None], powers(side)
    return _Transforms(*(np.kron(matrix, matrix) for matrix in along_one_axis))


def forward(x: Value, weight: Value, windows: Windows, groups: int) -> Value:
    kernels = _kernels(weight, _transforms(_FORWARD_SIDE).kernel)
    products = ops.matmul(_inputs(x, windows, _FORWARD_SIDE), kernels, transpose_b=True)
    return _results(products, x.shape[0], windows.places, _FORWARD_SIDE)


def input_gradient(gradient: Value, weight: Value, windows: Windows, groups: int) -> Value:
    """The gradient of `forward` by its input: a convolution with the kernel turned round."""
    kernels = _kernels(weight, _transforms(BACKWARD_SIDE).kernel[:, ::-1])
    products = ops.matmul(_inputs(gradient, _reversed(windows), BACKWARD_SIDE), kernels)
    return _results(products, gradient.shape[0], windows.image, BACKWARD_SIDE)


def weight_gradient(gradient: Value, x: Value, windows: Windows, groups: int) -> Value:
    """The gradient of `forward` by its weight, from the tiles that `input_gradient` makes too."""
    transforms = _transforms(BACKWARD_SIDE)
    spread = _transformed(x, _result_tiles(windows.image, BACKWARD_SIDE), transforms.results)
    products = ops.matmul(
        _inputs(gradient, _reversed(windows), BACKWARD_SIDE), spread, transpose_a=True
    )
    flat = ops.reshape(products, (products.shape[0], -1))
    total = ops.matmul(flat, _constant(transforms.kernel[:, ::-1]), transpose_a=True)
    return ops.reshape(total, (*products.shape[1:], *windows.kernel))


def _reversed(windows: Windows) -> Windows:
    """The windows of the result that each pixel of the image reaches."""
    padding = tuple(2 - before for before in windows.padding)
    return dataclasses.replace(windows, image=windows.places, places=windows.image, padding=padding)


def _result_tiles(image: dims.Shape, side: int) -> Windows:
    places = tuple(dims.ceil_div(size, side) for size in image)
    return Windows(image, places, (side, side), (side, side), (0, 0), (1, 1))


def _inputs(x: Value, windows: Windows, side: int) -> Value:
    tiles = dataclasses.replace(
        _result_tiles(windows.places, side),
        image=windows.image,
        kernel=(side + 2, side + 2),
        padding=windows.padding,
    )
    return _transformed(x, tiles, _transforms(side).inputs)


def _transformed(x: Value, tiles: Windows, matrix: Array) -> Value:
    """[batch, channels, *image] as [points, tiles * batch, channels]."""
    batch, channels = x.shape[:2]
    patches = unfold(to_pixels(x), tiles, taps_first=True)
    flat = ops.reshape(patches, (tiles.taps, tiles.count * batch * channels))
    shape = (len(matrix), tiles.count * batch, channels)
    return ops.reshape(ops.matmul(_constant(matrix), flat), shape)


def _kernels(weight: Value, matrix: Array) -> Value:
    """[outputs, inputs, 3, 3] as [points, outputs, inputs]."""
    flat = ops.matmul(_constant(matrix), ops.reshape(weight, (-1, 9)), transpose_b=True)
    return ops.reshape(flat, (len(matrix), *weight.shape[:2]))


def _results(products: Value, batch: dims.Dim, image: dims.Shape, side: int) -> Value:
    """[points, tiles * batch, channels] as [batch, channels, *image]."""
    points, rows, channels = products.shape
    tiles = _result_tiles(image, side)
    matrix = _constant(_transforms(side).results.T)
    flat = ops.matmul(matrix, ops.reshape(products, (points, rows * channels)))
    patches = ops.reshape(flat, (1, tiles.taps, tiles.count, batch * channels))
    return from_pixels(fold(patches, tiles, taps_first=True), (batch, channels, *image))


def _constant(matrix: Array) -> Value:
    return ops.constant(np.ascontiguousarray(matrix), FLOAT)
