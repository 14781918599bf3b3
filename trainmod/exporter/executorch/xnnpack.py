"""One XNNPACK node as the payload of a delegate.

Each node is a delegate of its own. A call costs about what a node inside a larger graph does, and
the tensors between nodes stay in our plan: a reshape is free, and equal nodes share one delegate.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainmod.exporter.ir.value import Value
from trainmod.formats.flatbuffer import Schema, Table

MAX_RANK = 6
TRANSPOSE_WEIGHTS, KEEP_DIMS = 0x1, 0x40

_NO_ID = 2**32 - 1
_INPUT, _OUTPUT = 1, 2
_HEADER = struct.Struct("<4x4sHIIIQ")
_WINDOW = "top right bottom left height width stride_h stride_w dilation_h dilation_w"


def _uints(names: str) -> str:
    return " ".join(f"{name}:uint" for name in names.split())


# The fields of ExecuTorch's XNNPACK format that we use. `a` to `e` are a node's operands.
SCHEMA = Schema(
    "Graph",
    b"XN01",
    {
        "Graph": """version:string nodes:[Node] values:[Value] num_externs:uint input_ids:[uint]
            output_ids:[uint] unused:uint unused_too:uint constants:[Constant]""",
        "Constant": "offset:ulong size:ulong named_key:string",
        "Value": "value:AnyTensor",
        "Tensor": "datatype:short num_dims:uint dims:[uint] "
        + _uints("constant external_id flags id"),
        "Quantized": "tensor:Tensor quantization:Quantization",
        "PerTensor": "scale:float zero_point:int",
        "Node": "node:AnyNode debug_handle:uint bounds:Bounds",
        "Bounds": "low:float high:float",
        "Unary": _uints("a out flags"),
        "Binary": _uints("a b out flags"),
        "FullyConnected": _uints("a b c out flags"),
        "Transpose": "num_dims:uint perm:[uint] " + _uints("a out flags"),
        "Pad": "before:[uint] after:[uint] value:float " + _uints("a out flags"),
        "Slice": "num_dims:uint offsets:[uint] sizes:[uint] " + _uints("a out flags"),
        "Concat": _uints("axis a b c d out flags e"),
        "Pool": _uints(f"{_WINDOW} a out flags"),
        "Conv": _uints(f"{_WINDOW} group_in group_out groups extra_h extra_w a b c out flags"),
    },
    {
        "AnyTensor": "Tensor Quantized",
        "Quantization": "PerChannel PerTensor",
        "AnyNode": """Add:Binary FullyConnected Softmax:Unary Sigmoid:Unary Transpose Clamp:Unary
            Conv Div:Binary Resize Pad AvgPool:Pool Minimum:Binary DepthwiseConv:Conv MaxPool:Pool
            Multiply:Binary Subtract:Binary Floor:Unary Convert:Unary Mean:Unary Reshape ArgMaxPool
            SquareRoot:Unary Ceiling:Unary Hardswish:Unary LeakyReLU Maximum:Binary Negate:Unary
            Square:Unary ELU Abs:Unary PReLU:Binary Concat2:Concat Concat3:Concat Concat4:Concat
            Slice Attention BatchMatMul:Binary Concat5:Concat ConvTranspose:Conv Rsqrt:Unary
            Log:Unary Gelu:Unary Tanh:Unary Exp:Unary Sin:Unary Copy:Unary Cos:Unary""",
    },
)

_DATATYPES = {"float32": 1, "int8": 3, "uint8": 4, "bool": 4, "int32": 12}


@dataclass(frozen=True)
class Node:
    """`kind` on `operands`, and then on `weights`, constants that are packed when it is loaded."""

    kind: str
    operands: Sequence[Value]
    fields: Mapping[str, Hashable] = field(default_factory=dict)
    weights: Sequence[Value] = ()
    bounds: tuple[float, float] | None = None
    # Whether it works on the bits of floats as if they were int32.
    on_bits: bool = False
    # Whether the result may be written over an operand of its own size.
    in_place: bool = False


def payload(
    node: Node, result: Value, sizes: Callable[[Value], tuple[int, ...]], keys: Sequence[str]
) -> bytes:
    """The graph of `node` alone, whose weights are the named data `keys`."""
    count = len(node.operands)
    values = []
    for index, x in enumerate((*node.operands, result, *node.weights)):
        tensor = {
            "datatype": _DATATYPES["int32" if node.on_bits else x.dtype.name],
            "num_dims": x.rank,
            "dims": sizes(x),
            "constant": max(index - count, 0),
            "external_id": index if index <= count else _NO_ID,
            "flags": _INPUT if index < count else _OUTPUT if index == count else 0,
            "id": index,
        }
        entry: tuple[str, Table] = ("Tensor", tensor)
        if x.dtype.itemsize == 1:  # XNNPACK has bytes only as quantized numbers
            unit = ("PerTensor", {"scale": 1.0, "zero_point": 0})
            entry = ("Quantized", {"tensor": tensor, "quantization": unit})
        values.append({"value": entry})
    ids = [index for index in range(len(values)) if index != count]
    fields: dict[str, Any] = {"c": _NO_ID} if node.kind in ("FullyConnected", "Conv") else {}
    fields |= dict(zip("abcde", ids, strict=False)) | {"out": count, **node.fields}
    bounds = node.bounds and {"low": node.bounds[0], "high": node.bounds[1]}
    constants = [
        {"offset": 2**64 - 1, "size": weight["array"].nbytes, "named_key": key}
        for weight, key in zip(node.weights, keys, strict=True)
    ]
    graph = SCHEMA.write(
        {
            "version": "0",
            "nodes": [{"node": (node.kind, fields), "bounds": bounds}],
            "values": values,
            "num_externs": count + 1,
            "input_ids": range(count),
            "output_ids": [count],
            "constants": [{}, *constants],
        }
    )
    header = _HEADER.pack(b"XH00", _HEADER.size, 32, len(graph), 32 + len(graph), 0)
    return header.ljust(32, b"\0") + graph
