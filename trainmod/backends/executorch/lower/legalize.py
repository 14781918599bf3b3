"""Rewrites without which ExecuTorch could not run a graph, or would not run it exactly."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainmod.backends.executorch.lower import own_primitives as own
from trainmod.backends.executorch.lower.memory import is_contiguous
from trainmod.backends.executorch.lower.sizes import Sizes
from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import FLOAT, INT, Value
from trainmod.passes.checked import graph_pass, has_no_placeholders


def empty(shape: dims.Shape, dtype: ops.DType) -> Value:
    """Memory that nothing writes."""
    return Value(own.EMPTY, shape=shape, dtype=dtype)


@graph_pass(requires=[has_no_placeholders])
def drop_empty_tensors(graph: Graph) -> Graph:
    """XNNPACK refuses a tensor of no elements, and some kernels divide by its size."""
    return graph.replace(_without_empty_tensors)


@graph_pass(
    removes=[prims.CHECK, prims.TRUNC_DIV, prims.TOPK, prims.ADD_ROWS, prims.CONV, prims.MAX_POOL]
)
def fit_kernels(graph: Graph) -> Graph:
    """Replace what no kernel computes, or computes exactly."""
    return graph.replace(_for_kernels)


@graph_pass()
def clamp_sigmoids(graph: Graph, sizes: Sizes) -> Graph:
    """XNNPACK's sigmoid is NaN for huge arguments, long after it has reached 0 or 1."""

    def rule(value: Value) -> Value | None:
        if value.op is prims.SIGMOID and sizes.suits_xnnpack(value):
            return ops.sigmoid(ops.clamp(value.inputs[0], -128, 128))
        return None

    return graph.replace(rule)


def _without_empty_tensors(value: Value) -> Value | None:
    if 0 in value.shape:
        if value.op in (prims.INPUT, prims.STATE):
            return None
        if dims.is_static(*value.shape):
            return empty(value.shape, value.dtype)
        return Value(own.FILL, shape=value.shape, dtype=value.dtype, value=0)
    if all(0 not in x.shape for x in value.inputs):
        return None
    if value.op in (prims.SCATTER, prims.ADD_ROWS):
        return value.inputs[0]
    if value.op is prims.CONCAT:
        return ops.concat(value.inputs, value["axis"])
    fills = {prims.MEAN: math.nan, prims.PROD: 1, prims.PAD: value.attrs.get("value")}
    return ops.full(value.shape, fills.get(value.op, 0), value.dtype)


def _for_kernels(value: Value) -> Value | None:
    match value.op, value.inputs:
        case prims.CHECK, [index]:
            # An embedding of no width moves nothing, but fails on an index that is out of range.
            table = Value(own.FILL, shape=(value["size"], 0), dtype=FLOAT, value=0)
            flat = ops.reshape(index, (dims.numel(index.shape),))
            return Value(own.CHECKED, [index, Value(own.LOOKUP, [table, flat])])
        case prims.TRUNC_DIV, [a, b]:
            # The kernel that truncates goes through float64.
            floor = Value(own.FLOOR_DIVIDE, [a, b])
            if _is_unsigned(a) and _is_unsigned(b):
                return floor
            inexact = ~ops.eq(floor * b, a)
            return floor + ((floor < 0) & inexact)
        case prims.SUM, [x] if x.dtype == INT and len(value["axes"]) == 1:
            # Over a single axis, the kernel adds integers up as floats.
            wider = ops.reshape(x, (*x.shape, 1))
            total = Value(prims.SUM, [wider], axes=(*value["axes"], x.rank))
            return ops.reshape(total, value.shape)
        case prims.CONCAT, xs if len(xs) > 5 and value.dtype == FLOAT and not is_contiguous(value):
            return _concat_by_fives(xs, value["axis"])
        case prims.PROD, [x]:
            return functools.reduce(
                lambda y, axis: ops.reduce(prims.PROD, y, [axis]), value["axes"], x
            )
        case prims.TOPK, [x]:
            return Value(own.TOPK_INTO, [x, empty(value.shape, x.dtype)])
        case prims.ADD_ROWS, [x, index, source]:
            rows = ops.expand(ops.along(index, 0, 2), source.shape)
            return ops.scatter(x, rows, source, 0, add=True)
        case prims.CONV | prims.MAX_POOL, _:
            return _window(value)
    return None


def _is_unsigned(x: Value) -> bool:
    if x.op in (prims.AND, prims.XOR, own.FLOOR_DIVIDE):
        return (any if x.op is prims.AND else all)(map(_is_unsigned, reversed(x.inputs)))
    return x.op is prims.ARANGE or (x.op is prims.CONSTANT and x["array"].min() >= 0)


def _concat_by_fives(xs: Sequence[Value], axis: int) -> Value:
    while len(xs) > 1:
        xs = [ops.concat(xs[start : start + 5], axis) for start in range(0, len(xs), 5)]
    return xs[0]


def _window(value: Value) -> Value:
    x, *weights = value.inputs
    window = dict(value.attrs)
    if not window.pop("channels_last"):
        x = ops.move_axis(x, 1, 3)
        if weights:
            weights[0] = ops.constant(np.moveaxis(weights[0]["array"], 1, 3))
    # XNNPACK pools a padded place as the nearest real one, which a dilated window may not cover.
    dilated = value.op is prims.MAX_POOL and tuple(value["dilation"]) != (1, 1)
    if dilated or not all(dims.is_static(*pair) for pair in value["padding"]):
        x = ops.pad(x, [(0, 0), *value["padding"], (0, 0)], 0 if weights else -math.inf)
        window["padding"] = ((0, 0), (0, 0))
    y = (
        Value(own.XNN_CONV, [x, *weights], bounds=None, **window)
        if weights
        else _max_pool(x, **window)
    )
    return y if value["channels_last"] else ops.move_axis(y, 3, 1)


def _max_pool(x: Value, kernel: tuple[int, int], **window: Any) -> Value:
    """XNNPACK's maximum can lose a NaN. A window's sum, held to zero, is NaN just where one is."""
    channels = x.shape[3]
    ones = ops.constant(np.ones((channels, *kernel, 1), FLOAT))
    # The sum would also be NaN for an entry of minus infinity, unless a ReLU has ruled that out.
    finite = x if x.op is prims.CLAMP and math.isfinite(x["low"]) else ops.clamp(x, 0, 0)
    nan_or_zero = Value(own.XNN_CONV, [finite, ones], groups=channels, bounds=(0, 0), **window)
    return Value(own.RAW_MAX_POOL, [x], kernel=kernel, **window) + nan_or_zero
