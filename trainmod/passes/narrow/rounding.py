"""Rounding a finite matrix to 8 or 4 bits, and holding a 16-bit one in 16. A few rows at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from trainmod.arrays import Array
from trainmod.ir.primitive import FLOAT
from trainmod.ir.stored import NORMAL_LEVELS, ROTATED, hadamard
from trainmod.passes.narrow.layout import Encoding

# The entries that are rounded at a time, so that the search stays in the cache.
_CHUNK = 1 << 16
_GROUP, _SHORT_GROUP = 32, 16
# The scales that are tried, in units of a group's largest magnitude. The levels are not symmetric.
_TRIALS = (1.0, -1.0, 0.9, -0.9, 1.12, -1.12, 1.3, -1.3)
# The nearest level is read from a table over [-2, 2], with this many cells to a unit.
_CELLS = 256


def to_int8(matrix: Array, *, rotated: bool = False) -> Encoding:
    """One scale a row."""
    multiple = ROTATED if rotated else 1

    def round_rows(rows: Array) -> tuple[Array, Array]:
        units, peaks = _over_peaks(rows, axis=1)
        if rotated:
            mixed = (units.reshape(-1, ROTATED) @ hadamard()).reshape(rows.shape)
            units, growth = _over_peaks(mixed, axis=1)
            return np.rint(units * 127).astype(np.int8), peaks * (growth / 127)
        return np.rint(units * 127).astype(np.int8), peaks / 127

    codes, scales = _by_rows(round_rows, matrix, multiple)
    return Encoding(
        codes=codes, scales=scales, group=codes.shape[1], columns=matrix.shape[1], rotated=rotated
    )


def to_int4(matrix: Array, *, short_groups: bool = False) -> Encoding:
    """Normal levels, with the scale of least squared error for each group of columns."""
    group = _SHORT_GROUP if short_groups or matrix.shape[1] <= _SHORT_GROUP else _GROUP

    def round_rows(rows: Array) -> tuple[Array, Array]:
        # With a group in each column, NumPy's inner loops are long.
        units, peaks = _over_peaks(np.ascontiguousarray(rows.reshape(-1, group).T), axis=0)
        best, scales = np.zeros_like(peaks), np.ones_like(peaks)
        for trial in _TRIALS:
            fitted, gain = _fit(units, _nearest()[1].take(_cells(units, trial), mode="clip"))
            scales, best = np.where(gain > best, fitted, scales), np.maximum(gain, best)
        codes = _nearest()[0].take(_cells(units, scales), mode="clip")
        scales, _ = _fit(units, NORMAL_LEVELS.take(codes))
        scales = np.clip(scales.astype(np.float64) * peaks, *_FLOAT_RANGE).astype(FLOAT)
        return codes.T.reshape(rows.shape), scales.reshape(len(rows), -1)

    codes, scales = _by_rows(round_rows, matrix, group)
    return Encoding(
        codes=codes, scales=scales, group=group, levels=NORMAL_LEVELS, columns=matrix.shape[1]
    )


def to_float16(matrix: Array) -> Encoding:
    """A float16 or bfloat16 matrix as float16, which every runtime can widen.

    A power of two takes each row's peak to the top of float16's range. That is exact, except for
    bfloat16 entries under 2 ** -31 of the peak, whose error is under 2 ** -38 of it.
    """

    def convert_rows(rows: Array) -> tuple[Array, Array]:
        _, exponents = np.frexp(np.abs(rows).max(1, keepdims=True))
        scales = np.ldexp(FLOAT.type(1), np.maximum(exponents - 16, -126))
        return (rows / scales).astype(np.float16), scales

    codes, scales = _by_rows(convert_rows, matrix, 1)
    return Encoding(codes=codes, scales=scales, group=codes.shape[1])


_FLOAT_RANGE = np.finfo(FLOAT).min, np.finfo(FLOAT).max


def _by_rows(
    encode: Callable[[Array], tuple[Array, Array]], matrix: Array, multiple: int
) -> tuple[Array, Array]:
    """The codes and scales of `matrix`, with zeros added to make its width a `multiple`."""
    padding = [(0, 0), (0, -matrix.shape[1] % multiple)]
    step = max(_CHUNK // matrix.shape[1], 1)
    parts = [encode(np.pad(matrix[i : i + step], padding)) for i in range(0, len(matrix), step)]
    codes, scales = zip(*parts, strict=True)
    return np.concatenate(codes), np.concatenate(scales)


def _over_peaks(x: Array, axis: int) -> tuple[Array, Array]:
    """`x` divided by its largest magnitude along `axis`, and that magnitude."""
    peaks = np.abs(x).max(axis, keepdims=True)
    return x / np.where(peaks > 0, peaks, 1), peaks


def _cells(units: Array, scales: Array | float) -> Array:
    return (units * (_CELLS / scales) + 2 * _CELLS).astype(np.intp)


def _fit(units: Array, levels: Array) -> tuple[Array, Array]:
    """Each column's least-squares scale for `levels`, and how much squared error it removes."""
    overlap = np.einsum("ij,ij->j", units, levels)[None]
    scales = overlap / np.maximum(np.einsum("ij,ij->j", levels, levels), 1e-6)
    return scales, scales * overlap


@functools.cache
def _nearest() -> tuple[Array, Array]:
    """The code and the level that are nearest to the middle of each cell."""
    middles = (np.arange(4 * _CELLS) + 0.5) / _CELLS - 2
    codes = np.abs(middles[:, None] - NORMAL_LEVELS).argmin(1).astype(np.uint8)
    return codes, NORMAL_LEVELS[codes]
