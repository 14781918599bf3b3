"""Change only the order in which a graph's values are computed, so that less is held at once."""

from __future__ import annotations

from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import Value
from trainmod.passes.checked import graph_pass, has_no_placeholders

_MAKE_MASKS = (prims.LT, prims.ISNAN, prims.OR)


@graph_pass(requires=[has_no_placeholders])
def schedule_masks_early(graph: Graph) -> Graph:
    """Compare two tensors as soon as both exist, and hold the mask for the backward pass instead.

    A max pool's masks take a byte an entry, and the windows that they come from take four.
    """
    # The position of the value that it follows, and how closely.
    order: dict[Value, tuple[int, int]] = {}
    for position, value in enumerate(graph):
        order[value] = position, 0
        if value.op in _MAKE_MASKS and all(x.shape == value.shape for x in value.inputs):
            last_input, delay = max(order[x] for x in value.inputs)
            order[value] = last_input, delay + 1
        elif steps := _float_mask(value):
            for step in steps:
                last_input, delay = max(order[x] for x in step.inputs)
                order[step] = last_input, delay + 1
    return Graph(graph.results, tuple(sorted(graph, key=lambda value: order[value])))


def _float_mask(value: Value) -> list[Value]:
    """The steps that make `value`, if it is a mask of ones and zeros from two tensors."""
    match value:
        case Value(prims.CEIL, [Value(prims.CLAMP, [Value(prims.SUB, [a, b]) as gap]) as clamped]):
            if a.shape == b.shape:
                return [*([b] if b.op is prims.CLAMP else []), gap, clamped, value]
    return []
