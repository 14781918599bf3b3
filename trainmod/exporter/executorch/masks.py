"""Comparisons and selections as XNNPACK arithmetic. ExecuTorch's kernels take 5 to 10 ns an entry.

A float mask holds 1 for true and 0 for false, and NaN where a NaN was compared.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from trainmod.exporter.ir import ops
from trainmod.exporter.ir.value import BOOL, COMPARISONS, FLOAT, Value

_LARGEST = float(np.finfo(np.float32).max)
_INT32 = np.dtype(np.int32)


def compares_floats(value: Value) -> bool:
    return value.op in COMPARISONS and value.inputs[0].dtype == FLOAT


def as_bool(value: Value) -> Value:
    """A comparison of floats, exactly.

    A NaN in its mask becomes false: on x86 in the maximum, and on Arm in the conversion to bytes.
    """
    a, b = value.inputs
    if value.op != "lt" and not any(map(_is_finite_number, (a, b))):
        # The difference of equal infinities would be NaN.
        a, b = (ops.clamp(ops.mul(x, 0.5), -_LARGEST, _LARGEST) for x in (a, b))
    mask = raw("raw_maximum", _compare(value.op, a, b), ops.constant(0, FLOAT))
    return Value("mask_to_bool", (mask,), value.shape, BOOL)


def _compare(op: str, a: Value, b: Value) -> Value:
    if op == "le":
        return ops.sub(1.0, _compare("lt", b, a))
    if op == "eq":
        return ops.sub(1.0, _is_positive(ops.abs_(_minus(a, b))))
    return _is_positive(_minus(b, a))


def _minus(a: Value, b: Value) -> Value:
    return a if b.rank == 0 and ops.scalar_of(b) == 0 else ops.sub(a, b)


def _is_positive(x: Value) -> Value:
    return ops.unary("ceil", ops.clamp(x, 0, 1))


def raw(op: str, a: Value, b: Value) -> Value:
    return Value(op, (a, b), ops.broadcast_shapes(a.shape, b.shape), FLOAT)


class Selector:
    """`where`, exactly: a float's bits times the integer 0 or 1. Equal masks are made once."""

    def __init__(self) -> None:
        self._masks: dict[tuple[Value, bool], Value] = {}
        self._kept: dict[tuple[Value, Value, bool], Value] = {}

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        terms = [
            self._keep(x, condition, truth)
            for x, truth in ((a, True), (b, False))
            if ops.scalar_of(x) != 0
        ]
        total = functools.reduce(functools.partial(raw, "add_bits"), terms) if terms else a
        return ops.expand(total, ops.broadcast_shapes(condition.shape, a.shape, b.shape))

    def _keep(self, x: Value, condition: Value, truth: bool) -> Value:
        """`x` where `condition` is `truth`, and 0 elsewhere."""
        if (others := self._kept.get((x, condition, not truth))) is not None:
            return raw("sub_bits", x, others)
        kept = self._kept[x, condition, truth] = raw("mul_bits", x, self._mask(condition, truth))
        return kept

    def _mask(self, condition: Value, truth: bool) -> Value:
        """The integer 1 where `condition` is `truth`, and 0 elsewhere."""
        if (condition, truth) not in self._masks:
            if condition.op == "not":
                mask = self._mask(condition.inputs[0], not truth)
            elif condition.op in ("and", "or"):
                needs_both = (condition.op == "and") == truth
                parts = [self._mask(x, truth) for x in condition.inputs]
                mask = raw("minimum_bits" if needs_both else "maximum_bits", *parts)
            elif truth == _is_against_number(condition):
                mask = raw("sub_bits", ops.constant(1, _INT32), self._mask(condition, not truth))
            else:
                mask = _is_true(condition) if truth else _exceeds(*condition.inputs)
            self._masks[condition, truth] = mask
        return self._masks[condition, truth]


def _is_finite_number(x: Value) -> bool:
    number = ops.scalar_of(x)
    return number is not None and math.isfinite(number)


def _is_against_number(condition: Value) -> bool:
    """Whether it is `a <= b` with a finite side, so that `a - b` is NaN only if the other is."""
    is_le = condition.op == "le" and compares_floats(condition)
    return is_le and any(map(_is_finite_number, condition.inputs))


def _exceeds(a: Value, b: Value) -> Value:
    """The integer mask of `not a <= b`."""
    excess = _minus(a, b)
    return _is_not_zero(excess if ops.is_relu(excess) else ops.clamp(excess, 0))


def _is_true(condition: Value) -> Value:
    if condition.op == "isnan":
        return _is_not_zero(nan_or_zero(condition.inputs[0]))
    return ops.cast(condition, _INT32)


def _is_not_zero(x: Value) -> Value:
    """Without its sign, any other float's bits are a positive integer, NaN's too."""
    return raw("minimum_bits", ops.abs_(x), ops.constant(1, _INT32))


def nan_or_zero(x: Value) -> Value:
    return ops.clamp(x, 0, 0)
