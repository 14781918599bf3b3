"""Write each of the model's checks as an index out of range, on which every runtime fails."""

from __future__ import annotations

from trainmod.ir import ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import Value
from trainmod.module.checks import code_of
from trainmod.passes.checked import graph_pass


@graph_pass(removes=[prims.REQUIRE])
def expand_requirements(graph: Graph) -> Graph:
    """Replace each `require` by a `check` of its message's code."""

    def rule(value: Value) -> Value | None:
        if value.op is not prims.REQUIRE:
            return None
        return ops.check(ops.where(value.inputs[0], 0, code_of(value["message"])), 1)

    return graph.replace(rule)
