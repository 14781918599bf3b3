"""What runs each operator: an XNNPACK node where one is faster and as exact, else a kernel."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from trainmod.exporter.executorch.memory import offset_in_input
from trainmod.exporter.executorch.sizes import Sizes
from trainmod.exporter.executorch.xnnpack import KEEP_DIMS, MAX_RANK, TRANSPOSE_WEIGHTS, Node
from trainmod.exporter.ir import dims
from trainmod.exporter.ir.value import BOOL, FLOAT, UNARY, Value


@dataclass(frozen=True)
class Kernel:
    """A call of `name` on `args`, and then on the result.

    Among the arguments a tuple is a list of sizes, and a list is one of tensors.
    """

    name: str
    args: tuple[Any, ...]
    in_place: bool = False


# Not its square root, which gives NaN for infinity, its sine, which is poor for large angles, or
# its logarithm, which is poor near 1.
_UNARY_NODES = {
    **{"neg": "Negate", "abs": "Abs", "floor": "Floor", "ceil": "Ceiling", "raw_exp": "Exp"},
    **{"sigmoid": "Sigmoid", "tanh": "Tanh"},
}
_BINARY_NODES = {"add": "Add", "sub": "Subtract", "mul": "Multiply", "div": "Div"}
# These two lose a NaN, which `maximum` and `minimum` do not.
_BINARY_NODES |= {"raw_maximum": "Maximum", "raw_minimum": "Minimum"}
_BITS_NODES = {"mul_bits": "Multiply", "add_bits": "Add", "sub_bits": "Subtract"}
_BITS_NODES |= {"maximum_bits": "Maximum", "minimum_bits": "Minimum"}

_BINARY_KERNELS = {
    **{op: f"{op}.out" for op in ("mul", "div", "maximum", "minimum", "floor_divide")},
    **{op: f"{op}.Tensor_out" for op in ("eq", "lt", "le")},
    **{op: f"bitwise_{op}.Tensor_out" for op in ("and", "or", "xor")},
    "pow": "pow.Tensor_Tensor_out",
}


def choose(value: Value, sizes: Sizes) -> Node | Kernel:
    if value.op == "slice" and offset_in_input(value) is not None:
        return Kernel("empty.out", (value.shape, None))  # it sets the size, and writes nothing
    node = _required_node(value)
    if node is None and sizes.suits_xnnpack(value):
        node = _faster_node(value)
    return node or _kernel(value)


def _required_node(value: Value) -> Node | None:
    """The node of an operator that only XNNPACK runs."""
    bounds = value.attrs.get("bounds")
    match value.op, value.inputs:
        case "matmul", [a, b]:
            return Node("BatchMatMul", (a, b), {"flags": TRANSPOSE_WEIGHTS * value["transpose_b"]})
        case "linear", [x, *rest]:
            fields = {"flags": 0 if value["transpose_b"] else TRANSPOSE_WEIGHTS}
            if all(weight.op == "constant" for weight in rest):
                return Node("FullyConnected", (x,), fields, rest, bounds)
            return Node("FullyConnected", value.inputs, fields, (), bounds)
        case "conv", [x, weight, *bias]:
            groups = value["groups"]
            channels = {"group_in": weight.shape[3], "group_out": weight.shape[0] // groups}
            window = _window(value, weight.shape[1:3]) | channels | {"groups": groups}
            return Node("Conv", (x,), window, (weight, *bias), bounds)
        case "raw_max_pool", [x]:
            return Node("MaxPool", (x,), _window(value, value["kernel"]))
        case "mask_to_bool", [x]:
            return Node("Convert", (x,))
        case "middle_mean", [x]:
            return Node("Mean", (x,), {"flags": KEEP_DIMS})
        case op, operands if op in _BITS_NODES:
            return Node(_BITS_NODES[op], operands, on_bits=True, in_place=True)
        case ("raw_maximum" | "raw_minimum") as op, operands:
            return Node(_BINARY_NODES[op], operands, in_place=True)
    return None


def _window(value: Value, kernel: tuple[int, int]) -> dict[str, Any]:
    (top, bottom), (left, right) = value["padding"]
    names = ("height", "width", "stride_h", "stride_w", "dilation_h", "dilation_w")
    fields = dict(zip(names, (*kernel, *value["stride"], *value["dilation"]), strict=True))
    return fields | {"top": top, "right": right, "bottom": bottom, "left": left}


def _faster_node(value: Value) -> Node | None:
    if value.dtype != FLOAT or value.rank > MAX_RANK:
        return None
    match value.op, value.inputs:
        case op, [x] if op in _UNARY_NODES:
            return Node(_UNARY_NODES[op], (x,), in_place=True)
        case op, [a, b] if op in _BINARY_NODES:
            return Node(_BINARY_NODES[op], (a, b), in_place=True)
        case "gelu", [x] if not value["approximate"]:
            return Node("Gelu", (x,), in_place=True)
        case "clamp", [x] if value["low"] <= value["high"]:
            return Node("Clamp", (x,), bounds=(value["low"], value["high"]), in_place=True)
        case "softmax", [x]:
            return Node("Softmax", (x,), in_place=True)
        case "cast", [x] if x.dtype.itemsize == 1:
            return Node("Convert", (x,))
        case "copy", [x]:
            return Node("Copy", (x,))
        case "transpose", [x]:
            return Node("Transpose", (x,), {"num_dims": x.rank, "perm": value["perm"]})
        case "concat", xs if len(xs) <= 5:
            return Node(f"Concat{len(xs)}", xs, {"axis": value["axis"]})
        case "pad", [x] if all(dims.is_static(*pair) for pair in value["pads"]):
            before, after = zip(*value["pads"], strict=True)
            return Node("Pad", (x,), {"before": before, "after": after, "value": value["value"]})
        case "slice", [x] if value["step"] == 1:
            axis, start = value["axis"], value["start"]
            if dims.is_static(start, value.shape[axis]):
                # A size of 0 takes the whole axis.
                offsets = tuple(start if i == axis else 0 for i in range(x.rank))
                counts = tuple(value.shape[i] if i == axis else 0 for i in range(x.rank))
                return Node(
                    "Slice", (x,), {"num_dims": x.rank, "offsets": offsets, "sizes": counts}
                )
    return None


def _kernel(value: Value) -> Kernel:
    attrs = value.attrs
    match value.op, value.inputs:
        case "size", _:
            return Kernel("scalar_tensor.out", (attrs["extent"],))
        case "arange", _:
            return Kernel("arange.out", (value.shape[0],))
        case "fill", _:
            return Kernel("full.out", (value.shape, attrs["value"]))
        case "not", [x]:
            return Kernel("logical_not.out", (x,))
        case op, [x] if op in UNARY:
            return Kernel(f"{op}.out", (x,), in_place=True)
        case "gelu", [x]:
            return Kernel("gelu.out", (x, "tanh" if attrs["approximate"] else "none"))
        case "clamp", [x]:
            bounds = [None if math.isinf(attrs[end]) else attrs[end] for end in ("low", "high")]
            return Kernel("clamp.out", (x, *bounds)) if bounds != [None] * 2 else _copy(x)
        case ("add" | "sub") as op, [a, b]:
            return Kernel(f"{op}.out", (a, b, 1), in_place=True)
        case op, [a, b] if op in _BINARY_KERNELS:
            return Kernel(_BINARY_KERNELS[op], (a, b), in_place=True)
        case "where", operands:
            return Kernel("where.self_out", operands, in_place=True)
        case "cast", [x]:
            return Kernel("_to_copy.out", (x, False, None))
        case "copy", [x]:
            return _copy(x)
        case "sum" | "mean", [x]:
            name = "sum.IntList_out" if value.op == "sum" else "mean.out"
            return Kernel(name, (x, attrs["axes"], True, None))
        case "amax" | "amin", [x]:
            return Kernel(f"{value.op}.out", (x, attrs["axes"], True))
        case "prod", [x]:
            return Kernel("prod.int_out", (x, attrs["axes"][0], True, None))
        case "argmax", [x]:
            return Kernel("argmax.out", (x, attrs["axis"], True))
        case "topk", [x, spare]:
            return Kernel("topk.values", (x, value.shape[-1], x.rank - 1, True, True, spare))
        case "cumsum", [x]:
            return Kernel("cumsum.out", (x, attrs["axis"], None))
        case "softmax" | "log_softmax", [x]:
            return Kernel(f"_{value.op}.out", (x, x.rank - 1, False))
        case "reshape" | "check", [x, *_]:
            return Kernel("executorch_prim::et_view.default", (x, value.shape))
        case "expand", [x]:
            return Kernel("expand_copy.out", (x, value.shape, False))
        case "transpose", [x]:
            return Kernel("permute_copy.out", (x, attrs["perm"]))
        case "slice", [x]:
            axis, start, step = attrs["axis"], attrs["start"], attrs["step"]
            end = dims.dim(start + value.shape[axis] * step)
            return Kernel("slice_copy.Tensor_out", (x, axis, start, end, step))
        case "concat", xs:
            return Kernel("cat.out", (list(xs), attrs["axis"]))
        case "pad", [x]:
            pads = tuple(size for pair in reversed(attrs["pads"]) for size in pair)
            kind = float if x.dtype == FLOAT else bool if x.dtype == BOOL else int
            return Kernel("constant_pad_nd.out", (x, pads, kind(attrs["value"])))
        case "lookup", [table, index]:
            return Kernel("embedding.out", (table, index, -1, False, False))
        case "take", [x, index]:
            return Kernel("index_select.out", (x, attrs["axis"], index))
        case "gather", [x, index]:
            return Kernel("gather.out", (x, attrs["axis"], index, False))
        case "scatter", [x, index, source]:
            name = "scatter_add.out" if attrs["add"] else "scatter.src_out"
            return Kernel(name, (x, attrs["axis"], index, source), in_place=True)
    raise NotImplementedError(f"{value.op} is not a primitive that ExecuTorch can run")


def _copy(x: Value) -> Kernel:
    return Kernel("clone.out", (x, None))
