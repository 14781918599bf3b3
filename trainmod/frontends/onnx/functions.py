"""The definitions of the operators that ONNX itself writes in terms of others."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import onnx
import torch

from trainmod.frontends.onnx import dtypes
from trainmod.frontends.onnx.graph import Graph, Node, UnsupportedError
from trainmod.frontends.onnx.operators import table
from trainmod.frontends.onnx.parsing import Parser
from trainmod.frontends.onnx.values import Known
from trainmod.frontends.torch.snapshot import untraced

# The element type, and the shape with None for a dynamic size. None for what is not a tensor.
_Type = tuple[torch.dtype, tuple[int | None, ...]] | None


def definition(node: Node, inputs: Sequence[Any]) -> tuple[Graph, dict[str, Known]]:
    """The graph that computes `node` for inputs of these types, and its constants."""
    with untraced():
        return _definition(node.op, node.opset, node.proto, tuple(map(_type_of, inputs)))


def _type_of(x: Any) -> _Type:
    if x is None or isinstance(x, list):
        return None
    return x.dtype, tuple(size if isinstance(size, int) else None for size in x.shape)


@functools.lru_cache(maxsize=256)
def _definition(
    op: str, opset: int, proto: bytes, types: tuple[_Type, ...]
) -> tuple[Graph, dict[str, Known]]:
    schema: Any = table.schema_of(op, opset)
    if schema.has_context_dependent_function:
        version = _newest(schema.context_dependent_function_opset_versions, opset)
        data = schema.get_context_dependent_function_with_opset_version(
            version, proto, [_type_proto(kind).SerializeToString() for kind in types]
        )
    else:
        data = schema.get_function_with_opset_version(
            _newest(schema.function_opset_versions, opset)
        )
    function, call = onnx.FunctionProto.FromString(data), onnx.NodeProto.FromString(proto)
    if not function.node:
        raise UnsupportedError("ONNX does not define it for these inputs and attributes")
    given = {entry.name for entry in call.attribute}
    for name, attribute in schema.attributes.items():
        if name not in given and attribute.default_value.type:
            call.attribute.append(attribute.default_value)
    parser = Parser()
    graph = parser.function(function, call)
    graph = graph.pruned(graph.outputs)
    for inner in graph.all_nodes():
        table.prepare(inner)
    return graph, {name: Known.read(dtypes.tensor_of(x)) for name, x in parser.constants.items()}


def _newest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _type_proto(kind: _Type) -> onnx.TypeProto:
    if kind is None:
        return onnx.TypeProto()
    return onnx.helper.make_tensor_type_proto(dtypes.code_of(kind[0]), kind[1])
