"""Compute large values a tile at a time, so that they are never held whole.

Attention's scores, a head's logits, a wide layer and a batch of images are all parallel along some
axis. Each use of them becomes a loop over that axis, which computes the tiles that it needs again.

    splits       a cut along an axis, and its tiles
    parallel     a tile of each primitive, from tiles of its operands
    partial      a reduction over the cut axis, from each tile's share
    draws        a tile of dropout's draws
    heads        a softmax that can be cut along its classes
    loops        which values share a loop, and along which axis
    unroll       the loops, written out
    masks        which keys a mask is sure to hide
    hidden_keys  less work on a tile of causal attention
    causal       the same with no budget, for speed alone
"""

from __future__ import annotations

from trainmod.ir import dims
from trainmod.ir.graph import Graph
from trainmod.passes.checked import graph_pass, has_no_placeholders
from trainmod.passes.tiling import heads
from trainmod.passes.tiling.hidden_keys import skip_hidden_keys
from trainmod.passes.tiling.loops import TooDeep, plan_loops
from trainmod.passes.tiling.splits import Sizes
from trainmod.passes.tiling.unroll import unroll


@graph_pass(requires=[has_no_placeholders])
def tile(graph: Graph, limit: int, bounds: dims.Bounds) -> Graph:
    """Compute the values of more than `limit` bytes in tiles of at most that, where possible.

    Only the rounding of sums changes, and how far a NaN spreads (see `hidden_keys`). A limit that
    would repeat too much work is raised, and a result stays whole. `simplify` must not run
    afterwards, since it would merge what is repeated.
    """
    sizes = Sizes(bounds)
    while True:
        prepared = heads.separate_statistics(graph, sizes.above(limit, graph))
        try:
            loops = plan_loops(prepared, limit, sizes)
        except TooDeep as error:
            limit = error.limit
        else:
            break
    if not loops:
        return graph
    return skip_hidden_keys(heads.expand_statistics(unroll(prepared, loops, sizes)))
