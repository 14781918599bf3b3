"""Run convolutions and max pools with their channels last, between transposes that later cancel."""

from __future__ import annotations

from trainmod.ir import ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import Value
from trainmod.passes.checked import graph_pass, has_channels_first


@graph_pass(requires=[has_channels_first])
def prefer_channels_last(graph: Graph) -> Graph:
    """Put each convolution and max pool between a transpose to channels last and one back."""
    return graph.replace(_with_channels_last)


def _with_channels_last(value: Value) -> Value | None:
    if value.op not in (prims.CONV, prims.MAX_POOL):
        return None
    inputs = [ops.move_axis(x, 1, -1) if x.rank == 4 else x for x in value.inputs]
    attrs = value.attrs | {"channels_last": True}
    return ops.move_axis(Value(value.op, inputs, **attrs), -1, 1)
