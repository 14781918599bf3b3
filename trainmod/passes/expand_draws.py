"""Write out the hash behind each random draw."""

from __future__ import annotations

from trainmod.ir import primitives as prims
from trainmod.ir import random
from trainmod.ir.graph import Graph
from trainmod.passes.checked import graph_pass


@graph_pass(removes=[prims.UNIFORM])
def expand_draws(graph: Graph) -> Graph:
    """Replace each `uniform` by integer arithmetic on the random state."""
    return graph.replace(lambda x: random.expand(x) if x.op is prims.UNIFORM else None)
