"""Fewer nodes for small tensors, on which starting a node takes longer than it runs."""

from __future__ import annotations

from trainmod.ir import ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import Value
from trainmod.passes.checked import graph_pass


@graph_pass()
def trim_small_nodes(graph: Graph) -> Graph:
    """Drop the reshapes that a neighbour can do without."""

    def rule(value: Value) -> Value | None:
        match value:
            case Value(prims.MATMUL, [Value(prims.RESHAPE, [row]) as column, b], flips):
                if row.shape == column.shape[::-1] and row.rank == 2 and 1 in row.shape:
                    return ops.matmul(
                        row,
                        b,
                        transpose_a=not flips["transpose_a"],
                        transpose_b=flips["transpose_b"],
                    )
            case Value(op) if op in prims.ELEMENTWISE and value.rank == 0:
                return _before_reshapes(value)
        return None

    return graph.replace(rule)


def _before_reshapes(value: Value) -> Value | None:
    """An operation on scalars, done before the reshapes that made them so."""
    inputs = [x.inputs[0] if x.op is prims.RESHAPE else x for x in value.inputs]
    return ops.reshape(value.with_inputs(inputs), ()) if any(x.rank for x in inputs) else None
