"""What happens to gradients between a step and an update: clipping and accumulation."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainmod.errors import InputError, StateError
from trainmod.interrupts import Call, commit
from trainmod.module.row_gradients import nonzero_parts
from trainmod.optim import checks
from trainmod.optim.blockwise import Floats, blockwise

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
    calls: list[Call] = []
    for array in _changeable(arrays):  # np.clip runs Python code, where an interrupt could land
        calls.append((partial(np.maximum, out=array), array, -limit))
        calls.append((partial(np.minimum, out=array), array, limit))
    commit(calls)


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
    """Scale arrays whose joint norm is `total` down to `max_norm`, in place."""
    factor = max_norm / (total + 1e-6)  # PyTorch's margin
    if factor < 1 and math.isfinite(total):
        commit([(operator.imul, part, factor) for part in _changeable(arrays)])


def _changeable(arrays: Iterable[NDArray[Any]]) -> list[NDArray[Any]]:
    """What clipping can change. A write would make a table's untouched rows take memory."""
    return [part for array in arrays for part in nonzero_parts(array)]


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
        sums = self._sums
        if sums:
            checks.same_names("each set of accumulated gradients", sums, given)
        arrays = {}
        for name, value in given.items():
            shape = sums[name].shape if sums else None
            arrays[name] = checks.floats(f"the gradient of {name!r}", value, shape)
        if not weight:
            return

        def add_scaled(total: Floats, gradient: Floats) -> None:
            total += weight * gradient

        with np.errstate(over="ignore", invalid="ignore"):
            if sums:
                add = blockwise(add_scaled, [(sums[name], arrays[name]) for name in sums])
            else:
                first = {n: np.multiply(a, weight, out=np.empty_like(a)) for n, a in arrays.items()}
                add = setattr, self, "_sums", first
            commit([add, (setattr, self, "_weight", self._weight + weight)])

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
        commit([(setattr, self, "_sums", {}), (setattr, self, "_weight", 0.0)])
