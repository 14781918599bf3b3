"""The rewrites between a traced graph and a lowering, one a file, and the order they run in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trainmod.exporter.ir.value import Value
from trainmod.exporter.passes.constants import fold_constants
from trainmod.exporter.passes.early_masks import compare_early
from trainmod.exporter.passes.image_operators import (
    absorb_scale_and_shift,
    expand_image_operators,
    prefer_channels_last,
)
from trainmod.exporter.passes.layout import sink_transposes
from trainmod.exporter.passes.long_sums import stage_long_sums
from trainmod.exporter.passes.pool_first import pool_first
from trainmod.exporter.passes.random_draws import expand_draws
from trainmod.exporter.passes.recompute import recompute_gelu
from trainmod.exporter.passes.row_sums import expand_row_sums
from trainmod.exporter.passes.simplify import simplify
from trainmod.exporter.passes.small_factors import group_small_factors

Graph = list[Value]
Pass = Callable[[Graph], Graph]


@dataclass(frozen=True)
class Target:
    """What the passes need to know of a runtime."""

    # The layout that its convolutions with constant weights want.
    channels_last: bool


def optimise(graphs: Sequence[Graph], target: Target) -> list[Graph]:
    """Every graph of a program, as its results. Constants are folded for all of them together."""

    def run(graphs: Sequence[Graph], *passes: Pass) -> list[Graph]:
        results = []
        for graph in graphs:
            for apply in passes:
                graph = apply(graph)
            results.append(graph)
        flat = iter(simplify(fold_constants(simplify([x for graph in results for x in graph]))))
        return [[next(flat) for _ in graph] for graph in results]

    layout = [prefer_channels_last] if target.channels_last else []
    graphs = run(graphs, expand_draws, simplify, absorb_scale_and_shift, pool_first, *layout)
    return run(
        graphs,
        expand_image_operators,
        expand_row_sums,
        recompute_gelu,
        simplify,
        sink_transposes,
        simplify,
        group_small_factors,
        stage_long_sums,
        compare_early,
    )
