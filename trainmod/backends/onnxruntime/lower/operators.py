"""Each primitive as standard ONNX operators that ONNX Runtime has kernels for since 1.19.

A new primitive is a row in `_DIRECT` if one operator has its operands and no attributes, and else
a case in `lower_value`. The first case that matches is taken, so a special one goes first.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainmod.backends.onnxruntime.lower import barriers, exact, raw_node
from trainmod.backends.onnxruntime.lower.builder import Builder
from trainmod.ir import dims, ops, prefix
from trainmod.ir import primitives as prims
from trainmod.ir.value import BOOL, FLOAT, INT, Value

_DIRECT = {op: op.name.capitalize() for op in prims.UNARY} | {
    prims.ISNAN: "IsNaN",
    prims.GATE: "Sigmoid",
    prims.ADD: "Add",
    prims.SUB: "Sub",
    prims.MUL: "Mul",
    prims.DIV: "Div",
    prims.POW: "Pow",
    prims.TRUNC_DIV: "Div",
    prims.MAXIMUM: "Max",
    prims.MINIMUM: "Min",
    prims.EQ: "Equal",
    prims.LT: "Less",
    prims.LE: "LessOrEqual",
    prims.WHERE: "Where",
    prims.SOFTMAX: "Softmax",
    prims.LOG_SOFTMAX: "LogSoftmax",
}
_EXACT = {prims.SIGMOID: exact.sigmoid, prims.SQRT: exact.sqrt, prims.ERF: exact.erf}
_REDUCTIONS = {prims.SUM: "ReduceSum", prims.MEAN: "ReduceMean", prims.PROD: "ReduceProd"}
_LARGEST_LOOKUP = 1024
_LARGE_SUM = 1 << 12
# Up to this many entries, one Where is quicker than the nodes that stand in for it.
_LARGEST_WHERE = 2048


def lower_value(b: Builder, value: Value, inputs: Sequence[str]) -> str:
    """Add the nodes that compute `value` from the tensors `inputs`, and return its name."""
    match value.op, inputs:
        case prims.INPUT | prims.STATE, _:
            return str(value["name"])
        case prims.CONSTANT, _:
            return b.names.constant(value["array"], value["name"])
        case raw_node.NODE, _:
            return raw_node.lower_node(b, value, inputs)
        case prims.SIZE, _:
            return b.scalar(value["extent"])
        case prims.ARANGE, _:
            return b.node("Range", b.scalar(0), b.scalar(value.shape[0]), b.scalar(1))
        case prims.MAXIMUM | prims.MINIMUM, [x, y] if value.dtype == INT:
            # Some builds compare only the low 32 bits in Max and Min.
            less = b.node("Less", x, y)
            if value.op is prims.MAXIMUM:
                return b.node("Where", less, y, x)
            return b.node("Where", less, x, y)
        case prims.SQRT, [x] if ops.is_positive_and_finite(value.inputs[0]):
            return b.node("Sqrt", x)
        case op, [x] if op in _EXACT:
            return _EXACT[op](b, x)
        case prims.WHERE, _ if _zeroes_entries(value):
            return _zero_entries(b, value, *inputs)
        case prims.DIV, [_, x] if _is_reciprocal(value):
            # The optimiser that folds a Div of 1 into the Mul after it can crash the process.
            return b.node("Reciprocal", x)
        case (prims.MUL | prims.DIV) as op, _:
            return b.node(_DIRECT[op], *barriers.for_scaling(b, value, inputs))
        case op, _ if op in _DIRECT:
            return b.node(_DIRECT[op], *inputs)
        case prims.AND | prims.OR | prims.XOR, _:
            name = value.op.name.capitalize()
            return b.node(name if value.dtype == BOOL else f"Bitwise{name}", *inputs)
        case prims.GELU, [x]:
            return b.node("Gelu", x, approximate="tanh" if value["approximate"] else "none")
        case prims.CLAMP, [x] if ops.is_relu(value):
            return b.node("Relu", x)
        case prims.CLAMP, [x]:
            low, high = b.literal(value["low"], FLOAT), b.literal(value["high"], FLOAT)
            return b.node("Clip", x, low, high)
        case prims.CAST, [x]:
            return b.cast(x, value.dtype)
        case prims.SUM, [x] if _adds_many_rows(value):
            return _sum_of_rows(b, value, x)
        case prims.SUM, [x] if value.dtype == INT:
            return exact.integer_sum(b, value, x)
        case prims.PROD, [x] if value.dtype == INT:
            return exact.integer_product(b, value, x)
        case prims.AMAX | prims.AMIN, [x]:
            return exact.extreme(b, value, x)
        case op, [x] if op in _REDUCTIONS:
            return b.node(_REDUCTIONS[op], x, b.vector(*value["axes"]))
        case prims.ARGMAX, [x]:
            return exact.argmax(b, value, x)
        case prims.TOPK, [x]:
            _, indices = b.top_k(x, value["count"])
            return indices
        case prims.CUMSUM, [x]:
            return b.node("CumSum", x, b.scalar(value["axis"]))
        case prims.RESHAPE, [x]:
            return _reshape(b, x, value.shape)
        case prims.EXPAND, [x]:
            return b.node("Expand", x, b.vector(*value.shape))
        case prims.TRANSPOSE, [x]:
            return b.node("Transpose", x, perm=value["perm"])
        case prims.SLICE, [x]:
            axis, start, step = value["axis"], value["start"], value["step"]
            end = dims.dim(start + value.shape[axis] * step)
            return b.slice(x, axis=axis, start=start, end=end, step=step)
        case prims.CONCAT, _:
            return b.node("Concat", *inputs, axis=value["axis"])
        case prims.PAD, [x]:
            befores, afters = zip(*value["pads"], strict=True)
            pads = b.vector(*befores, *afters)
            return b.node("Pad", x, pads, b.literal(value["value"], value.dtype))
        case prims.TRIM, [x, count]:
            end = b.node("Unsqueeze", count, b.vector(0))
            return b.node("Slice", x, b.vector(0), end, b.vector(value["axis"]))
        case prefix.PREFIX, [x, count]:
            return b.prefix(x, count, value["length"].name)
        case prims.CHECK, [index]:
            return _check(b, index, value["size"])
        case prims.TAKE, [x, index] if value.dtype == BOOL:
            # The WebGPU kernel gathers booleans four at a time, and reads past the last index.
            return b.cast(b.node("Gather", b.cast(x, FLOAT), index, axis=value["axis"]), BOOL)
        case prims.TAKE, _:
            return b.node("Gather", *inputs, axis=value["axis"])
        case prims.GATHER, _:
            return b.node("GatherElements", *inputs, axis=value["axis"])
        case prims.SCATTER, _:
            reduction = "add" if value["add"] else "none"
            return b.node("ScatterElements", *inputs, axis=value["axis"], reduction=reduction)
        case prims.ADD_ROWS, [x, index, source]:
            # ScatterND is threaded over the indices, and loses updates when one is repeated.
            column = b.node("Unsqueeze", index, b.vector(1))
            index = b.node("Expand", column, b.vector(1, value.shape[1]))
            return b.node("ScatterElements", x, index, source, axis=0, reduction="add")
        case prims.MATMUL, _:
            return product(b, value, inputs)
        case prims.CONV, _:
            return b.node("Conv", *inputs, group=value["groups"], **_window(value))
        case prims.MAX_POOL, [x]:
            return _max_pool(b, value, x)
    raise AssertionError(f"{value} is not a primitive")


def _is_reciprocal(value: Value) -> bool:
    one, x = value.inputs
    return bool(one.scalar == 1) and x.shape == value.shape


def _reshape(b: Builder, x: str, shape: dims.Shape) -> str:
    """Reshape `x`. A lone dynamic size is left to the runtime, so that the shape is a constant."""
    dynamic = [size for size in shape if not dims.is_static(size)]
    if len(dynamic) == 1 and 0 not in shape:
        sizes = [size if dims.is_static(size) else -1 for size in shape]
        return b.node("Reshape", x, b.vector(*sizes))
    return b.node("Reshape", x, b.vector(*shape), allowzero=1)


def product(b: Builder, value: Value, inputs: Sequence[str]) -> str:
    """Lower a matmul. A 2-D one may have a third input, which is added to it."""
    transpose_a, transpose_b = value["transpose_a"], value["transpose_b"]
    if 0 in value.inputs[0].shape:  # which Gemm refuses in some builds
        total = inputs[2] if len(inputs) == 3 else b.literal(0, FLOAT)
        return b.node("Expand", total, b.vector(*value.shape))
    if value.rank == 2:
        return b.node("Gemm", *inputs, transA=int(transpose_a), transB=int(transpose_b))
    left, right = barriers.for_product(b, value, inputs)
    # The runtime folds these transposes back into the product.
    swap = [*range(value.rank - 2), value.rank - 1, value.rank - 2]
    if transpose_a:
        left = b.node("Transpose", left, perm=swap)
    if transpose_b:
        right = b.node("Transpose", right, perm=swap)
    return b.node("MatMul", left, right)


def _zeroes_entries(value: Value) -> bool:
    """Whether a large `where` has zero for one branch, as a ReLU's gradient does."""
    condition, *branches = value.inputs
    kept = [x for x in branches if x.scalar != 0]
    is_whole = len(kept) == 1 and kept[0].shape == condition.shape == value.shape
    return is_whole and dims.example_of(dims.numel(value.shape)) > _LARGEST_WHERE


