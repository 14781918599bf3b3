"""Multiply a gradient's saved factors together in the forward pass, so that fewer are held.

A gated activation's gradient is `(g * up) * slope`, where the slope comes from two more saved
tensors. As `g * (up * slope)` it takes the same work, and one tensor stands for the three.
"""

from __future__ import annotations

from collections import Counter, defaultdict

from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph, walk
from trainmod.ir.value import FLOAT, Value
from trainmod.passes.checked import graph_pass

# No activation's slope is a longer chain of operators.
_DEEPEST = 16


@graph_pass()
def join_saved_factors(graph: Graph) -> Graph:
    """Regroup such products of a step, whose first result is its loss, where that frees memory.

    The rounding changes, and so may whether a product of huge and tiny factors overflows.
    """
    forward, uses = set(walk(graph.results[:1])), graph.uses()
    turns = {value: turn for turn, value in enumerate(graph)}
    later_uses = uses - Counter(x for value in forward for x in value.inputs)
    renewed: dict[Value, Value] = {}
    # A value of the forward pass -> the factors to compute straight after it.
    early: defaultdict[Value, list[Value]] = defaultdict(list)

    def saved_operands(x: Value, depth: int = 0) -> list[Value] | None:
        """What `x` is computed from, if that is the forward pass, and only for one reader."""
        if x in forward or not x.inputs:
            return [x]
        if x.op not in prims.ELEMENTWISE or uses[x] > 1 or depth > _DEEPEST:
            return None
        parts = [saved_operands(operand, depth + 1) for operand in x.inputs]
        return None if None in parts else [y for part in parts for y in part or ()]

    def rule(new: Value, old: Value) -> Value | None:
        renewed[old] = new
        match old:
            case Value(prims.MUL, [Value(prims.MUL, [g, up]) as inner, slope], dtype=dtype):
                is_gated = g not in forward and up in forward and uses[inner] == 1
                if not is_gated or dtype != FLOAT or not g.shape == up.shape == slope.shape:
                    return None
                read = Counter([up, *(saved_operands(slope) or ())])
                saved = [x for x in read if x.inputs]
                if sum(x.shape == old.shape and read[x] == later_uses[x] for x in saved) > 1:
                    factor = renewed[up] * renewed[slope]
                    early[renewed[max(saved, key=turns.__getitem__)]].append(factor)
                    renewed[old] = renewed[g] * factor
        return renewed[old]

    graph = graph.rewrite(rule)
    order = [x for value in graph for x in (value, *early.get(value, ()))]
    return Graph.of(graph.results, order)
