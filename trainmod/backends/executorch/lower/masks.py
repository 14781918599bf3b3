"""Comparisons and selections as XNNPACK arithmetic. ExecuTorch's kernels take 5 to 10 ns an entry.

A float mask holds 1 for true and 0 for false, and NaN where a NaN was compared.
"""

from __future__ import annotations

import math

import numpy as np

from trainmod.backends.executorch.lower import own_primitives as own
from trainmod.ir import ops
from trainmod.ir import primitives as prims
from trainmod.ir.primitive import Primitive
from trainmod.ir.value import FLOAT, Value

_LARGEST = float(np.finfo(np.float32).max)


def compares_floats(value: Value) -> bool:
    return value.op in prims.COMPARISONS and value.inputs[0].dtype == FLOAT


def as_bool(value: Value) -> Value:
    """A comparison of floats, exactly.

    A NaN in its mask becomes false: on x86 in the maximum, and on Arm in the conversion to bytes.
    """
    a, b = value.inputs
    if value.op is not prims.LT and not any(map(_is_finite_number, (a, b))):
        # The difference of equal infinities would be NaN.
        a, b = (ops.clamp(x * 0.5, -_LARGEST, _LARGEST) for x in (a, b))
    mask = Value(own.RAW_MAXIMUM, [_compare(value.op, a, b), ops.constant(0, FLOAT)])
    return Value(own.MASK_TO_BOOL, [mask])


def _compare(op: Primitive, a: Value, b: Value) -> Value:
    if op is prims.LE:
        return 1.0 - _compare(prims.LT, b, a)
    if op is prims.EQ:
        return 1.0 - _is_positive(abs(_minus(a, b)))
    return _is_positive(_minus(b, a))


def _minus(a: Value, b: Value) -> Value:
    return a if b.rank == 0 and b.scalar == 0 else a - b


def _is_positive(x: Value) -> Value:
    return ops.unary(prims.CEIL, ops.clamp(x, 0, 1))


class Selector:
    """`where`, exactly: a float's bits times the integer 0 or 1. Equal masks are made once."""

    def __init__(self) -> None:
        self._masks: dict[tuple[Value, bool], Value] = {}
        self._kept: dict[tuple[Value, Value, bool], Value] = {}

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        """Compute `where(condition, a, b)`."""
        if b.scalar == 0:
            total = a if a.scalar == 0 else self._keep(a, condition, truth=True)
        elif a.scalar == 0:
            total = self._keep(b, condition, truth=False)
        else:
            terms = self._keep(a, condition, truth=True), self._keep(b, condition, truth=False)
            total = Value(own.ADD_BITS, terms)
        return ops.expand(total, ops.broadcast_shapes(condition.shape, a.shape, b.shape))

    def _keep(self, x: Value, condition: Value, truth: bool) -> Value:
        """`x` where `condition` is `truth`, and 0 elsewhere."""
        if (others := self._kept.get((x, condition, not truth))) is not None:
            return Value(own.SUB_BITS, [x, others])
        kept = Value(own.MUL_BITS, [x, self._mask(condition, truth)])
        self._kept[x, condition, truth] = kept
        return kept

    def _mask(self, condition: Value, truth: bool) -> Value:
        """The integer 1 where `condition` is `truth`, and 0 elsewhere."""
        if (condition, truth) not in self._masks:
            self._masks[condition, truth] = self._new_mask(condition, truth)
        return self._masks[condition, truth]

    def _new_mask(self, condition: Value, truth: bool) -> Value:
        match condition:
            case Value(prims.NOT, [x]):
                return self._mask(x, not truth)
            case Value(prims.AND | prims.OR, operands):
                needs_both = (condition.op is prims.AND) == truth
                parts = [self._mask(x, truth) for x in operands]
                return Value(own.MINIMUM_BITS if needs_both else own.MAXIMUM_BITS, parts)
        # One of the two masks is computed directly, and the other is its complement.
        if _is_against_number(condition):
            if not truth:
                return _exceeds(*condition.inputs)
        elif truth:
            return _is_true(condition)
        return Value(own.SUB_BITS, [ops.constant(1, own.INT32), self._mask(condition, not truth)])


def _is_finite_number(x: Value) -> bool:
    number = x.scalar
    return number is not None and math.isfinite(number)


def _is_against_number(condition: Value) -> bool:
    """Whether it is `a <= b` with a finite side, so that `a - b` is NaN only if the other is."""
    is_le = condition.op is prims.LE and compares_floats(condition)
    return is_le and any(map(_is_finite_number, condition.inputs))


def _exceeds(a: Value, b: Value) -> Value:
    """The integer mask of `not a <= b`."""
    excess = _minus(a, b)
    return _is_not_zero(excess if ops.is_relu(excess) else ops.clamp(excess, 0))


def _is_true(condition: Value) -> Value:
    if condition.op is prims.ISNAN:
        return _is_not_zero(nan_or_zero(condition.inputs[0]))
    return ops.cast(condition, own.INT32)


def _is_not_zero(x: Value) -> Value:
    """The integer mask of `x != 0`. The bits of any other `abs(x)` are a positive integer."""
    return Value(own.MINIMUM_BITS, [abs(x), ops.constant(1, own.INT32)])


def nan_or_zero(x: Value) -> Value:
    """NaN where `x` is NaN, and 0 elsewhere."""
    return ops.clamp(x, 0, 0)
