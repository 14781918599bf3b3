"""Products with a weight that is not packed ahead, in the form that the CPU's kernels run fastest.

A Gemm packs its weight in squares of 128, each gathered from as many distant rows, and adds to its
result after each. Given a batch of narrow panels, the same kernel reads the weight in order and
sums 512 terms at a time. A file keeps its Gemm, which suits a GPU and a client that packs weights.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from trainmod.backends.onnxruntime.format import edit
from trainmod.backends.onnxruntime.format.graphs import LoadedProgram
from trainmod.backends.onnxruntime.format.proto import AttributeProto, ModelProto, NodeProto
from trainmod.io.blob import is_view

# The outputs in a panel.
_WIDTH = 32
# With fewer inputs, putting the panels' results side by side takes longer than they save.
_LEAST_DEPTH = 512
_FEWEST_PANELS = 4
# A weight that is not transposed gives each panel a short run of every row, so rows must be short.
_LONGEST_ROW = 1024


def multiply_in_panels(model: ModelProto, program: LoadedProgram) -> None:
    """Rewrite the products of `model` with large weights that are trained or mapped."""
    graph = model.graph
    shapes = [_sides(node, program) for node in graph.node]
    if not any(shapes):
        return
    writer = _Writer()
    for node, sides in zip(graph.node, shapes, strict=True):
        if sides is None:
            writer.nodes.append(node)
        else:
            writer.product(node, *sides)
    del graph.node[:]
    graph.node.extend(writer.nodes)
    for sizes, name in writer.vectors.items():
        graph.initializer.append(edit.tensor(name, np.array(sizes, np.int64)))
    edit.declare_domains(model)


def _sides(node: NodeProto, program: LoadedProgram) -> tuple[int, int] | None:
    """The outputs and the depth of `node`, if it is a product that gains by panels."""
    if node.op_type != "Gemm":
        return None
    trained, frozen = program.state.get(node.input[1]), program.constants.get(node.input[1])
    mapped = frozen if frozen is not None and is_view(frozen) else None
    weight = mapped if trained is None else trained
    match [(x.name, x.i) for x in node.attribute]:
        case [("transB", 1)] if weight is not None:
            outputs, depth = weight.shape
        case [] if mapped is not None and mapped.shape[1] <= min(len(mapped), _LONGEST_ROW):
            depth, outputs = mapped.shape
        case _:
            return None
    is_large = depth >= _LEAST_DEPTH and outputs >= _FEWEST_PANELS * _WIDTH
    return (outputs, depth) if is_large and outputs % _WIDTH == 0 else None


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
        if edit.attribute(gemm, "transB", 0):
            shape, layout = (-1, _WIDTH, depth), {"transB": 1}
        else:
            shape, layout = (depth, -1, _WIDTH), {"transBatchB": 1}
        panels = self._add("Reshape", weight, self._vector(*shape))
        y = self._add("FusedMatMul", x, panels, domain=edit.MICROSOFT, **layout)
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
