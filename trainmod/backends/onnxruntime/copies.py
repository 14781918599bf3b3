"""Copies that a file needs to be plain ONNX, and that a step's session on the CPU does without."""

from __future__ import annotations

from collections.abc import Container, Mapping

from trainmod.arrays import Array
from trainmod.backends.onnxruntime.format import edit
from trainmod.backends.onnxruntime.format.proto import AttributeProto, ModelProto, NodeProto


def fuse_transposes(model: ModelProto, results: Container[str]) -> None:
    """Have each batched product read its sides transposed, in its own turn.

    The runtime's optimiser does the same, but moves the product behind all else that is ready. By
    then its operands have left the cache, and all the while they were held.
    """
    graph = model.graph
    sources = {x.output[0]: x.input[0] for x in graph.node if _swaps_last_two(x)}
    fused = set()
    for node in graph.node:
        if node.op_type == "MatMul" and not sources.keys().isdisjoint(node.input):
            node.op_type, node.domain = "FusedMatMul", edit.MICROSOFT
            for side, flag in enumerate(("transA", "transB")):
                if (name := node.input[side]) in sources:
                    node.attribute.add(name=flag, type=AttributeProto.INT, i=1)
                    node.input[side] = sources[name]
                    fused.add(name)
    if fused:
        _drop_unread(model, {name for name in fused if name not in results})
        edit.declare_domains(model)


def fill_before_reshapes(
    model: ModelProto, filled: Mapping[str, Array], outputs: Container[str]
) -> dict[str, Array]:
    """`filled`, with a view of its array for the input of each Reshape that ends in one.

    A Reshape copies only into an output. The file says which inputs have fixed shapes.
    """
    graph = model.graph
    shapes = {
        info.name: [size.dim_value for size in info.type.tensor_type.shape.dim]
        for info in graph.value_info
    }
    moved = dict(filled)
    for node in graph.node:
        if node.op_type == "Reshape" and node.output[0] in filled and node.input[0] in shapes:
            source, result = node.input[0], node.output[0]
            if source not in moved and source not in outputs and result not in outputs:
                moved[source] = moved.pop(result).reshape(shapes[source])
    _drop_unread(model, filled.keys() - moved.keys())
    return moved


def _swaps_last_two(node: NodeProto) -> bool:
    perm = [axis for x in node.attribute if x.name == "perm" for axis in x.ints]
    last = len(perm) - 1
    return node.op_type == "Transpose" and last > 1 and perm == [*range(last - 1), last, last - 1]


def _drop_unread(model: ModelProto, names: set[str]) -> None:
    """Remove the node of each of these tensors that no other node reads."""
    nodes = model.graph.node
    unread = names.difference(*map(edit.reads, nodes)) if names else names
    if unread:
        kept = [node for node in nodes if node.output[0] not in unread]
        del nodes[:]
        nodes.extend(kept)
