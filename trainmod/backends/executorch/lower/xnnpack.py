"""One XNNPACK node as the payload of a delegate.

Each node is a delegate of its own. A call costs about what a node inside a larger graph does, and
the tensors between nodes stay in our plan: a reshape is free, and equal nodes share one delegate.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainmod.backends.executorch.format import xnnpack
from trainmod.io.flatbuffer import Table
from trainmod.ir.value import Value

MAX_RANK = 6
# The most tensors that one node concatenates.
MAX_CONCAT = 5
TRANSPOSE_WEIGHTS, KEEP_DIMS = 0x1, 0x40

_NO_ID = 2**32 - 1
_INPUT, _OUTPUT = 1, 2
_DATATYPES = {"float32": 1, "float16": 2, "int8": 3, "uint8": 4, "bool": 4, "int32": 12}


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


def _flags(index: int, result_id: int) -> int:
    if index < result_id:
        return _INPUT
    return _OUTPUT if index == result_id else 0


def payload(
    node: Node, result: Value, sizes: Callable[[Value], tuple[int, ...]], keys: Sequence[str]
) -> bytes:
    """The graph of `node` alone, whose weights are the named data `keys`."""
    # The operands are numbered first, then the result, then the weights.
    result_id = len(node.operands)
    values = []
    for index, x in enumerate((*node.operands, result, *node.weights)):
        tensor = {
            "datatype": _DATATYPES["int32" if node.on_bits else x.dtype.name],
            "num_dims": x.rank,
            "dims": sizes(x),
            "constant": max(index - result_id, 0),
            "external_id": index if index <= result_id else _NO_ID,
            "flags": _flags(index, result_id),
            "id": index,
        }
        entry: tuple[str, Table] = ("Tensor", tensor)
        if x.dtype.itemsize == 1:  # XNNPACK has bytes only as quantized numbers
            unit = ("PerTensor", {"scale": 1.0, "zero_point": 0})
            entry = ("Quantized", {"tensor": tensor, "quantization": unit})
        values.append({"value": entry})
    ids = [index for index in range(len(values)) if index != result_id]
    # The format names a node's inputs "a" to "e". A layer's third is its bias, which may be absent.
    fields: dict[str, Any] = {"c": _NO_ID} if node.kind in ("FullyConnected", "Conv") else {}
    fields |= dict(zip("abcde", ids, strict=False)) | {"out": result_id, **node.fields}
    bounds = node.bounds and {"low": node.bounds[0], "high": node.bounds[1]}
    constants = [
        {"offset": 2**64 - 1, "size": weight["array"].nbytes, "named_key": key}
        for weight, key in zip(node.weights, keys, strict=True)
    ]
    return xnnpack.write(
        {
            "version": "0",
            "nodes": [{"node": (node.kind, fields), "bounds": bounds}],
            "values": values,
            "num_externs": result_id + 1,
            "input_ids": range(result_id),
            "output_ids": [result_id],
            "constants": [{}, *constants],
        }
    )
