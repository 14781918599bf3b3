"""Rewrites that move large operators from ExecuTorch's scalar kernels to XNNPACK."""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np

from trainmod.backends.executorch.lower import masks, reductions
from trainmod.backends.executorch.lower import own_primitives as own
from trainmod.backends.executorch.lower.sizes import Sizes
from trainmod.backends.executorch.lower.xnnpack import MAX_RANK
from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph, walk
from trainmod.ir.primitive import Primitive
from trainmod.ir.value import FLOAT, Value
from trainmod.passes.checked import graph_pass

# From this many entries, several XNNPACK calls are quicker than one scalar kernel.
_LARGE = 512


@graph_pass()
def move_to_xnnpack(graph: Graph, sizes: Sizes, gradients: range) -> Graph:
    """Rewrite large operators in terms of those that XNNPACK has.

    `gradients` holds the positions of the results that are gradients.
    """
    others = [x for position, x in enumerate(graph.results) if position not in gradients]
    return graph.rewrite(_Rewriter(sizes, set(walk(others))))


class _Rewriter:
    """The rule of `move_to_xnnpack`.

    `visible` holds the values that outputs and buffers come from; the rest serve gradients.
    """

    def __init__(self, sizes: Sizes, visible: Collection[Value]) -> None:
        self._sizes = sizes
        self._visible = visible
        self._selector = masks.Selector()
        self._log_softmaxes: dict[Value, reductions.LogSoftmax] = {}

    def __call__(self, value: Value, old: Value) -> Value | None:
        match value.op, value.inputs:
            case prims.SUM | prims.MEAN, _ if value.dtype == FLOAT:
                return reductions.total(value, self._sizes)
            case prims.GATHER, [x, index] if x in self._log_softmaxes:
                if value["axis"] == value.rank - 1:
                    log = self._log_softmaxes[x]
                    return log.of(ops.gather(log.x, index, -1))
        if self._sizes.count(value) < _LARGE or value.rank > MAX_RANK or value.dtype != FLOAT:
            return None
        match value.op, value.inputs:
            case prims.WHERE, [condition, a, b]:
                return self._selector.select(condition, a, b)
            case prims.MAXIMUM | prims.MINIMUM, [a, b]:
                return _extreme(value.op, a, b)
            case prims.EXPAND, [x]:
                return _expand(x, value.shape)
            case prims.LOG_SOFTMAX, [x]:
                log = reductions.LogSoftmax(x)
                result = log.of(x)
                self._log_softmaxes[result] = log
                return result
            case prims.EXP, [x] if x in self._log_softmaxes:
                return self._log_softmaxes[x].probabilities
            case prims.EXP, [x]:
                # XNNPACK's gives zero for NaN.
                return Value(own.RAW_EXP, [x]) + masks.nan_or_zero(x)
            case prims.ERF, [x] if old not in self._visible:
                return _erf(x)
            case prims.GELU, [x] if value["approximate"]:
                scale = 2 * math.sqrt(2 / math.pi)
                inner = x * x * (scale * 0.044715) + scale
                return x * ops.sigmoid(x * inner)
            case prims.SLICE, [x] if value["step"] > 1:
                steps = ops.arange(value.shape[value["axis"]]) * value["step"]
                return ops.take(x, steps + value["start"], value["axis"])
        return None


@graph_pass()
def compare_on_xnnpack(graph: Graph, sizes: Sizes) -> Graph:
    """Compute on XNNPACK the large comparisons that `move_to_xnnpack` has left."""

    def rule(value: Value) -> Value | None:
        if masks.compares_floats(value) and sizes.count(value) >= _LARGE and value.rank <= MAX_RANK:
            return masks.as_bool(value)
        return None

    return graph.replace(rule)


def _extreme(op: Primitive, a: Value, b: Value) -> Value:
    for x, other in ((a, b), (b, a)):
        limit = other.scalar
        if limit is not None and not math.isnan(limit):
            clamped = ops.clamp(x, low=limit) if op is prims.MAXIMUM else ops.clamp(x, high=limit)
            return ops.expand(clamped, ops.broadcast_shapes(a.shape, b.shape))
    # XNNPACK keeps a NaN in its second operand, unless broadcasting makes it swap the two.
    raw = own.RAW_MAXIMUM if op is prims.MAXIMUM else own.RAW_MINIMUM
    result = Value(raw, [a, b]) + masks.nan_or_zero(a)
    return result if a.shape == b.shape else result + masks.nan_or_zero(b)


def _expand(x: Value, shape: dims.Shape) -> Value:
    if x.scalar is not None:
        return Value(own.FILL, shape=shape, dtype=FLOAT, value=x.scalar)
    grown = tuple(1 if size == old else size for size, old in zip(shape, x.shape, strict=True))
    if dims.is_static(*grown) and math.prod(grown) <= 4096:
        return x * ops.constant(np.ones(grown, FLOAT))
    return x * Value(own.FILL, shape=grown, dtype=FLOAT, value=1.0)


def _erf(z: Value) -> Value:
    """From gelu(x) = x (1 + erf(x / sqrt 2)) / 2. The error is absolute, about 1e-7."""
    # The tiny term keeps x from being zero, as it is divided by.
    x = ops.clamp(z * math.sqrt(2) + 1.2345e-30, -10, 10)
    return ops.gelu(x, approximate=False) / x * 2 - 1
