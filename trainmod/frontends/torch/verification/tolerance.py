"""When an array of the artifact's is near enough to PyTorch's."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from trainmod.arrays import Array

_FAR_OFF = 0.05
# A mask filled with the type's lowest number is as good as infinite, in either precision.
_INFINITE = 1e38


@dataclass(frozen=True)
class Miss:
    message: str
    # Whether it is more than a ReLU or a maximum that tipped the other way explains.
    is_far_off: bool
    # The array that is a little off.
    name: str = ""


@dataclass(frozen=True)
class Quantity:
    """An output, a gradient or a buffer."""

    name: str
    # The error allowed, as a share of the largest entry; and the least that is allowed.
    tolerance: float
    floor: float

    def compare(self, ours: Array, exact: Array, rounded: Array) -> Miss | None:
        """`exact` and `rounded` are PyTorch's in more and in less precision, or the same array."""
        if ours.shape != exact.shape:
            return Miss(f"{self.name} has shape {ours.shape}, not {exact.shape}", True)
        if exact.dtype.kind != "f":
            # A near tie can change a predicted class or an order, as it does in PyTorch.
            is_equal = np.array_equal(ours, exact) or np.array_equal(ours, rounded)
            return None if is_equal else Miss(f"{self.name} has other values", False, self.name)
        if rounded.shape != exact.shape:
            rounded = exact
        if not all(_peak(x) < _INFINITE for x in (ours, exact, rounded)):
            kinds, exact_kinds, rounded_kinds = map(_kinds, (ours, exact, rounded))
            if ((kinds != exact_kinds) & (kinds != rounded_kinds)).any():
                return Miss(f"{self.name} is NaN or infinite in other places than PyTorch's", True)
            exact = np.where(exact_kinds == 0, exact, rounded)
            rounded = np.where(rounded_kinds == 0, rounded, exact)
            ours, exact, rounded = (x[kinds == 0] for x in (ours, exact, rounded))
        own_error = 0.0 if rounded is exact else _peak(rounded - exact)
        allowed = max(self.tolerance * _peak(exact), 4 * own_error, self.floor)
        error = ours - exact
        if _peak(error) <= allowed:
            return None
        excess = np.linalg.norm(np.maximum(np.abs(error, dtype=np.float64) - allowed, 0))
        message = f"{self.name} is off by {_peak(error):.3g}, where {allowed:.3g} is allowed"
        is_near = excess <= _FAR_OFF * np.linalg.norm(exact.astype(np.float64))
        # A gradient that is truly zero, as of a bias before BatchNorm, is all rounding error.
        noise = max(10 * allowed, 100 * self.floor)
        return Miss(message, not (is_near or _peak(error) <= noise), self.name)


def largest(x: Array) -> float:
    """The greatest magnitude among the ordinary numbers in `x`."""
    peak = _peak(x)
    return peak if peak < _INFINITE else _peak(x[ordinary(x)])


def ordinary(x: Array) -> Array:
    """Where `x` is neither NaN nor as good as infinite."""
    return np.abs(x) < _INFINITE


def _peak(x: Array) -> float:
    return float(np.maximum(float(x.max(initial=0)), -float(x.min(initial=0))))


def _kinds(x: Array) -> Array:
    """0 for an ordinary number, 1 and -1 for the infinities, and 2 for NaN."""
    return np.select([np.isnan(x), x >= _INFINITE, x <= -_INFINITE], [2, 1, -1], 0)
