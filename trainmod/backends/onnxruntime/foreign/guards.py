"""Range checks on the labels and token ids of a foreign graph.

ONNX Runtime's cross-entropy reads wherever a label points, and its Gather takes -1 for the last
row. Where such indices are simply a user's input, they get an `IndexRange`, checked before the run.
Any others get nodes that make the run fail.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from trainmod.arrays import Array
from trainmod.backends.onnxruntime.format import edit
from trainmod.backends.onnxruntime.format.proto import GraphProto, NodeProto
from trainmod.module.manifest import IndexRange, Port

# In the name of a Gather that sees a negative index n as n - size, which is below its range.
GUARD = "trainmod/guard"

_LOSSES = (
    "SoftmaxCrossEntropyLoss",
    "SoftmaxCrossEntropyLossInternal",
    "NegativeLogLikelihoodLoss",
    "NegativeLogLikelihoodLossInternal",
)
_KEEP_VALUES = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")


def guard(
    graph: GraphProto, inputs: Sequence[Port], weights: Mapping[str, Array]
) -> list[IndexRange]:
    """Add the guards to `graph`, and return the ranges that need none."""
    # Tensor -> the integer input whose values it holds, all of them and no others.
    plain = {port.name: port.name for port in inputs if np.dtype(port.dtype).kind in "iu"}
    from_data = {port.name for port in inputs}
    dims = {
        info.name: [dim.dim_value for dim in info.type.tensor_type.shape.dim]
        for info in (*graph.value_info, *graph.output)
    }
    tables = {tensor.name: tensor.dims[0] for tensor in graph.initializer if len(tensor.dims) > 1}
    tables |= {name: len(weight) for name, weight in weights.items() if weight.ndim}
    builder = _GuardBuilder(graph)
    ranges = []
    for node in graph.node:
        first, second = edit.input_at(node, 0), edit.input_at(node, 1)
        if node.op_type in _LOSSES and second:
            scores_shape = dims.get(first, [])
            classes = scores_shape[1] if len(scores_shape) > 1 else 0
            ignored = edit.attribute(node, "ignore_index", None)
            if second in plain and classes > 0 and len(node.input) < 4:
                ranges.append(IndexRange(plain[second], classes, ignored, whole=True))
            # A declared shape can be wrong, and a wrong label is fatal, so the guard stays.
            node.input[1] = builder.labels(node, ignored)
        elif _takes_rows(node) and first in tables and second in from_data:
            rows = tables[first]
            if second in plain:
                ranges.append(IndexRange(plain[second], rows, None, whole=True))
            else:
                node.name = builder.name()
                node.input[1] = builder.lower_negatives(
                    builder.int64(second), builder.constant(rows)
                )
        builder.nodes.append(node)
        if node.op_type not in ("Shape", "Size") and not from_data.isdisjoint(node.input):
            from_data.update(name for name in node.output if name)
        if node.op_type in _KEEP_VALUES and first in plain:
            plain |= dict.fromkeys(node.output, plain[first])
    guarded = GraphProto(node=builder.nodes)
    del graph.node[:]
    graph.node.extend(guarded.node)
    return ranges


def _takes_rows(node: NodeProto) -> bool:
    return node.op_type == "Gather" and edit.attribute(node, "axis", 0) == 0


class _GuardBuilder:
    def __init__(self, graph: GraphProto) -> None:
        self.nodes: list[NodeProto] = []
        self._graph = graph
        self._count = 0

    def name(self) -> str:
        self._count += 1
        return f"{GUARD}/{self._count}"

    def add(self, op_type: str, *inputs: str, **attributes: int) -> str:
        name = self.name()
        self.nodes.append(edit.node(op_type, inputs, name, domain="", **attributes))
        self.nodes[-1].name = name
        return name

    def constant(self, value: int) -> str:
        name = self.name()
        self._graph.initializer.append(edit.tensor(name, np.array(value, np.int64)))
        return name

    def int64(self, tensor: str) -> str:
        return self.add("Cast", tensor, to=edit.type_code("int64"))

    def lower_negatives(self, indices: str, size: str) -> str:
        """`indices`, with each negative one moved below the range that a Gather takes."""
        negative = self.add("Less", indices, self.constant(0))
        return self.add("Where", negative, self.add("Sub", indices, size), indices)

    def labels(self, loss: NodeProto, ignored: int | None) -> str:
        """The loss's labels, after each has been looked up in the list of classes."""
        zero, one = self.constant(0), self.constant(1)
        labels = self.int64(loss.input[1])
        count = self.add("Gather", self.add("Shape", loss.input[0]), one)
        classes = self.add("Range", zero, count, one)
        skipped = edit.input_at(loss, 3) if ignored is None else self.constant(ignored)
        if not skipped:
            return self.add("Gather", classes, self.lower_negatives(labels, count))
        skip = self.add("Equal", labels, skipped)
        counted = self.add("Where", skip, zero, labels)
        checked = self.add("Gather", classes, self.lower_negatives(counted, count))
        return self.add("Where", skip, labels, checked)
