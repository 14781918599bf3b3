"""The update rules in NumPy, for an install without a compiler.

They give the bits that updates.h gives, so they keep its operations in its order.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]
# The fields of the rule's struct in updates.h.
Coefficients: TypeAlias = tuple[float, ...]
# A weight's name, its group's number, and the weight followed by its state.
Row: TypeAlias = tuple[str, int, tuple[Floats, ...]]

SGD_RULE, ADAM_RULE = 0, 1

# A block of every operand stays in the cache through the rule's many passes.
_BLOCK = 1 << 15


def update(
    rule: int,
    rows: Sequence[Row],
    gradients: Mapping[str, Floats],
    coefficients: Sequence[Coefficients],
) -> None:
    apply = _sgd if rule == SGD_RULE else _adam
    scratch = np.empty((2, _BLOCK), np.float32)
    with np.errstate(all="ignore"):
        rounded = [tuple(np.array(group, np.float32)) for group in coefficients]
        for name, group, arrays in rows:
            flat = [array.reshape(-1) for array in (gradients[name], *arrays)]
            for start in range(0, flat[0].size, _BLOCK):
                block = [array[start : start + _BLOCK] for array in flat]
                apply(rounded[group], [*scratch[:, : block[0].size], *block])


def _flush(state: Floats, floor: np.float32, scratch: Floats) -> None:
    np.copyto(state, 0, where=np.abs(state, out=scratch) < floor)


def _sgd(coefficients: Sequence[np.float32], operands: Sequence[Floats]) -> None:
    rate, l2, momentum, nesterov, floor = coefficients
    a, b, g, p, *state = operands
    if l2:
        g = np.add(g, np.multiply(p, l2, out=b), out=b)
    for velocity in state:
        velocity *= momentum
        velocity += g
        _flush(velocity, floor, a)
        g = np.add(g, np.multiply(velocity, momentum, out=a), out=a) if nesterov else velocity
    p -= np.multiply(g, rate, out=a)


def _adam(coefficients: Sequence[np.float32], operands: Sequence[Floats]) -> None:
    rate, l2, keep, shrink, beta1, gain1, beta2, gain2, unbias, eps, floor1, floor2 = coefficients
    a, b, g, p, m, v, *amsgrad = operands
    if l2:
        g = np.add(g, np.multiply(p, l2, out=b), out=b)
    m *= beta1
    m += np.multiply(g, gain1, out=a)
    _flush(m, floor1, a)
    v *= beta2
    v += np.multiply(np.multiply(g, g, out=a), gain2, out=a)
    _flush(v, floor2, a)
    for peak in amsgrad:
        v = np.maximum(peak, v, out=peak)
    np.sqrt(v, out=a)
    a *= unbias
    a += eps
    np.divide(m, a, out=a)
    a *= rate
    if keep != 1:
        p *= keep
    p -= a
    if shrink:
        p -= np.multiply(p, shrink, out=a)
