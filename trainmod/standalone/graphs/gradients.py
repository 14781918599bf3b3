"""What a graph does with gradients before the update: test that they are finite, and clip them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Sequence

import numpy as np

from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.value import FLOAT, Value

# Times this, no finite float32 has a square that overflows, nor do 2**31 such squares' sum.
_SHRINK = 2.0**-80
_ROW = 256


def nan_or_zero(vectors: Iterable[Value]) -> Value:
    """One number: NaN if any entry of these vectors is NaN or infinite, and else zero."""
    return _added(_weighted_sum(x, 0.0) for x in vectors)


def clipped(vectors: Sequence[Value], max_norm: float) -> tuple[list[Value], Value]:
    """The vectors as `clip_grad_norm` leaves them, and their `nan_or_zero`."""
    squares = _sum_of_squares(vectors)
    scale = ops.where(squares < math.inf, 1.0, _SHRINK)
    norm = ops.sqrt(_sum_of_squares([x * scale for x in vectors]))
    factor = ops.minimum(max_norm / (norm + 1e-6 * scale) * scale, 1.0)  # PyTorch's margin
    return [x * factor for x in vectors], norm * 0.0


def _sum_of_squares(vectors: Iterable[Value]) -> Value:
    return _added(_weighted_sum(x * x, 1.0) for x in vectors)


def _weighted_sum(vector: Value, weight: float) -> Value:
    """The sum of `vector * weight`, in one pass over it and with little drift."""
    (count,) = vector.shape
    width = next(n for n in range(min(count, _ROW), 0, -1) if dims.divides(n, count))
    weights = _row(width, weight)
    rows = ops.matmul(ops.reshape(vector, (count // width, width)), weights, transpose_b=True)
    return ops.reshape(ops.reduce(prims.SUM, rows, [0]), (1,))


@functools.cache
def _row(width: int, weight: float) -> Value:
    """A constant row, which a file then stores once."""
    return ops.constant(np.full((1, width), weight, FLOAT))


def _added(numbers: Iterable[Value]) -> Value:
    return functools.reduce(operator.add, numbers, ops.constant(np.zeros(1, FLOAT)))
