"""Products of floats and 8-bit codes on the integer kernels, which expand nothing."""

from __future__ import annotations

import functools

import numpy as np

from trainmod.arrays import Array
from trainmod.backends.onnxruntime.format.edit import MICROSOFT
from trainmod.backends.onnxruntime.lower.raw_node import node
from trainmod.ir import ops
from trainmod.ir import primitives as prims
from trainmod.ir.stored import MIDDLE
from trainmod.ir.value import FLOAT, INT, Value

# A longer sum of products of bytes could overflow 32 bits.
DEEPEST = 1 << 16

_UINT8, _INT8, _INT32 = np.dtype(np.uint8), np.dtype(np.int8), np.dtype(np.int32)
# Activations are rounded to [-64, 64]. With more, a pair of products overflows 16 bits on AVX2.
_REACH = 64
_BASE = 2 * _REACH
# One row is divided by the sum of its magnitudes, which is one node, but up to `DEEPEST` times its
# peak. Two more digits make up for that, and cost nothing: a kernel computes 8 columns or more.
_ROW_DIGITS = 6


class IntegerProducts:
    """The products of one graph. Each activation is rounded once, for all that read it."""

    def __init__(self) -> None:
        self._rounded = functools.cache(_rounded)
        self._digits = functools.cache(_digits)
        self._row_digits = functools.cache(_row_digits)

    def on_the_left(self, x: Value, codes: Value, count: int) -> Value:
        """`x @ (codes - MIDDLE).T`, with each row of `x` cut into `count` digits or more."""
        rows, outputs = x.shape[0], codes.shape[0]
        if rows == 1:
            digits, norm = self._row_digits(x)
            sums = _unsigned_product(codes, digits, 1 / _REACH, norm)
            return ops.matmul(_places(_ROW_DIGITS), sums, transpose_b=True)
        digits, steps = self._digits(x, count)
        sums = ops.transpose(_unsigned_product(codes, digits, 1, ops.constant(1, FLOAT)), (1, 0))
        y = ops.matmul(_places(count), ops.reshape(sums, (count, rows * outputs)))
        return ops.reshape(y, (rows, outputs)) * steps

    def on_the_right(self, x: Value, codes: Value, scales: Value) -> Value:
        """`x @ codes * scales`, with each row of `x` rounded to one digit."""
        digits, steps = self._rounded(x)
        inputs = [digits, codes, ops.constant(1, FLOAT), scales, ops.constant(_REACH, _UINT8)]
        shape = x.shape[0], codes.shape[1]
        return node("MatMulIntegerToFloat", inputs, shape, domain=MICROSOFT) * steps

    def one_row_on_the_right(self, x: Value, codes: Array, scales: Value) -> Value:
        """As `on_the_right`. With no zero point and no scale, AVX2's kernel packs nothing."""
        digits, step = self._rounded(x)
        sums = node("MatMulInteger", [digits, ops.constant(codes)], (1, codes.shape[1]), _INT32)
        sums = sums - ops.constant(_REACH * codes.sum(0, dtype=_INT32), _INT32)
        return ops.cast(sums, FLOAT) * scales * step


def _unsigned_product(codes: Value, digits: Value, factor: float, scale: Value) -> Value:
    inputs = [codes, digits, ops.constant(factor, FLOAT), scale, ops.constant(MIDDLE, _UINT8)]
    shape = codes.shape[0], digits.shape[1]
    return node("MatMulIntegerToFloat", inputs, shape, domain=MICROSOFT)


def _rounded(x: Value) -> tuple[Value, Value]:
    """Each row of `x` over its step, plus `_REACH`, as unsigned bytes; and the steps."""
    rows, steps = x.shape[0], _steps(x)
    inputs = [x, steps, ops.expand(ops.constant(_REACH, _UINT8), (rows,))]
    column = steps if rows == 1 else ops.reshape(steps, (rows, 1))
    return node("QuantizeLinear", inputs, x.shape, _UINT8, axis=0), column


def _digits(x: Value, count: int) -> tuple[Value, Value]:
    """Each row of `x` over its step, as columns: all first digits, then the next; and the steps."""
    rows, depth = x.shape
    steps = ops.reshape(_steps(x), (rows, 1))
    prefixes = _prefixes(ops.reshape(x / steps, (1, rows * depth)), count, 1)
    digits = ops.reshape(ops.matmul(_last_digits(count), prefixes), (count * rows, depth))
    return ops.transpose(_as_bytes(digits), (1, 0)), steps


def _row_digits(x: Value) -> tuple[Value, Value]:
    """The digits of one row over its norm, as columns; and the norm, which voids those of 0 / 0."""
    norm = node("ReduceL1", [x, ops.constant([1], INT)], (1,), keepdims=0)
    prefixes, last = _prefixes(x / norm, _ROW_DIGITS, _REACH), _last_digits(_ROW_DIGITS)
    return _as_bytes(ops.matmul(prefixes, last, transpose_a=True, transpose_b=True)), norm


def _prefixes(row: Value, count: int, factor: int) -> Value:
    """Row i holds the first i + 1 digits of `row * factor` as one number. Nothing else rounds."""
    units = ops.constant([[factor * _BASE**i] for i in range(count)], FLOAT)
    return ops.unary(prims.ROUND, row * units)


def _last_digits(count: int) -> Value:
    """The matrix that leaves the last digit of each of `_prefixes`."""
    return ops.constant(np.eye(count) - _BASE * np.eye(count, k=-1), FLOAT)


def _places(count: int) -> Value:
    """A row of what each digit is worth."""
    return ops.constant([[_BASE**-i for i in range(count)]], FLOAT)


def _as_bytes(x: Value) -> Value:
    inputs = [x, ops.constant(1, FLOAT), ops.constant(0, _INT8)]
    return node("QuantizeLinear", inputs, x.shape, _INT8)


def _steps(x: Value) -> Value:
    """Each row's peak over `_REACH`, as a normal float. It carries any NaN or infinity."""
    least, shape = ops.constant(np.finfo(FLOAT).tiny * _REACH, FLOAT), x.shape[:1]
    # ReduceMax skips a NaN. The mean, which is never greater, keeps it in fewer nodes than `amax`.
    inputs = [abs(x), ops.constant([1], INT)]
    found = [node(kind, inputs, shape, keepdims=0) for kind in ("ReduceMax", "ReduceMean")]
    return node("Max", [*found, least], shape) * (1 / _REACH)
