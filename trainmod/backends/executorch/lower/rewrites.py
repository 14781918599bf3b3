"""The rewrites for ExecuTorch, in order."""

from __future__ import annotations

from trainmod.backends.executorch.lower import (
    factors,
    fusion,
    legalize,
    loops,
    memory,
    products,
    speed,
    stored,
)
from trainmod.backends.executorch.lower.sizes import Sizes
from trainmod.ir.graph import Graph


def lower(graph: Graph, sizes: Sizes, gradients: range = range(0)) -> Graph:
    """`graph` in the operators of `kernels.py`, each result with memory of its own.

    `gradients` holds the positions of the results that are gradients.
    """
    if gradients:
        graph = factors.join_saved_factors(graph)
    graph = stored.expand(graph)
    graph = loops.open_loops(graph)
    graph = legalize.drop_empty_tensors(graph)
    graph = speed.move_to_xnnpack(graph, sizes, gradients)
    graph = speed.compare_on_xnnpack(graph, sizes)
    graph = products.orient_products(graph, sizes)
    graph = legalize.fit_kernels(graph)
    graph = legalize.clamp_sigmoids(graph, sizes)
    graph = fusion.fuse_layers(graph)
    return memory.separate_results(graph)