def _zero_entries(b: Builder, value: Value, condition: str, if_true: str, if_false: str) -> str:
    """Gather from two rows, one of them zeros. Where branches on each entry, and is slower.

    A product with the mask would turn an infinite gradient into NaN, not zero.
    """
    keeps_true = value.inputs[1].scalar != 0
    row = b.node("Flatten", if_true if keeps_true else if_false, axis=0)
    rows = b.node("Pad", row, b.vector(1, 0, 0, 0) if keeps_true else b.vector(0, 0, 1, 0))
    index = b.node("Flatten", b.cast(condition, np.int32), axis=0)
    picked = b.node("GatherElements", rows, index, axis=0)
    return b.node("Reshape", picked, b.vector(*value.shape), allowzero=1)


def _adds_many_rows(value: Value) -> bool:
    whole, last = value.inputs[0].shape, value["axes"][-1]
    is_leading = last < value.rank - 1 and dims.numel(value.shape[:last]) == 1
    return is_leading and value.dtype == FLOAT and dims.example_of(dims.numel(whole)) >= _LARGE_SUM


def _sum_of_rows(b: Builder, value: Value, x: str) -> str:
    """Sum by a product with ones, which is vectorised more widely than ReduceSum is."""
    rows = dims.numel(value.inputs[0].shape[axis] for axis in value["axes"])
    ones = b.node("Expand", b.literal(1, FLOAT), b.vector(1, rows))
    total = b.node("Gemm", ones, b.node("Reshape", x, b.vector(rows, dims.numel(value.shape))))
    return b.node("Reshape", total, b.vector(*value.shape))


