"""Small edits of ONNX graphs, and conversions between ONNX's descriptions and ours."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from trainmod import extents
from trainmod.arrays import Array
from trainmod.backends.onnxruntime.format.graphs import IR_VERSION, OPSET
from trainmod.backends.onnxruntime.format.proto import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
)
from trainmod.errors import ArtifactError
from trainmod.module.manifest import Port

MICROSOFT = "com.microsoft"

DTYPES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
}
_CODES = {np.dtype(name): code for code, name in DTYPES.items()}


def type_code(dtype: Any) -> int:
    return _CODES[np.dtype(dtype)]


def dtype_of(code: int, tensor: str, file: str) -> str:
    if code not in DTYPES:
        raise ArtifactError(
            f"{tensor!r} in {file} has ONNX element type {code}, which is not a NumPy number "
            "type. If the file is not damaged, export the model in float32."
        )
    return DTYPES[code]


def new_model(graph_name: str) -> ModelProto:
    model = ModelProto(ir_version=IR_VERSION, producer_name="trainmod")
    model.graph.name = graph_name
    model.opset_import.add(domain="", version=OPSET)
    return model


def declare_domains(model: ModelProto) -> None:
    """Import the operator sets that the nodes use, and no others: a runtime may lack those."""
    versions = {entry.domain: entry.version for entry in model.opset_import}
    used = {"": None} | dict.fromkeys(node.domain for node in all_nodes(model.graph.node))
    for function in model.functions:
        used |= dict.fromkeys(entry.domain for entry in function.opset_import)
    del model.opset_import[:]
    for domain in used:
        model.opset_import.add(domain=domain, version=versions.get(domain, 1 if domain else OPSET))


def value_info(name: str, port: Port, scope: str = "") -> ValueInfoProto:
    """`port` under the tensor name `name`. `scope` keeps methods' symbols apart."""
    info = ValueInfoProto(name=name)
    info.type.tensor_type.elem_type = type_code(port.dtype)
    shape = info.type.tensor_type.shape
    shape.SetInParent()
    for extent in port.shape:
        if isinstance(extent, int):
            shape.dim.add(dim_value=extent)
        else:
            shape.dim.add(dim_param=scope + extents.describe(extent))
    return info


def port_of(info: ValueInfoProto, file: str, least: int = 1) -> Port:
    """A size under `least` is taken to be dynamic, as some exporters mean by 0."""
    kind = info.type.tensor_type
    shape = tuple(
        dim.dim_value if dim.dim_value >= least else dim.dim_param or f"{info.name}[{axis}]"
        for axis, dim in enumerate(kind.shape.dim)
    )
    return Port(info.name, shape, dtype_of(kind.elem_type, info.name, file))


def array_port(name: str, array: Array) -> Port:
    return Port(name, array.shape, array.dtype.name)


def tensor_header(name: str, array: Array) -> TensorProto:
    return TensorProto(name=name, dims=array.shape, data_type=type_code(array.dtype))


def tensor(name: str, array: Array) -> TensorProto:
    proto = tensor_header(name, array)
    proto.raw_data = array.tobytes()
    return proto


def node(
    op_type: str, inputs: Sequence[str], output: str, *, domain: str = "", **attributes: float
) -> NodeProto:
    proto = NodeProto(op_type=op_type, input=inputs, output=[output], domain=domain)
    for name, value in attributes.items():
        if isinstance(value, int):
            proto.attribute.add(name=name, type=AttributeProto.INT, i=value)
        else:
            proto.attribute.add(name=name, type=AttributeProto.FLOAT, f=value)
    return proto


def attribute(proto: NodeProto, name: str, default: Any) -> Any:
    for entry in proto.attribute:
        if entry.name == name:
            return entry.f if entry.type == AttributeProto.FLOAT else entry.i
    return default


def input_at(proto: NodeProto, position: int) -> str:
    """A node's input, or "" if it is left out."""
    return proto.input[position] if position < len(proto.input) else ""


def subgraphs(proto: NodeProto) -> list[GraphProto]:
    return [entry.g for entry in proto.attribute if entry.type == AttributeProto.GRAPH]


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """The nodes, and those in their branches and loop bodies."""
    for proto in nodes:
        yield proto
        for graph in subgraphs(proto):
            yield from all_nodes(graph.node)


def reads(proto: NodeProto) -> list[str]:
    """The tensors that a node reads, counting what its subgraphs take from around them."""
    names = [name for name in proto.input if name]
    for graph in subgraphs(proto):
        own = {entry.name for entry in graph.input} | {entry.name for entry in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        names += [name for inner in graph.node for name in reads(inner) if name not in own]
    return names


def upstream(graph: GraphProto, outputs: Iterable[str]) -> tuple[list[NodeProto], set[str]]:
    """The nodes that `outputs` depend on, in the graph's order, and the tensors that they need."""
    nodes = list(graph.node)
    writers = {name: index for index, proto in enumerate(nodes) for name in proto.output if name}
    pending = list(outputs)
    needed, kept = set(pending), set()
    while pending:
        index = writers.get(pending.pop())
        if index is not None and index not in kept:
            kept.add(index)
            names = reads(nodes[index])
            needed.update(names)
            pending += names
    return [nodes[index] for index in sorted(kept)], needed


def pruned(model: ModelProto, outputs: Iterable[str]) -> tuple[ModelProto, set[str]]:
    """What computes `outputs`, with no inputs or outputs declared, and the tensors it needs."""
    nodes, needed = upstream(model.graph, outputs)
    result = ModelProto(
        ir_version=min(model.ir_version, IR_VERSION),
        producer_name="trainmod",
        opset_import=model.opset_import,
        functions=model.functions,
    )
    graph = result.graph
    graph.name = model.graph.name or "model"
    graph.node.extend(nodes)
    graph.initializer.extend(entry for entry in model.graph.initializer if entry.name in needed)
    written = {name for proto in nodes for name in proto.output}
    graph.value_info.extend(info for info in model.graph.value_info if info.name in written)
    declare_domains(result)
    return result, needed


def rename(graph: GraphProto, names: Mapping[str, str]) -> None:
    """Give tensors new names, all at once."""
    names = {old: new for old, new in names.items() if old != new}
    if not names:
        return
    for proto in graph.node:
        for tensors in (proto.input, proto.output):
            if not names.keys().isdisjoint(tensors):
                tensors[:] = [names.get(name, name) for name in tensors]
        for inner in subgraphs(proto):
            rename(inner, names)
    for entries in (graph.input, graph.output, graph.value_info, graph.initializer):
        for entry in entries:
            if entry.name in names:
                entry.name = names[entry.name]


def tensor_names(graph: GraphProto) -> set[str]:
    names = {name for proto in all_nodes(graph.node) for name in (*proto.input, *proto.output)}
    return names | {info.name for info in graph.input} | {t.name for t in graph.initializer}


def claim(name: str, taken: set[str]) -> str:
    """`name`, or one like it that is free, which is then taken."""
    name = unused(name, taken)
    taken.add(name)
    return name


def unused(name: str, taken: Container[str]) -> str:
    candidate, count = name, 0
    while candidate in taken:
        count += 1
        candidate = f"{name}_{count}"
    return candidate
