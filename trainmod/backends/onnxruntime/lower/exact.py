"""The primitives whose own ONNX operator is not exact in some build of ONNX Runtime.

Each is built from operators that are, and its docstring names the fault that it avoids.
`Clip`, `Relu`, `Max` and `Min` keep a NaN in every build.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from trainmod.backends.onnxruntime.lower.builder import Builder
from trainmod.ir import dims
from trainmod.ir import primitives as prims
from trainmod.ir.value import FLOAT, INT, Value

# So many halvings bring any dynamic length down to one.
_MOST_HALVINGS = 32
_TO_THE_END = 2**62


def _nan_or_zero(b: Builder, x: str) -> str:
    return b.node("Clip", x, b.literal(0, FLOAT), b.literal(0, FLOAT))


def sigmoid(b: Builder, x: str) -> str:
    """Sigmoid's error is absolute: it is 0 from -18 down, where a logarithm needs the rest."""
    return b.node("Reciprocal", b.node("Add", b.node("Exp", b.node("Neg", x)), b.literal(1, FLOAT)))


def sqrt(b: Builder, x: str) -> str:
    """Sqrt of infinity is NaN in some builds."""
    largest = b.literal(np.finfo(FLOAT).max, FLOAT)
    root = b.node("Sqrt", b.node("Min", x, largest))
    return b.node("Add", root, b.node("Relu", b.node("Sub", x, largest)))


def erf(b: Builder, x: str) -> str:
    """Erf of NaN is 1 in some builds."""
    return b.node("Add", b.node("Erf", x), _nan_or_zero(b, x))


def extreme(b: Builder, value: Value, x: str) -> str:
    """ReduceMax and ReduceMin skip a NaN, and in some builds the high half of an int64."""
    is_max = value.op is prims.AMAX
    if value.dtype == INT:
        for axis in value["axes"]:
            x, _ = b.top_k(x, 1, axis=axis, largest=int(is_max))
        return x
    axes = b.vector(*value["axes"])
    found = b.node("ReduceMax" if is_max else "ReduceMin", x, axes)
    return b.node("Add", found, b.node("ReduceSum", _nan_or_zero(b, x), axes))


def argmax(b: Builder, value: Value, x: str) -> str:
    """ArgMax skips a NaN, and in some builds takes no int64."""
    axis = value["axis"]
    if value.inputs[0].dtype == INT:
        _, index = b.top_k(x, 1, axis=axis)
        return index
    marks = b.cast(b.node("IsNaN", x), FLOAT)
    has_nan = b.cast(b.node("ReduceMax", marks, b.vector(axis)), np.bool_)
    first_nan = b.node("ArgMax", marks, axis=axis)
    return b.node("Where", has_nan, first_nan, b.node("ArgMax", x, axis=axis))


def max_pool(b: Builder, value: Value, x: str, window: dict[str, Any]) -> str:
    """MaxPool skips a NaN, which a window's mean keeps, and gives nothing below the least float."""
    source = value.inputs[0]
    if source.op is prims.CLAMP and source["low"] >= 0:
        pooled = b.node("MaxPool", x, **window)
        return b.node("Add", pooled, _nan_or_zero(b, _mean_pool(b, x, window)))
    # Doubled, the least float is minus infinity again.
    halves = b.node("MaxPool", b.node("Mul", x, b.literal(0.5, FLOAT)), **window)
    return b.node("Add", b.node("Add", halves, halves), _mean_pool(b, _nan_or_zero(b, x), window))


def _mean_pool(b: Builder, x: str, window: dict[str, Any]) -> str:
    return b.node("AveragePool", x, count_include_pad=1, **window)


def integer_sum(b: Builder, value: Value, x: str) -> str:
    """ReduceSum adds integers as doubles in some builds, which is exact only for narrow ones."""
    source, axes = value.inputs[0], value["axes"]
    match source:
        case Value(prims.CAST, [narrow]) if narrow.dtype.itemsize <= 2:
            return b.node("ReduceSum", x, b.vector(*axes))
    kept = [axis for axis in range(value.rank) if axis not in axes]
    count = dims.numel(source.shape[axis] for axis in axes)
    rows = b.node("Flatten", b.node("Transpose", x, perm=[*kept, *axes]), axis=len(kept))
    total = b.node("MatMul", rows, b.node("Expand", b.literal(1), b.vector(count, 1)))
    return b.node("Reshape", total, b.vector(*value.shape), allowzero=1)


def integer_product(b: Builder, value: Value, x: str) -> str:
    """ReduceProd also works in doubles, so neighbours are multiplied until one is left."""
    for axis in value["axes"]:
        size = value.inputs[0].shape[axis]
        halvings = math.ceil(math.log2(size)) if dims.is_static(size) else _MOST_HALVINGS
        for _ in range(halvings):
            padded = b.node("Pad", x, b.vector(0, 1), b.literal(1), b.vector(axis))
            evens = b.slice(x, axis=axis, start=0, end=_TO_THE_END, step=2)
            odds = b.slice(padded, axis=axis, start=1, end=_TO_THE_END, step=2)
            x = b.node("Mul", evens, odds)
    return b.node("Reshape", x, b.vector(*value.shape), allowzero=1)
