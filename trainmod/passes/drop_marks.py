"""Remove the marks that have kept checkpointed blocks apart from their second runs."""

from __future__ import annotations

from trainmod.ir.graph import Graph
from trainmod.ir.marks import AGAIN
from trainmod.passes.checked import graph_pass


def has_marks(graph: Graph) -> bool:
    return any(value.op is AGAIN for value in graph)


@graph_pass(removes=[AGAIN])
def drop_marks(graph: Graph) -> Graph:
    """Replace each mark by its operand. To simplify the result would merge the two runs."""
    if not has_marks(graph):
        return graph
    return graph.replace(lambda value: value.inputs[0] if value.op is AGAIN else None)
