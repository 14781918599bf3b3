"""Multiply the small factors of a product together first, to pass over the large one once.

The rounding changes, and so may the result where a small factor is within 1e6 of float32's limits.
"""

from __future__ import annotations

from trainmod.ir import dims
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import FLOAT, Value
from trainmod.passes.checked import graph_pass


@graph_pass()
def group_small_factors(graph: Graph) -> Graph:
    """Rewrite `(large * small) * factor` as `large * (small * factor)`."""
    uses = graph.uses()

    def rule(new: Value, old: Value) -> Value | None:
        if old.op is not prims.MUL or old.dtype != FLOAT:
            return None
        a, b = new.inputs
        for inner, factor, old_inner in ((a, b, old.inputs[0]), (b, a, old.inputs[1])):
            if inner.op is not prims.MUL or inner.shape != new.shape or uses[old_inner] > 1:
                continue
            large, small = sorted(inner.inputs, key=_entries, reverse=True)
            if any(1e-6 < abs(x.scalar or 0) < 1e6 for x in (small, factor)):
                both = small * factor
                if _entries(both) < _entries(large):
                    return large * both
        return None

    return graph.rewrite(rule)


def _entries(value: Value) -> int:
    return dims.example_of(dims.numel(value.shape))
