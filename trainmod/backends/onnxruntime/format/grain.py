"""How large a graph's operators are, which decides whether threads can speed it up."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping

from trainmod.backends.onnxruntime.format import edit
from trainmod.backends.onnxruntime.format.graphs import OnnxProgram
from trainmod.backends.onnxruntime.format.proto import GraphProto, NodeProto

# A model's metadata holds "<KEY><method>" for each method whose shapes are fixed.
KEY = "trainmod.grain/"

_VIEWS = ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Shape")
# Writing one element of a tensor takes about as long as this many multiply-adds in a product.
_ELEMENT = 16
# An operator in a loop's step is small, and takes this many times longer for its size.
_STEP_WEIGHT = 2


def measure(program: OnnxProgram, name: str) -> int | None:
    """The size, in multiply-adds, of the operator that the middle of a step's work is done in."""
    from onnx import shape_inference

    model = edit.new_model(name)
    graph = model.graph
    graphs, trains = program.methods[name], program.manifest.methods[name].trains
    nodes = [*_with_bodies((graphs.training if trains else graphs.evaluation).node, graph, ())]
    graph.node.extend(node for node, _ in nodes)
    edit.declare_domains(model)
    ports = [*program.manifest.methods[name].inputs, *program.manifest.state]
    if not all(isinstance(size, int) for port in ports for size in port.shape):
        return None
    for constant, array in program.constants.items():
        if array.size <= 256:  # it may be a shape
            graph.initializer.append(edit.tensor(constant, array))
        else:
            ports.append(edit.array_port(constant, array))
    graph.input.extend(edit.value_info(port.name, port) for port in ports)
    graph = shape_inference.infer_shapes(model, data_prop=True).graph
    shapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    for info in (*graph.input, *graph.value_info):
        kind = info.type.tensor_type
        if kind.HasField("shape") and all(dim.HasField("dim_value") for dim in kind.shape.dim):
            shapes[info.name] = [dim.dim_value for dim in kind.shape.dim]

    costs = []
    for node, sequences in nodes:
        tensors = [tensor for tensor in (*node.input, node.output[0]) if tensor]
        if not all(tensor in shapes for tensor in tensors):
            return None
        if node.op_type in _VIEWS or edit.subgraphs(node):
            continue
        size = math.prod(shapes[node.output[0]])
        if node.op_type in ("Gemm", "MatMul"):
            depth = shapes[node.input[0]][0 if edit.attribute(node, "transA", 0) else -1]
        elif node.op_type == "Conv":
            depth = math.prod(shapes[node.input[1]][1:])
        else:
            depth = 0
            if node.op_type.startswith("Reduce"):
                size = math.prod(shapes[node.input[0]])
        runs = _STEP_WEIGHT * math.prod(shapes[x][0] for x in sequences) if sequences else 1
        costs.append((size * max(depth, _ELEMENT), runs))
    remaining = sum(cost * runs for cost, runs in costs) / 2
    for cost, runs in sorted(costs):
        remaining -= cost * runs
        if remaining <= 0:
            return cost
    return 0


def _with_bodies(
    nodes: Iterable[NodeProto], graph: GraphProto, sequences: tuple[str, ...]
) -> Iterator[tuple[NodeProto, tuple[str, ...]]]:
    """The nodes and those of their loops, each with a sequence of every loop that it is in.

    A body's inputs become inputs of `graph`: inside a loop, shape inference sees no constants.
    """
    for node in nodes:
        yield node, sequences
        if node.op_type == "Scan":
            (body,) = edit.subgraphs(node)
            graph.input.extend(body.input)
            yield from _with_bodies(body.node, graph, (*sequences, node.input[-1]))


def metadata(program: OnnxProgram) -> dict[str, str]:
    grains = {name: measure(program, name) for name in program.methods}
    return {KEY + name: str(grain) for name, grain in grains.items() if grain is not None}


def read(entries: Mapping[str, str]) -> dict[str, int]:
    return {
        key.removeprefix(KEY): int(value)
        for key, value in entries.items()
        if key.startswith(KEY) and value.isdecimal() and len(value) < 20
    }
