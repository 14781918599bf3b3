"""A tiny step without the nodes that look for ignored and negative labels.

They are a third of its time. The module checks each batch's labels before a run, so it knows when
they would find nothing. The results are the same.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from trainmod.arrays import Array
from trainmod.backends.onnxruntime.format import edit
from trainmod.backends.onnxruntime.format.graphs import LoadedProgram, Runnable
from trainmod.backends.onnxruntime.format.proto import ModelProto, NodeProto

# Multiply-adds in a step's middling operator. A larger step would not repay a second session.
_TINY_GRAIN = 4096
_MOST_NODES = 400
_FALSE = "trainmod/false"


class PlainLabels:
    """The inputs of a method that hold only indices and a negative label that is ignored."""

    def __init__(self, program: LoadedProgram, method: str) -> None:
        self._program, self._method = program, method
        manifest = program.manifest.methods[method]
        is_tiny = (
            program.grains.get(method, _TINY_GRAIN) < _TINY_GRAIN
            and program.manifest.max_memory is None
            and len(program.training[method].model.graph.node) <= _MOST_NODES
        )
        labels = {x.input for x in manifest.index_ranges if x.whole and (x.ignored or 0) < 0}
        self._names = {
            position: port.name
            for position, port in enumerate(manifest.inputs)
            if is_tiny and port.name in labels
        }

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._names.values())

    def holds_for(self, inputs: Sequence[Array]) -> bool:
        """Whether this batch has such labels, and none that is ignored."""
        return bool(self._names) and all(inputs[i].min(initial=0) == 0 for i in self._names)

    def runnable(self) -> Runnable:
        """The step for such batches. The runtime folds what now follows from constants."""
        runnable = self._program.training[self._method]
        model = ModelProto()
        model.CopyFrom(runnable.model)
        graph = model.graph
        scalars = {name: x.item() for name, x in self._program.constants.items() if not x.ndim}
        for tensor in graph.initializer:
            if not tensor.dims:
                dtype = edit.DTYPES[tensor.data_type]
                scalars[tensor.name] = np.frombuffer(tensor.raw_data, dtype).item()
        nodes = _folded(graph.node, {runnable.inputs[name] for name in self.names}, scalars)
        del graph.node[:]
        graph.node.extend(nodes)
        graph.initializer.append(edit.tensor(_FALSE, np.array(False)))
        return replace(runnable, source=model)


def _folded(
    nodes: Sequence[NodeProto], nonnegative: set[str], scalars: dict[str, float]
) -> list[NodeProto]:
    """`nodes`, given that these tensors have no negative entry."""
    result: list[NodeProto] = []
    false: set[str] = set()

    def expand(tensor: str, like: str, output: str) -> None:
        shape = f"trainmod/shape{output}"
        result.append(edit.node("Shape", [like], shape))
        result.append(edit.node("Expand", [tensor, shape], output))

    for node in nodes:
        output = node.output[0]
        match node.op_type, list(node.input):
            case "Equal", [x, y] if x in nonnegative and scalars.get(y, 0) < 0:
                expand(_FALSE, x, output)
                false.add(output)
            case "Less", [x, y] if x in nonnegative and scalars.get(y) == 0:
                expand(_FALSE, x, output)
                false.add(output)
            case "Where", [condition, unused, kept] if condition in false and unused in scalars:
                expand(kept, condition, output)
                if kept in nonnegative:
                    nonnegative.add(output)
            case kind, inputs:
                result.append(node)
                if kind == "Reshape" and inputs[0] in nonnegative:
                    nonnegative.add(output)
    return result
