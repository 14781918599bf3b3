"""What happens to gradients between a step and an update: clipping and accumulation."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainmod.errors import InputError, StateError
from trainmod.optim import checks
from trainmod.optim.portable import Floats

# Small enough to stay in the cache, and for a float32 sum over it to stay accurate.
_BLOCK = 1 << 16


def clip_grad_norm(gradients: Mapping[str, Any], max_norm: float) -> float:
    """Scale the gradients in place to a joint L2 norm of at most `max_norm`.

    Returns the norm before. If that is NaN or infinite, the gradients are left as they are.
    """
    arrays = _writable(gradients)
    max_norm = _limit("max_norm", max_norm)
    total = norm(arrays)
    scale_to(arrays, total, max_norm)
    return total


def clip_grad_value(gradients: Mapping[str, Any], limit: float) -> None:
    """Clamp each entry of the gradients to [-limit, limit], in place."""
    arrays = _writable(gradients)
    limit = _limit("limit", limit)
    for array in arrays:
        np.clip(array, -limit, limit, out=array)


def clipped(gradients: Mapping[str, Any], max_norm: float) -> dict[str, Floats]:
    """`clip_grad_norm` on a copy."""
    copies = {
        name: checks.floats(f"the gradient of {name!r}", value).copy()
        for name, value in checks.named("gradients", gradients).items()
    }
    clip_grad_norm(copies, max_norm)
    return copies


def norm(arrays: Iterable[NDArray[Any]]) -> float:
    """The joint L2 norm. Of float32 arrays, it is finite exactly when every entry is."""
    total = 0.0
    for array in arrays:
        flat = array.reshape(-1)
        for start in range(0, flat.size, _BLOCK):
            block = flat[start : start + _BLOCK]
            squares = float(np.vdot(block, block))
            if not 1e-30 < squares < math.inf and block.any():
                squares = float(np.square(block, dtype=np.float64).sum())
            total += squares
    return math.sqrt(total)


def scale_to(arrays: Iterable[NDArray[Any]], total: float, max_norm: float) -> None:
    factor = max_norm / (total + 1e-6)  # PyTorch's margin
    if factor < 1 and math.isfinite(total):
        for array in arrays:
            array *= factor


def _limit(name: str, value: float) -> float:
    return value if isinstance(value, float) and value == math.inf else checks.number(name, value)


def _writable(gradients: object) -> list[NDArray[Any]]:
    given = checks.named("gradients", gradients)
    for name, array in given.items():
        if not (
            isinstance(array, np.ndarray) and array.dtype.kind == "f" and array.flags.writeable
        ):
            raise InputError(
                f"the gradient of {name!r} is clipped in place, so it must be a writable NumPy "
                "array of floats, and is not. Pass module.named_gradients()."
            )
    return list(given.values())


class GradientAccumulator:
    """The weighted mean of several steps' gradients.

    Weighted by what each loss is a mean over (examples, or tokens), it is the gradient of the one
    large batch.
    """

    def __init__(self) -> None:
        self._sums: dict[str, Floats] = {}
        self._weight = 0.0

    def add(self, gradients: Mapping[str, Any], weight: float = 1) -> None:
        """Add a copy of `gradients`. A weight of 0 adds nothing, not even a NaN."""
        given = checks.named("gradients", gradients)
        if getattr(weight, "shape", None) == ():  # such as mask.sum()
            weight = np.asarray(weight).item()
        weight = checks.number("weight", weight)
        if self._weight:
            checks.same_names("each set of accumulated gradients", self._sums, given)
        arrays = {
            name: checks.floats(
                f"the gradient of {name!r}", value, self._sums[name].shape if self._weight else None
            )
            for name, value in given.items()
        }
        if not weight:
            return
        with np.errstate(over="ignore", invalid="ignore"):
            for name, array in arrays.items():
                if self._weight:
                    _add_scaled(self._sums[name].reshape(-1), array.reshape(-1), weight)
                else:
                    self._sums[name] = np.multiply(array, weight, out=np.empty_like(array))
        self._weight += weight

    def mean(self) -> dict[str, Floats]:
        """The mean so far, in new arrays."""
        if not self._weight:
            raise StateError("there is no gradient to average. Call add with a weight above 0.")
        return {
            name: np.divide(total, self._weight, out=np.empty_like(total))
            for name, total in self._sums.items()
        }

    def reset(self) -> None:
        """Forget what was added."""
        self._sums = {}
        self._weight = 0.0


def _add_scaled(total: Floats, array: Floats, weight: float) -> None:
    for start in range(0, total.size, _BLOCK):
        total[start : start + _BLOCK] += array[start : start + _BLOCK] * weight
