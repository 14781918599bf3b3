"""Comparisons and selections as XNNPACK arithmetic. ExecuTorch's kernels take 5 to 10 ns an entry.

A float mask holds 1 for true and 0 for false, and NaN where a NaN was compared.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from trainmod.exporter.ir import dims, ops
from trainmod.exporter.ir.value import BOOL, COMPARISONS, FLOAT, Value

LARGEST = float(np.finfo(np.float32).max)
_INT32 = np.dtype(np.int32)
_PASSED_ON = {"reshape", "transpose", "slice", "take", "raw_maximum", "maximum", "add", "sub"}


def compares_floats(value: Value) -> bool:
    return value.op in COMPARISONS and value.inputs[0].dtype == FLOAT


def as_bool(value: Value) -> Value:
    """A comparison of floats, exactly.

    A NaN in its mask becomes false: on x86 in the maximum, and on Arm in the conversion to bytes.
    """
    a, b = value.inputs
    scalars = [ops.scalar_of(x) for x in (a, b)]
    if value.op != "lt" and not any(s is not None and math.isfinite(s) for s in scalars):
        # The difference of equal infinities would be NaN.
        a, b = (ops.clamp(ops.mul(x, 0.5), -LARGEST, LARGEST) for x in (a, b))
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


def has_float_form(condition: Value) -> bool:
    """Whether `condition` only compares numbers whose difference is NaN only if one of them is."""
    if condition.op in ("and", "not", "reshape", "transpose"):
        return all(map(has_float_form, condition.inputs))
    if compares_floats(condition):
        return any(map(_is_finite, condition.inputs))
    return condition.op == "eq" and all(map(_is_small_index, condition.inputs))


def _is_finite(x: Value, depth: int = 8) -> bool:
    """Whether `x` is finite in any run that has not already overflowed."""
    if x.op == "constant":
        return bool(np.isfinite(x["array"]).all())
    if x.op in _PASSED_ON:
        return depth > 0 and all(_is_finite(y, depth - 1) for y in x.inputs if y.dtype == FLOAT)
    return x.op in ("matmul", "conv") or (x.op == "clamp" and math.isfinite(x["low"]))


def _is_small_index(x: Value) -> bool:
    """Whether float32 holds each entry exactly."""
    if x.op in ("reshape", "slice"):
        return _is_small_index(x.inputs[0])
    if x.op == "check":
        return dims.is_static(x["size"]) and x["size"] <= 2**24
    return x.op == "constant" and bool((np.abs(x["array"]) <= 2**24).all())


def as_float(condition: Value) -> Value:
    """The float mask of a condition that `has_float_form`."""
    if condition.op in COMPARISONS:
        return _compare(condition.op, *(ops.cast(x, FLOAT) for x in condition.inputs))
    if condition.op == "and" and (between := _between(*condition.inputs)) is not None:
        return between
    parts = [as_float(x) for x in condition.inputs]
    if condition.op in ("and", "not"):
        return ops.mul(*parts) if condition.op == "and" else ops.sub(1.0, *parts)
    return Value(condition.op, parts, condition.shape, FLOAT, **condition.attrs)


def _between(above: Value, below: Value) -> Value | None:
    """The mask of low < x < high, in fewer passes than its two halves take."""
    if above.op != "lt" or below.op != "lt" or above.inputs[1] is not below.inputs[0]:
        return None
    (low, x), high = above.inputs, below.inputs[1]
    return _is_positive(raw("raw_minimum", _minus(x, low), _minus(high, x)))


def raw(op: str, a: Value, b: Value) -> Value:
    return Value(op, (a, b), ops.broadcast_shapes(a.shape, b.shape), FLOAT)


def select(condition: Value, a: Value, b: Value) -> Value:
    """`where`, exactly: a float's bits times the integer 0 or 1."""
    shape = ops.broadcast_shapes(condition.shape, a.shape, b.shape)
    chosen = ops.cast(condition, _INT32)
    sides = [(a, chosen), (b, raw("sub_bits", ops.constant(1, _INT32), chosen))]
    terms = [raw("mul_bits", x, keep) for x, keep in sides if ops.scalar_of(x) != 0]
    total = functools.reduce(functools.partial(raw, "add_bits"), terms) if terms else a
    return ops.expand(total, shape)