def _check(b: Builder, index: str, size: dims.Dim) -> str:
    """Fail the run on a bad index. Gather does so past its table's end, but not below zero."""
    negative = b.node("Less", index, b.scalar(0))
    if dims.is_static(size) and size <= _LARGEST_LOOKUP:
        index = b.node("Where", negative, b.scalar(size), index)
        return b.node("Gather", b.literal(np.arange(size)), index)
    outside = b.node("Or", negative, b.node("GreaterOrEqual", index, b.scalar(size)))
    return b.node("Add", index, b.node("Gather", b.vector(0), b.cast(outside, INT)))


def _window(value: Value) -> dict[str, Any]:
    befores, afters = zip(*value["padding"], strict=True)
    return {"strides": value["stride"], "dilations": value["dilation"], "pads": befores + afters}


def _max_pool(b: Builder, value: Value, x: str) -> str:
    window = _window(value)
    if max(window["pads"]) >= min(value["kernel"]):  # more than MaxPool accepts
        top, left, bottom, right = window.pop("pads")
        pads = b.vector(0, 0, top, left, 0, 0, bottom, right)
        x = b.node("Pad", x, pads, b.literal(-math.inf, FLOAT))
    return exact.max_pool(b, value, x, window | {"kernel_shape": value["kernel"]})
