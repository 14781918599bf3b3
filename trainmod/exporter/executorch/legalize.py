"""Rewrites without which ExecuTorch could not run a graph, or would not run it exactly."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainmod.exporter.executorch.memory import is_contiguous
from trainmod.exporter.executorch.sizes import Sizes
from trainmod.exporter.ir import dims, ops
from trainmod.exporter.ir.value import FLOAT, INT, Value


def empty(shape: dims.Shape, dtype: ops.DType) -> Value:
    """Memory that nothing writes."""
    return Value("empty", (), shape, dtype)


def without_empty_tensors(value: Value, _: Value) -> Value | None:
    """XNNPACK refuses a tensor of no elements, and some kernels divide by its size."""
    if 0 in value.shape:
        if value.op in ("input", "state"):
            return None
        if dims.is_static(*value.shape):
            return empty(value.shape, value.dtype)
        return Value("fill", (), value.shape, value.dtype, value=0)
    if all(0 not in x.shape for x in value.inputs):
        return None
    if value.op in ("scatter", "add_rows"):
        return value.inputs[0]
    if value.op == "concat":
        return ops.concat(value.inputs, value["axis"])
    fills = {"mean": math.nan, "prod": 1, "pad": value.attrs.get("value")}
    return ops.full(value.shape, fills.get(value.op, 0), value.dtype)


def for_kernels(value: Value, _: Value) -> Value | None:
    match value.op, value.inputs:
        case "check", [index]:
            # An embedding of no width moves nothing, but fails on an index that is out of range.
            table = Value("fill", (), (value["size"], 0), FLOAT, value=0)
            flat = ops.reshape(index, (dims.numel(index.shape),))
            probe = Value("lookup", (table, flat), (flat.shape[0], 0), FLOAT)
            return value.with_inputs((index, probe))
        case "trunc_div", [a, b]:
            # The kernel that truncates goes through float64.
            floor = Value("floor_divide", (a, b), value.shape, INT)
            if _is_unsigned(a) and _is_unsigned(b):
                return floor
            inexact = ops.not_(ops.eq(ops.mul(floor, b), a))
            return ops.add(floor, ops.and_(ops.lt(floor, 0), inexact))
        case "sum", [x] if x.dtype == INT and len(value["axes"]) == 1:
            # Over a single axis, the kernel adds integers up as floats.
            wider = ops.reshape(x, (*x.shape, 1))
            total = Value("sum", (wider,), (*value.shape, 1), INT, axes=(*value["axes"], x.rank))
            return ops.reshape(total, value.shape)
        case "concat", xs if len(xs) > 5 and value.dtype == FLOAT and not is_contiguous(value):
            return _concat_by_fives(xs, value["axis"])
        case "prod", [x]:
            return functools.reduce(lambda y, axis: ops.reduce("prod", y, [axis]), value["axes"], x)
        case "topk", [x]:
            return value.with_inputs((x, empty(value.shape, x.dtype)))
        case "add_rows", [x, index, source]:
            rows = ops.expand(ops.along(index, 0, 2), source.shape)
            return ops.scatter(x, rows, source, 0, add=True)
        case "conv" | "max_pool", _:
            return _window(value)
    return None


def within_range(value: Value, sizes: Sizes) -> Value | None:
    """XNNPACK's sigmoid is NaN for huge arguments, long after it has reached 0 or 1."""
    if value.op == "sigmoid" and sizes.suits_xnnpack(value):
        return ops.sigmoid(ops.clamp(value.inputs[0], -128, 128))
    return None


def _is_unsigned(x: Value) -> bool:
    if x.op in ("and", "xor", "floor_divide"):
        return (any if x.op == "and" else all)(map(_is_unsigned, reversed(x.inputs)))
    return x.op == "arange" or (x.op == "constant" and x["array"].min() >= 0)


def _concat_by_fives(xs: Sequence[Value], axis: int) -> Value:
    while len(xs) > 1:
        xs = [ops.concat(xs[start : start + 5], axis) for start in range(0, len(xs), 5)]
    return xs[0]


def _window(value: Value) -> Value:
    x, *weights = value.inputs
    attrs = value.attrs | {"channels_last": True}
    shape = value.shape
    if not value["channels_last"]:
        x, shape = ops.move_axis(x, 1, 3), (shape[0], *shape[2:], shape[1])
        if weights:
            weights[0] = ops.constant(np.moveaxis(weights[0]["array"], 1, 3))
    # XNNPACK pools a padded place as the nearest real one, which a dilated window may not cover.
    dilated = value.op == "max_pool" and tuple(value["dilation"]) != (1, 1)
    if dilated or not all(dims.is_static(*pair) for pair in value["padding"]):
        x = ops.pad(x, [(0, 0), *value["padding"], (0, 0)], 0 if weights else -math.inf)
        attrs["padding"] = ((0, 0), (0, 0))
    if weights:
        y = Value("conv", (x, *weights), shape, FLOAT, **attrs)
    else:
        y = _max_pool(x, shape, attrs)
    return y if value["channels_last"] else ops.move_axis(y, 3, 1)


def _max_pool(x: Value, shape: dims.Shape, attrs: dict[str, Any]) -> Value:
    """XNNPACK's maximum can lose a NaN. A window's sum, held to zero, is NaN just where one is."""
    ones = ops.constant(np.ones((shape[3], *attrs["kernel"], 1), FLOAT))
    # The sum would also be NaN for an entry of minus infinity, unless a ReLU has ruled that out.
    finite = x if x.op == "clamp" and math.isfinite(x["low"]) else ops.clamp(x, 0, 0)
    poison = Value("conv", (finite, ones), shape, FLOAT, **attrs, groups=shape[3], bounds=(0, 0))
    return ops.add(Value("raw_max_pool", (x,), shape, FLOAT, **attrs), poison)
