"""Products with a weight that is not packed ahead, in the form that the CPU's kernels run fastest.

A Gemm packs its weight in squares of 128, each gathered from as many distant rows, and adds to its
result after each. Given a batch of narrow panels, the same kernel reads the weight in order and
sums 512 terms at a time. A file keeps its Gemm, which suits a GPU and a client that packs weights.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from trainmod.arrays import Array
from trainmod.backends.onnxruntime.format import edit
from trainmod.backends.onnxruntime.format.graphs import LoadedProgram
from trainmod.backends.onnxruntime.format.proto import AttributeProto, ModelProto, NodeProto
from trainmod.io.blob import is_view

# The outputs in a panel.
_WIDTH = 32
# With fewer inputs, putting the panels' results side by side takes longer than they save.
_LEAST_DEPTH = 512
_FEWEST_PANELS = 4


def multiply_in_panels(model: ModelProto, program: LoadedProgram) -> None:
    """Rewrite each linear layer of `model` whose weight is large, and is trained or mapped."""
    mapped = {name: array for name, array in program.constants.items() if is_view(array)}
    weights, graph = program.state | mapped, model.graph
    if not any(_suits(node, weights) for node in graph.node):
        return
    writer = _Writer()
    for node in graph.node:
        if _suits(node, weights):
            writer.product(node, *weights[node.input[1]].shape)
        else:
            writer.nodes.append(node)
    del graph.node[:]
    graph.node.extend(writer.nodes)
    for sizes, name in writer.vectors.items():
        graph.initializer.append(edit.tensor(name, np.array(sizes, np.int64)))
    edit.declare_domains(model)


def _suits(node: NodeProto, weights: Mapping[str, Array]) -> bool:
    if node.op_type != "Gemm" or node.input[1] not in weights:
        return False
    outputs, depth = weights[node.input[1]].shape
    is_linear_layer = [(x.name, x.i) for x in node.attribute] == [("transB", 1)]
    is_large = depth >= _LEAST_DEPTH and outputs >= _FEWEST_PANELS * _WIDTH
    return is_linear_layer and is_large and outputs % _WIDTH == 0


class _Writer:
    """A graph's new nodes, and the vectors of sizes that they read."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.vectors: dict[tuple[int, ...], str] = {}
        self._names: Iterator[str] = (f"trainmod/panels/{i}" for i in itertools.count())

    def product(self, gemm: NodeProto, outputs: int, depth: int) -> None:
        x, weight, *addend = gemm.input
        # This also keeps the optimisers from folding what comes before into the product.
        x = self._add("Unsqueeze", x, self._vector(0))
        panels = self._add("Reshape", weight, self._vector(-1, _WIDTH, depth))
        y = self._add("FusedMatMul", x, panels, domain=edit.MICROSOFT, transB=1)
        y = self._add("Transpose", y)
        self.nodes[-1].attribute.add(name="perm", type=AttributeProto.INTS, ints=[1, 0, 2])
        y = self._add("Reshape", y, self._vector(0, outputs))
        if addend:
            self._add("Add", y, *addend)
        self.nodes[-1].output[0] = gemm.output[0]

    def _add(self, op_type: str, *inputs: str, domain: str = "", **attributes: int) -> str:
        self.nodes.append(
            edit.node(op_type, inputs, next(self._names), domain=domain, **attributes)
        )
        return str(self.nodes[-1].output[0])

    def _vector(self, *sizes: int) -> str:
        return self.vectors.setdefault(sizes, next(self._names))
