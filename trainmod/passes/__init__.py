"""The rewrites between a traced graph and a lowering, one a file, and the order they run in."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

from trainmod.ir.graph import Graph
from trainmod.passes.absorb_scale_and_shift import absorb_scale_and_shift
from trainmod.passes.checked import observe
from trainmod.passes.compose_takes import compose_takes
from trainmod.passes.expand_draws import expand_draws
from trainmod.passes.expand_image_operators import expand_image_operators
from trainmod.passes.expand_requirements import expand_requirements
from trainmod.passes.expand_row_sums import expand_row_sums
from trainmod.passes.expand_unfolded_convolutions import expand_unfolded_convolutions
from trainmod.passes.fold_constants import fold_constants
from trainmod.passes.group_small_factors import group_small_factors
from trainmod.passes.merge_products import merge_products
from trainmod.passes.multiply_by_masks import multiply_by_masks
from trainmod.passes.pool_first import pool_first
from trainmod.passes.prefer_channels_last import prefer_channels_last
from trainmod.passes.prune_loops import prune_loops
from trainmod.passes.read_loop_ends import read_loop_ends
from trainmod.passes.recompute_gelu import recompute_gelu
from trainmod.passes.scale_small_factors import scale_small_factors
from trainmod.passes.schedule_masks_early import schedule_masks_early
from trainmod.passes.share_repeated_operands import share_repeated_operands
from trainmod.passes.simplify import simplify
from trainmod.passes.sink_reshapes import sink_reshapes
from trainmod.passes.sink_transposes import sink_transposes
from trainmod.passes.stage_long_sums import stage_long_sums
from trainmod.passes.target import Target
from trainmod.passes.tile_batches import tile_batches
from trainmod.passes.unroll_loops import unroll_loops

__all__ = ["Target", "optimise", "optimise_for_inference"]


def optimise(graphs: Sequence[Graph], target: Target) -> list[Graph]:
    """Run the passes on every graph of a program, to make each ready for a lowering."""
    for graph in graphs:
        observe("trace", graph)
    early = [
        expand_draws,
        expand_requirements,
        prune_loops,
        unroll_loops,
        simplify,
        absorb_scale_and_shift,
        pool_first,
    ]
    if not target.has_budget:
        early += [tile_batches, functools.partial(multiply_by_masks, target=target)]
    early.append(functools.partial(expand_image_operators, target=target))
    if target.channels_last:
        early.append(prefer_channels_last)
    late = [
        expand_unfolded_convolutions,
        expand_row_sums,
        recompute_gelu,
        simplify,
        sink_transposes,
        read_loop_ends,
        simplify,
        compose_takes,
        scale_small_factors,
        group_small_factors,
        stage_long_sums,
    ]
    graphs = _fold_together([_run(early, graph) for graph in graphs])
    graphs = _fold_together([_run(late, graph) for graph in graphs], merge_products)
    return [schedule_masks_early(graph) for graph in graphs]


def optimise_for_inference(graph: Graph) -> Graph:
    """Run, after `optimise`, the passes for a method that never has a backward pass."""
    return _run([share_repeated_operands, sink_reshapes, simplify], graph)


def _run(passes: Sequence[Callable[[Graph], Graph]], graph: Graph) -> Graph:
    for apply in passes:
        graph = apply(graph)
    return graph


def _fold_together(graphs: Sequence[Graph], *more: Callable[[Graph], Graph]) -> list[Graph]:
    """Fold constants in all the graphs as one, and run `more`, to store what they share once."""
    whole = Graph.of([x for graph in graphs for x in graph.results], itertools.chain(*graphs))
    whole = _run([simplify, fold_constants, *more, simplify], whole)
    results = iter(whole.results)
    return [Graph.of(itertools.islice(results, len(graph.results)), whole) for graph in graphs]
