"""What runs each operator: an XNNPACK node where one is faster and as exact, else a kernel.

A new primitive needs a case in `_kernel`, or a row in `_BINARY_KERNELS`; a unary one that has
ATen's name needs neither. A case in `_faster_node` then moves its large tensors to XNNPACK.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from trainmod.backends.executorch.lower import own_primitives as own
from trainmod.backends.executorch.lower.memory import offset_in_input
from trainmod.backends.executorch.lower.sizes import Sizes
from trainmod.backends.executorch.lower.xnnpack import (
    KEEP_DIMS,
    MAX_CONCAT,
    MAX_RANK,
    TRANSPOSE_WEIGHTS,
    Node,
)
from trainmod.ir import dims, ops, prefix
from trainmod.ir import primitives as prims
from trainmod.ir.primitive import DType
from trainmod.ir.value import BOOL, FLOAT, Value


@dataclass(frozen=True)
class Kernel:
    """A call of `name` on `args`, and then on the result.

    Among the arguments a tuple is a list of sizes, and a list is one of tensors.
    """

    name: str
    args: tuple[Any, ...]
    in_place: bool = False
    # If not, the call is on `args` alone, and writes to one of them.
    has_result: bool = True


@dataclass(frozen=True)
class Item:
    """An argument that is the number in a scalar tensor."""

    scalar: Value


_FEW_RUNS, _SHORT_MOVE = 64, 8192

# Not its square root, which gives NaN for infinity, its sine, which is poor for large angles, or
# its logarithm, which is poor near 1.
_UNARY_NODES = {
    prims.NEG: "Negate",
    prims.ABS: "Abs",
    prims.FLOOR: "Floor",
    prims.CEIL: "Ceiling",
    prims.SIGMOID: "Sigmoid",
    prims.TANH: "Tanh",
    own.RAW_EXP: "Exp",
}
_BINARY_NODES = {
    prims.ADD: "Add",
    prims.SUB: "Subtract",
    prims.MUL: "Multiply",
    prims.DIV: "Div",
    own.RAW_MAXIMUM: "Maximum",
    own.RAW_MINIMUM: "Minimum",
}
_BITS_NODES = {
    own.ADD_BITS: "Add",
    own.SUB_BITS: "Subtract",
    own.BITS_ABOVE: "Subtract",
    own.MUL_BITS: "Multiply",
    own.MAXIMUM_BITS: "Maximum",
    own.MINIMUM_BITS: "Minimum",
}
_BINARY_KERNELS = {
    prims.MUL: "mul.out",
    prims.DIV: "div.out",
    prims.POW: "pow.Tensor_Tensor_out",
    prims.MAXIMUM: "maximum.out",
    prims.MINIMUM: "minimum.out",
    prims.EQ: "eq.Tensor_out",
    prims.LT: "lt.Tensor_out",
    prims.LE: "le.Tensor_out",
    prims.AND: "bitwise_and.Tensor_out",
    prims.OR: "bitwise_or.Tensor_out",
    prims.XOR: "bitwise_xor.Tensor_out",
    own.FLOOR_DIVIDE: "floor_divide.out",
}


def choose(value: Value, sizes: Sizes) -> Node | Kernel:
    """Choose what computes `value`."""
    if _is_only_sized(value):
        return Kernel("empty.out", (value.shape, None))  # it sets the size, and writes nothing
    node = _required_node(value)
    if node is None and sizes.suits_xnnpack(value) and not _is_short_move(value, sizes):
        node = _faster_node(value)
    return node or _kernel(value)


def _is_only_sized(value: Value) -> bool:
    """Whether `value` is memory that other instructions write."""
    match value:
        case Value(own.EMPTY | own.STACK) | Value(own.AFTER, [Value(own.STACK), _]):
            return True
    return value.op is prims.SLICE and offset_in_input(value) is not None


def _is_short_move(value: Value, sizes: Sizes) -> bool:
    """Whether `value` is a few runs of memory, which a kernel copies sooner than XNNPACK starts."""
    if value.op not in (own.COPY, prims.SLICE, prims.CONCAT) or value.attrs.get("step", 1) != 1:
        return False
    # In 1.4.1, a slice copies each entry of its own axis apart.
    outer_axes = value.attrs.get("axis", 0) + (value.op is prims.SLICE)
    runs = math.prod(sizes.shape(value)[:outer_axes]) * len(value.inputs)
    return runs <= _FEW_RUNS and sizes.count(value) <= _SHORT_MOVE


def _required_node(value: Value) -> Node | None:
    """The node of an operator that only XNNPACK runs."""
    bounds = value.attrs.get("bounds")
    match value.op, value.inputs:
        case prims.MATMUL, [a, b]:
            flags = TRANSPOSE_WEIGHTS if value["transpose_b"] else 0
            return Node("BatchMatMul", (a, b), {"flags": flags})
        case own.LINEAR, [x, *rest]:
            fields = {"flags": 0 if value["transpose_b"] else TRANSPOSE_WEIGHTS}
            if all(weight.op is prims.CONSTANT for weight in rest):
                return Node("FullyConnected", (x,), fields, weights=rest, bounds=bounds)
            return Node("FullyConnected", value.inputs, fields, bounds=bounds)
        case own.XNN_CONV, [x, weight, *bias]:
            groups = value["groups"]
            channels = {"group_in": weight.shape[3], "group_out": weight.shape[0] // groups}
            window = _window(value, weight.shape[1:3]) | channels | {"groups": groups}
            return Node("Conv", (x,), window, weights=(weight, *bias), bounds=bounds)
        case own.RAW_MAX_POOL, [x]:
            return Node("MaxPool", (x,), _window(value, value["kernel"]))
        case own.MASK_TO_BOOL, [x]:
            return Node("Convert", (x,))
        case own.MIDDLE_MEAN, [x]:
            return Node("Mean", (x,), {"flags": KEEP_DIMS})
        case op, operands if op in _BITS_NODES:
            return Node(_BITS_NODES[op], operands, on_bits=True, in_place=True)
        case (own.RAW_MAXIMUM | own.RAW_MINIMUM) as op, operands:
            return Node(_BINARY_NODES[op], operands, in_place=True)
    return None


def _window(value: Value, kernel: tuple[int, int]) -> dict[str, Any]:
    (top, bottom), (left, right) = value["padding"]
    height, width = kernel
    stride_h, stride_w = value["stride"]
    dilation_h, dilation_w = value["dilation"]
    return {
        "height": height,
        "width": width,
        "stride_h": stride_h,
        "stride_w": stride_w,
        "dilation_h": dilation_h,
        "dilation_w": dilation_w,
        "top": top,
        "right": right,
        "bottom": bottom,
        "left": left,
    }


def _faster_node(value: Value) -> Node | None:
    """The node that computes a large `value` in place of its kernel, if there is one."""
    # The kernel of a slice along the last axis copies one entry at a time.
    slices_codes = value.op is prims.SLICE and value.dtype.name in ("int8", "uint8", "float16")
    if not (value.dtype == FLOAT or slices_codes) or value.rank > MAX_RANK:
        return None
    match value.op, value.inputs:
        case op, [x] if op in _UNARY_NODES:
            return Node(_UNARY_NODES[op], (x,), in_place=True)
        case op, [a, b] if op in _BINARY_NODES:
            return Node(_BINARY_NODES[op], (a, b), in_place=True)
        case prims.SQRT, [x] if ops.is_positive_and_finite(x):
            return Node("SquareRoot", (x,), in_place=True)
        case prims.GELU, [x] if not value["approximate"]:
            return Node("Gelu", (x,), in_place=True)
        case prims.CLAMP, [x] if value["low"] <= value["high"]:
            return Node("Clamp", (x,), bounds=(value["low"], value["high"]), in_place=True)
        case prims.SOFTMAX, [x]:
            return Node("Softmax", (x,), in_place=True)
        case prims.CAST, [x] if x.dtype.itemsize == 1 or x.dtype == "float16":
            return Node("Convert", (x,))
        case own.COPY, [x]:
            return Node("Copy", (x,))
        case prims.TRANSPOSE, [x]:
            return Node("Transpose", (x,), {"num_dims": x.rank, "perm": value["perm"]})
        case prims.CONCAT, xs if len(xs) <= MAX_CONCAT:
            return Node(f"Concat{len(xs)}", xs, {"axis": value["axis"]})
        case prims.PAD, [x] if all(dims.is_static(*pair) for pair in value["pads"]):
            before, after = zip(*value["pads"], strict=True)
            return Node("Pad", (x,), {"before": before, "after": after, "value": value["value"]})
        case prims.SLICE, [x] if value["step"] == 1:
            axis, start = value["axis"], value["start"]
            if dims.is_static(start, value.shape[axis]):
                # A size of 0 takes the whole axis.
                offsets = tuple(start if i == axis else 0 for i in range(x.rank))
                counts = tuple(value.shape[i] if i == axis else 0 for i in range(x.rank))
                fields = {"num_dims": x.rank, "offsets": offsets, "sizes": counts}
                return Node("Slice", (x,), fields)
    return None


def _kernel(value: Value) -> Kernel:
    """The call of ExecuTorch's own kernel, with arguments in the order of its schema."""
    attrs = value.attrs
    match value.op, value.inputs:
        case prims.SIZE, _:
            return Kernel("scalar_tensor.out", (attrs["extent"],))
        case prims.ARANGE, _:
            return Kernel("arange.out", (value.shape[0],))
        case own.FILL, _:
            return Kernel("full.out", (value.shape, attrs["value"]))
        case prims.NOT, [x]:
            return Kernel("logical_not.out", (x,))
        case op, [x] if op in prims.UNARY:
            return Kernel(f"{op}.out", (x,), in_place=True)
        case prims.GELU, [x]:
            return Kernel("gelu.out", (x, "tanh" if attrs["approximate"] else "none"))
        case prims.CLAMP, [x]:
            low, high = (None if math.isinf(end) else end for end in (attrs["low"], attrs["high"]))
            return copy(x) if low is None and high is None else Kernel("clamp.out", (x, low, high))
        case (prims.ADD | prims.SUB) as op, [a, b]:
            return Kernel(f"{op}.out", (a, b, 1), in_place=True)
        case op, [a, b] if op in _BINARY_KERNELS:
            return Kernel(_BINARY_KERNELS[op], (a, b), in_place=True)
        case prims.WHERE, operands:
            return Kernel("where.self_out", operands, in_place=True)
        case prims.CAST, [x]:
            return Kernel("_to_copy.out", (x, False, None))
        case own.COPY, [x]:
            return copy(x)
        case prims.SUM | prims.MEAN, [x]:
            name = "sum.IntList_out" if value.op is prims.SUM else "mean.out"
            return Kernel(name, (x, attrs["axes"], True, None))
        case prims.AMAX | prims.AMIN, [x]:
            return Kernel(f"{value.op}.out", (x, attrs["axes"], True))
        case prims.PROD, [x]:
            return Kernel("prod.int_out", (x, attrs["axes"][0], True, None))
        case prims.ARGMAX, [x]:
            return Kernel("argmax.out", (x, attrs["axis"], True))
        case own.TOPK_INTO, [x, spare]:
            return Kernel("topk.values", (x, value.shape[-1], x.rank - 1, True, True, spare))
        case prims.CUMSUM, [x]:
            return Kernel("cumsum.out", (x, attrs["axis"], None))
        case prims.SOFTMAX | prims.LOG_SOFTMAX, [x]:
            return Kernel(f"_{value.op}.out", (x, x.rank - 1, False))
        case prims.RESHAPE | own.AFTER, [x, *_]:
            return Kernel("executorch_prim::et_view.default", (x, value.shape))
        case own.ENTRY, [x, step]:
            return Kernel("select_copy.int_out", (x, 0, step))
        case own.PUT, operands:
            return Kernel("executorch_prim::et_copy_index.tensor", operands, has_result=False)
        case prims.EXPAND, [x]:
            return Kernel("expand_copy.out", (x, value.shape, False))
        case prims.TRANSPOSE, [x]:
            return Kernel("permute_copy.out", (x, attrs["perm"]))
        case prims.SLICE, [x]:
            axis, start, step = attrs["axis"], attrs["start"], attrs["step"]
            end = dims.dim(start + value.shape[axis] * step)
            return Kernel("slice_copy.Tensor_out", (x, axis, start, end, step))
        case prims.TRIM, [x, count]:
            return Kernel("slice_copy.Tensor_out", (x, attrs["axis"], 0, Item(count), 1))
        case prefix.PREFIX, [x, _]:
            return Kernel("slice_copy.Tensor_out", (x, 0, 0, attrs["length"], 1))
        case prims.CONCAT, xs:
            return Kernel("cat.out", (list(xs), attrs["axis"]))
        case prims.PAD, [x]:
            pads = tuple(size for pair in reversed(attrs["pads"]) for size in pair)
            return Kernel("constant_pad_nd.out", (x, pads, _number(attrs["value"], x.dtype)))
        case own.SMALL_PRODUCT, operands:
            return Kernel("mm.out", operands)
        case own.LOOKUP, [table, index]:
            return Kernel("embedding.out", (table, index, -1, False, False))
        case prims.TAKE, [x, index]:
            return Kernel("index_select.out", (x, attrs["axis"], index))
        case prims.GATHER, [x, index]:
            return Kernel("gather.out", (x, attrs["axis"], index, False))
        case prims.SCATTER, [x, index, source]:
            name = "scatter_add.out" if attrs["add"] else "scatter.src_out"
            return Kernel(name, (x, attrs["axis"], index, source), in_place=True)
    raise NotImplementedError(f"{value.op} is not a primitive that ExecuTorch can run")


def _number(x: float, dtype: DType) -> float:
    """`x` as the Python type that a kernel expects with a tensor of `dtype`."""
    if dtype == FLOAT:
        return float(x)
    return bool(x) if dtype == BOOL else int(x)


def copy(x: Value) -> Kernel:
    return Kernel("clone.out", (x, None))
