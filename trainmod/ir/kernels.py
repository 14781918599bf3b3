"""The meanings of the primitives that NumPy has no one function for."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trainmod.arrays import Array

Ints = Sequence[int]

erf = np.vectorize(math.erf, otypes=[np.float64])
_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def gelu(x: Array, approximate: bool) -> Any:
    x = x.astype(np.float64)
    if approximate:
        return x / (1 + np.exp(-2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x * _erfc(-x / math.sqrt(2)) / 2


def log_softmax(x: Array) -> Any:
    shifted = x.astype(np.float64) - x.max(-1, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def scatter(x: Array, index: Array, source: Array, axis: int, add: bool) -> Array:
    places: list[Any] = list(np.indices(index.shape, sparse=True))
    places[axis] = index
    result = x.copy()
    if add:
        np.add.at(result, tuple(places), source)
    else:
        result[tuple(places)] = source
    return result


def add_rows(x: Array, index: Array, source: Array) -> Array:
    result = x.copy()
    np.add.at(result, index, source)
    return result


def matmul(a: Array, b: Array, transpose_a: bool, transpose_b: bool) -> Any:
    return (a.swapaxes(-1, -2) if transpose_a else a) @ (b.swapaxes(-1, -2) if transpose_b else b)


def _taps(kernel: Ints, places: Ints, stride: Ints, dilation: Ints) -> Iterator[tuple[Any, ...]]:
    """For each tap of a window, the index of what it reads in a padded [batch, channels, ...]."""
    for tap in itertools.product(*map(range, kernel)):
        axes = zip(tap, places, stride, dilation, strict=True)
        yield ..., *(slice(t * gap, t * gap + count * step, step) for t, count, step, gap in axes)


def _padded(x: Array, padding: Sequence[Ints], fill: float, channels_last: bool) -> Array:
    x = np.moveaxis(x, -1, 1) if channels_last else x
    return np.pad(x, [(0, 0), (0, 0), *padding], constant_values=fill)


def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    padding: Sequence[Ints],
    groups: int,
    channels_last: bool,
    **window: Ints,
) -> Any:
    x = _padded(x, padding, 0, channels_last)
    weight = np.moveaxis(weight, -1, 1) if channels_last else weight
    patches = np.stack([x[tap] for tap in _taps(weight.shape[2:], **window)], 2)
    patches = patches.reshape(len(x), groups, weight[0].size, math.prod(window["places"]))
    y = weight.reshape(groups, len(weight) // groups, -1) @ patches
    y = y.reshape(len(x), len(weight), *window["places"])
    y = y if bias is None else y + bias.reshape(-1, 1, 1)
    return np.moveaxis(y, 1, -1) if channels_last else y


def _reach(padding: Ints, kernel: Ints, dilation: Ints) -> list[tuple[int, int]]:
    """Padding that is enough for any window that starts in the padded image."""
    axes = zip(padding, kernel, dilation, strict=True)
    return [(before, before + size * gap) for before, size, gap in axes]


def _by_group(x: Array, groups: int) -> Array:
    return x.reshape(len(x), groups, x.shape[1] // groups, math.prod(x.shape[2:]))


def conv_input_gradient(
    gradient: Array, weight: Array, *, image: Ints, padding: Ints, groups: int, **window: Ints
) -> Any:
    x = np.zeros((len(gradient), weight.shape[1] * groups, *image), gradient.dtype)
    total = _padded(x, _reach(padding, window["kernel"], window["dilation"]), 0, False)
    kernels = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    for number, tap in enumerate(_taps(**window)):
        part = kernels[..., number].swapaxes(1, 2) @ _by_group(gradient, groups)
        total[tap] += part.reshape(total[tap].shape)
    inside = (slice(start, start + size) for start, size in zip(padding, image, strict=True))
    return total[(slice(None), slice(None), *inside)]


def conv_weight_gradient(
    gradient: Array, x: Array, *, image: Ints, padding: Ints, groups: int, **window: Ints
) -> Any:
    x = _padded(x, _reach(padding, window["kernel"], window["dilation"]), 0, False)
    rows = _by_group(gradient, groups)
    taps = [(rows @ _by_group(x[tap], groups).swapaxes(2, 3)).sum(0) for tap in _taps(**window)]
    return np.stack(taps, -1).reshape(gradient.shape[1], -1, *window["kernel"])


def max_pool(x: Array, padding: Sequence[Ints], channels_last: bool, **window: Ints) -> Any:
    x = _padded(x, padding, -np.inf, channels_last)
    y = np.max([x[tap] for tap in _taps(**window)], 0)
    return np.moveaxis(y, 1, -1) if channels_last else y


def max_pool_gradient(
    gradient: Array, x: Array, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints
) -> Any:
    overhangs = [size * gap for size, gap in zip(kernel, dilation, strict=True)]
    padded = _padded(x, list(zip(padding, overhangs, strict=True)), -np.inf, channels_last=False)
    taps = list(_taps(kernel, gradient.shape[2:], stride, dilation))
    winner = np.argmax([padded[tap] for tap in taps], 0)
    total = np.zeros_like(padded)
    for number, tap in enumerate(taps):
        total[tap] += np.where(winner == number, gradient, 0)
    inside = (slice(start, start + size) for start, size in zip(padding, x.shape[2:], strict=True))
    return total[(slice(None), slice(None), *inside)]


def _mix(x: Any) -> Any:
    for multiplier in (0x21F0AAAD, 0x735A2D97):
        x = (x ^ x >> 16) * multiplier % 2**32
    return x ^ x >> 15


def uniform(state: Array, shape: Ints, key: int, coarse: bool) -> Any:
    """`random.expand` writes this hash in primitives, and gives the reasons for its form."""
    step = _mix(_mix(state.astype(np.int64) + np.arange(4) * 2**24).sum() % 2**32)

    def words(count: int) -> Any:
        return _mix((np.arange(count) * 0x61C88647 + key) % 2**32 ^ step) >> 8

    count = math.prod(shape)
    if not coarse:
        return words(count).reshape(shape) / 2**24
    rows = -(-count // 256)
    drawn = words((256 + rows) * 9).reshape(-1, 9)
    vectors, offsets = drawn[:, :8] >> 14, drawn[256:, 8:] >> 10
    levels = vectors[256:] @ vectors[:256].T % 1024
    return (levels / 1024 + offsets / 2**24).reshape(-1)[:count].reshape(shape)
