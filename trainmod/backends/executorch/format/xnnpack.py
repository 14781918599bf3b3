"""The payload of an XNNPACK delegate: a header, then a graph as a flatbuffer."""

from __future__ import annotations

import struct

from trainmod.io.flatbuffer import Schema, Table

_GRAPH_OFFSET = 32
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
            output_ids:[uint] inline_constants:[Buffer] inline_sizes:[uint]
            constants:[Constant]""",
        "Buffer": "data:bytes",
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


def write(graph: Table) -> bytes:
    """The payload of a graph whose constants are all named data."""
    body = SCHEMA.write(graph)
    end = _GRAPH_OFFSET + len(body)
    header = _HEADER.pack(b"XH00", _HEADER.size, _GRAPH_OFFSET, len(body), end, 0)
    return header.ljust(_GRAPH_OFFSET, b"\0") + body


def read(payload: bytes) -> Table:
    """The graph that `write` was given."""
    return SCHEMA.read(payload[_GRAPH_OFFSET:])


def tensor_of(value: Table) -> Table:
    """The description of one of a graph's values, quantized or not."""
    kind, entry = value["value"]
    tensor: Table = entry["tensor"] if kind == "Quantized" else entry
    return tensor
