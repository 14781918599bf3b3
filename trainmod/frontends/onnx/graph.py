"""An ONNX graph as plain data. Each tensor's name is unique, across nested graphs too."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from trainmod.errors import ExportError


@dataclass
class Node:
    # With its domain in front, unless that is the standard one: "ai.onnx.ml.Scaler".
    op: str
    name: str
    # An optional one that is left out is "".
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    opset: int
    # The node as the file has it, if its operator is one that ONNX defines as a function.
    proto: bytes = b""
    # The submodule that it came from, if the file says so.
    scope: str = ""

    def __str__(self) -> str:
        return f"the {self.op} node {self.name!r}"

    @property
    def graphs(self) -> list[Graph]:
        return [x for x in self.attributes.values() if isinstance(x, Graph)]

    def reads(self) -> Iterator[str]:
        """Its inputs, and every tensor that its graphs read."""
        yield from filter(None, self.inputs)
        for graph in self.graphs:
            yield from graph.outputs
            for node in graph.nodes:
                yield from node.reads()

    def unsupported(self, reason: str) -> ExportError:
        return ExportError(
            f"{self} is not supported: {reason}. Pass outputs= to stop before that node, or write "
            "the model without it."
        )


@dataclass
class Graph:
    inputs: list[str]
    nodes: list[Node]
    outputs: list[str]

    def all_nodes(self) -> Iterator[Node]:
        """Its nodes in order, each after those of its own graphs."""
        for node in self.nodes:
            for graph in node.graphs:
                yield from graph.all_nodes()
            yield node

    def reads(self) -> set[str]:
        return {*self.outputs, *(name for node in self.nodes for name in node.reads())}

    def outer_names(self) -> list[str]:
        """The tensors that it reads from the graph around it."""
        nodes = list(self.all_nodes())
        graphs = [self, *(graph for node in nodes for graph in node.graphs)]
        own = {name for graph in graphs for name in graph.inputs}
        return sorted(self.reads() - own - {name for node in nodes for name in node.outputs})

    def pruned(self, outputs: Sequence[str]) -> Graph:
        """The graph that computes only `outputs`."""
        needed, kept = set(outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                kept.append(node)
                needed.update(node.reads())
        return replace(self, nodes=kept[::-1], outputs=list(outputs))


class UnsupportedError(Exception):
    """A reason for refusing the node at hand, which whoever catches it names."""
