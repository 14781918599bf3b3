"""Rewrites without which ExecuTorch could not run a graph, or would not run it exactly."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainmod.backends.executorch.lower import own_primitives as own
from trainmod.backends.executorch.lower.memory import is_contiguous
from trainmod.backends.executorch.lower.sizes import Sizes
from trainmod.backends.executorch.lower.xnnpack import MAX_CONCAT
from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import FLOAT, INT, Value
from trainmod.passes.checked import graph_pass, has_no_placeholders

_SIGMOIDS = (prims.SIGMOID, prims.GATE)
_VIEWS = (prims.RESHAPE, prims.SLICE)
_SATURATION = 128


def _uninitialised(shape: dims.Shape, dtype: ops.DType) -> Value:
    """Memory that nothing writes."""
    return Value(own.EMPTY, shape=shape, dtype=dtype)


@graph_pass(requires=[has_no_placeholders])
def drop_empty_tensors(graph: Graph) -> Graph:
    """Compute nothing on a tensor of no elements: XNNPACK refuses it, and kernels divide by 0."""
    return graph.replace(_without_empty_tensors)


@graph_pass(
    removes=[prims.CHECK, prims.TRUNC_DIV, prims.TOPK, prims.ADD_ROWS, prims.CONV, prims.MAX_POOL]
)
def fit_kernels(graph: Graph) -> Graph:
    """Replace what no kernel computes, or computes exactly."""
    return graph.replace(_for_kernels)


@graph_pass()
def clamp_sigmoids(graph: Graph, sizes: Sizes) -> Graph:
    """Clamp a sigmoid's argument. XNNPACK's is NaN for huge ones, long after it is 0 or 1.

    A tensor that is cut into gates is clamped whole, which the product that makes it does for free.
    """
    saturated = _saturated(graph)

    def source(x: Value) -> Value:
        while x.op in _VIEWS and x.inputs[0] in saturated:
            x = x.inputs[0]
        return x

    sigmoids = [x for x in graph if x.op in _SIGMOIDS and sizes.suits_xnnpack(x)]
    wholes = {source(x.inputs[0]) for x in sigmoids if x.inputs[0] in saturated}

    def rule(value: Value, old: Value) -> Value | None:
        if value.op in _SIGMOIDS:
            (x,) = value.inputs
            is_safe = old.inputs[0] in saturated or not sizes.suits_xnnpack(value)
            value = ops.sigmoid(x if is_safe else ops.clamp(x, -_SATURATION, _SATURATION))
        return ops.clamp(value, -_SATURATION, _SATURATION) if old in wholes else value

    return graph.rewrite(rule)


def _saturated(graph: Graph) -> set[Value]:
    """The values that only sigmoids and tanh read, whole or in parts."""
    exact = set(graph.results)
    for value in reversed(graph.schedule):
        if value.op not in (*_SIGMOIDS, prims.TANH) and (value.op not in _VIEWS or value in exact):
            exact.update(value.inputs)
    return set(graph) - exact


def _without_empty_tensors(value: Value) -> Value | None:
    if 0 in value.shape:
        if value.op in (prims.INPUT, prims.STATE):
            return None
        if dims.is_static(*value.shape):
            return _uninitialised(value.shape, value.dtype)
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
            return Value(own.AFTER, [index, Value(own.LOOKUP, [table, flat])])
        case prims.TRUNC_DIV, [a, b]:
            # The kernel that truncates goes through float64.
            floor = Value(own.FLOOR_DIVIDE, [a, b])
            if _is_nonnegative(a) and _is_nonnegative(b):
                return floor
            inexact = ~ops.eq(floor * b, a)
            return floor + ((floor < 0) & inexact)
        case prims.SUM, [x] if x.dtype == INT and len(value["axes"]) == 1:
            # Over a single axis, the kernel adds integers up as floats.
            wider = ops.reshape(x, (*x.shape, 1))
            total = Value(prims.SUM, [wider], axes=(*value["axes"], x.rank))
            return ops.reshape(total, value.shape)
        case prims.CONCAT, xs if len(xs) > MAX_CONCAT and value.dtype == FLOAT:
            return None if is_contiguous(value) else _concat_in_stages(xs, value["axis"])
        case prims.PROD, [x]:
            product: Value = x
            for axis in value["axes"]:
                product = ops.reduce(prims.PROD, product, [axis])
            return product
        case prims.TOPK, [x]:
            return Value(own.TOPK_INTO, [x, _uninitialised(value.shape, x.dtype)])
        case prims.ADD_ROWS, [x, index, source]:
            rows = ops.expand(ops.along(index, 0, 2), source.shape)
            return ops.scatter(x, rows, source, 0, add=True)
        case prims.CONV | prims.MAX_POOL, _:
            return _image_operator(value)
    return None


def _is_nonnegative(x: Value) -> bool:
    match x:
        case Value(prims.AND, [a, b]):  # a mask comes second, and settles it at once
            return _is_nonnegative(b) or _is_nonnegative(a)
        case Value(prims.XOR | own.FLOOR_DIVIDE, [a, b]):
            return _is_nonnegative(b) and _is_nonnegative(a)
        case Value(prims.CONSTANT, [], {"array": array}):
            return bool(array.min() >= 0)
    return x.op is prims.ARANGE


def _concat_in_stages(xs: Sequence[Value], axis: int) -> Value:
    while len(xs) > 1:
        starts = range(0, len(xs), MAX_CONCAT)
        xs = [ops.concat(xs[start : start + MAX_CONCAT], axis) for start in starts]
    return xs[0]


def _image_operator(value: Value) -> Value:
    """Put a convolution or max pool in XNNPACK's layout, with padding that it can do."""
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
    if weights:
        y = Value(own.XNN_CONV, [x, *weights], bounds=None, **window)
    else:
        y = _max_pool(x, **window)
    return y if value["channels_last"] else ops.move_axis(y, 3, 1)


def _max_pool(x: Value, kernel: tuple[int, int], **window: Any) -> Value:
    """Pool, and add back any NaN that XNNPACK loses: a window's sum clamped to zero keeps it."""
    channels = x.shape[3]
    ones = ops.constant(np.ones((channels, *kernel, 1), FLOAT))
    # The sum would also be NaN for an entry of minus infinity, unless a ReLU has ruled that out.
    finite = x if x.op is prims.CLAMP and math.isfinite(x["low"]) else ops.clamp(x, 0, 0)
    nan_or_zero = Value(own.XNN_CONV, [finite, ones], groups=channels, bounds=(0, 0), **window)
    return Value(own.RAW_MAX_POOL, [x], kernel=kernel, **window) + nan_or_zero
