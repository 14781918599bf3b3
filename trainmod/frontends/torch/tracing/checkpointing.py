"""Keeping what `torch.utils.checkpoint` runs again in the backward pass.

The trace has both runs of such a block. Left alone, the passes would merge the second into the
first, and hold its activations after all.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import FrameType

from trainmod.frontends.torch import compat
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.marks import AGAIN
from trainmod.ir.value import Value


def repeated_block(frame: FrameType | None) -> int | None:
    """A number for the block that the code in `frame` is running again, or None if it is not."""
    number = compat.running_node_number()
    while number is not None and frame is not None:
        module = frame.f_globals.get("__name__")
        if module == "torch.utils.checkpoint":
            return number
        if module == "torch.autograd":  # the reentrant kind runs the block's own backward pass
            break
        frame = frame.f_back
    return None


def marked_graph(
    results: Sequence[Value], order: Sequence[Value], blocks: Mapping[int, int]
) -> Graph:
    """The traced graph, with a mark on each tensor that a repeated block takes from outside.

    `blocks` has the number of the block for those positions in `order` that are in one.
    """
    graph = Graph.of(results, order)
    if not blocks:
        return graph
    made_in: dict[Value, int | None] = {}
    for position, held in enumerate(order):
        pending = [held]
        while pending:
            if (value := pending.pop()) not in made_in:
                made_in[value] = blocks.get(position) if value.inputs else None
                pending += value.inputs
    # A mark on a constant would keep it from being folded.
    varying = graph.dependents(prims.INPUT, prims.STATE)

    def rule(new: Value, old: Value) -> Value | None:
        if (block := made_in.get(old)) is None:
            return None
        inputs = [
            Value(AGAIN, [x], block=block) if was in varying and made_in[was] != block else x
            for x, was in zip(new.inputs, old.inputs, strict=True)
        ]
        return new.with_inputs(inputs)

    return graph.rewrite(rule)
