"""Work on matrices from one linear layer to the next, without the reshapes around each.

A reshape moves no data, but in a decoder step it takes as long as most other operators.
"""

from __future__ import annotations

from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import Value
from trainmod.passes.checked import graph_pass


@graph_pass()
def sink_reshapes(graph: Graph) -> Graph:
    """Move each reshape of a matrix's rows past the operators after it, to meet the next."""
    return graph.replace(_sink)


def _sink(value: Value) -> Value | None:
    if value.op is prims.RESHAPE:
        return ops.reshape(value.inputs[0], value.shape)
    if not any(_is_unfolded(x) and x.shape[:-1] == value.shape[:-1] for x in value.inputs):
        return None
    attrs = value.attrs
    if value.op in prims.REDUCTIONS and value["axes"] == (value.rank - 1,):
        attrs = attrs | {"axes": (1,)}
    elif value.op not in prims.ELEMENTWISE:
        return None
    inputs = [_as_matrix(x, value.shape[:-1]) for x in value.inputs]
    matrices = [x for x in inputs if x is not None]
    if len(matrices) < len(inputs):
        return None
    return ops.reshape(Value(value.op, matrices, **attrs), value.shape)


def _is_unfolded(x: Value) -> bool:
    """Whether `x` is a matrix whose rows have been spread over several axes."""
    source = x.inputs[0] if x.op is prims.RESHAPE else x
    return source.rank == 2 < x.rank and source.shape[-1] == x.shape[-1]


def _as_matrix(x: Value, rows: dims.Shape) -> Value | None:
    """`x` as an operand for matrices with these rows, if that takes no new reshape."""
    if x.rank <= 1:
        return x
    return x.inputs[0] if _is_unfolded(x) and x.shape[:-1] == rows else None
