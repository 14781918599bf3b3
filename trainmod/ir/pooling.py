"""Max pooling and its gradient. Of equal entries the first wins, and NaN beats all others."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from trainmod.ir import ops
from trainmod.ir import primitives as prims
from trainmod.ir.value import FLOAT, Value
from trainmod.ir.windows import (
    Windows,
    fold,
    from_rows,
    to_rows,
    unfold,
    unfold_taps,
    with_spare_window,
)

# Up to here a window's taps are separate tensors that are compared in pairs, in vectorised steps.
_MOST_TAPS_UNROLLED = 9


def _least(x: Value) -> float:
    return -math.inf if x.dtype == FLOAT else -(2**63)


def _maximum_of(taps: list[Value]) -> Value:
    half = len(taps) // 2
    return ops.maximum(_maximum_of(taps[:half]), _maximum_of(taps[half:])) if half else taps[0]


# (first, second, gradient) -> the shares of the first and of the second.
Divider = Callable[[Value, Value, Value], tuple[Value, Value]]


def is_positive(x: Value) -> Value:
    """1 where `x` is positive, NaN where it is NaN, and 0 elsewhere."""
    return ops.unary(prims.CEIL, ops.clamp(x, 0, 1))


def exactly(first: Value, second: Value, gradient: Value) -> tuple[Value, Value]:
    """Give each entry of `gradient` to the greater of two taps, and zero to the other."""
    second_wins = (first < second) | ops.unary(prims.ISNAN, second)
    return ops.where(second_wins, 0.0, gradient), ops.where(second_wins, gradient, 0.0)


def by_comparison(first: Value, second: Value, gradient: Value) -> tuple[Value, Value]:
    """`exactly`, if `gradient` is finite and no tap is NaN."""
    later = gradient * ops.cast(first < second, FLOAT)
    return gradient - later, later


def by_difference(first: Value, second: Value, gradient: Value) -> tuple[Value, Value]:
    """`by_comparison` with no bytes, if the taps are finite too."""
    later = gradient * is_positive(second - first)
    return gradient - later, later


def by_guarded_difference(first: Value, second: Value, gradient: Value) -> tuple[Value, Value]:
    """`by_difference`, for taps that may be minus infinity, as padding and masked entries are."""
    return by_difference(ops.clamp(first, low=float(np.finfo(FLOAT).min)), second, gradient)


def _tap_gradients(taps: list[Value], gradient: Value, divide: Divider) -> list[Value]:
    """Give each entry of `gradient` to the greatest tap, and zero to the others."""
    half = len(taps) // 2
    if not half:
        return [gradient]
    earlier, later = divide(_maximum_of(taps[:half]), _maximum_of(taps[half:]), gradient)
    return _tap_gradients(taps[:half], earlier, divide) + _tap_gradients(taps[half:], later, divide)


def maximum(x: Value, windows: Windows) -> Value:
    if windows.taps <= _MOST_TAPS_UNROLLED:
        rows = _maximum_of(unfold_taps(to_rows(x), windows, _least(x)))
    else:
        rows = ops.reduce(prims.AMAX, unfold(to_rows(x), windows, _least(x)), [2])
    return from_rows(rows, (*x.shape[:2], *windows.places))


def _argmax_tap(x: Value, windows: Windows) -> Value:
    return ops.argmax(unfold(to_rows(x), windows, _least(x)), 2)


def positions(x: Value, windows: Windows) -> Value:
    """The pixel that each maximum came from."""
    first_taps = ops.along(ops.arange(windows.count) * windows.taps, 1, 4)
    table = ops.reshape(windows.sources().pixel, (-1,))
    rows = ops.take(table, _argmax_tap(x, windows) + first_taps, 0)
    return from_rows(rows, (*x.shape[:2], *windows.places))


def maximum_gradient(gradient: Value, x: Value, windows: Windows, divide: Divider) -> Value:
    rows = to_rows(gradient)
    batch, count, channels = rows.shape
    if windows.taps <= _MOST_TAPS_UNROLLED:
        gradients = _tap_gradients(unfold_taps(to_rows(x), windows, _least(x)), rows, divide)
        joined = ops.concat([with_spare_window(part, windows) for part in gradients], 1)
        patches = ops.reshape(joined, (batch, windows.taps, -1, channels))
        return from_rows(fold(patches, windows, taps_first=True), x.shape)
    won = ops.eq(_argmax_tap(x, windows), ops.along(ops.arange(windows.taps), 2, 4))
    patches = ops.where(won, ops.reshape(rows, (batch, count, 1, channels)), 0.0)
    return from_rows(fold(with_spare_window(patches, windows), windows), x.shape)
