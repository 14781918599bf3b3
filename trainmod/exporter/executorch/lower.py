"""The rewrites for ExecuTorch, in order."""

from __future__ import annotations

from collections.abc import Sequence

from trainmod.exporter.executorch import fusion, legalize, memory, products, speed
from trainmod.exporter.executorch.sizes import Sizes
from trainmod.exporter.ir.value import Value, rewrite, walk


def lower(results: Sequence[Value], sizes: Sizes, gradients: range = range(0)) -> list[Value]:
    """`results` in the operators of `kernels.py`, each with memory of its own.

    `gradients` holds the positions of those that are gradients.
    """
    results = rewrite(results, legalize.without_empty_tensors)
    visible = set(walk(x for position, x in enumerate(results) if position not in gradients))
    results = rewrite(results, speed.Rewriter(sizes, visible))
    results = rewrite(results, lambda x, _: speed.comparisons(x, sizes))
    results = rewrite(results, lambda x, _: products.orient(x, sizes) if x.op == "matmul" else None)
    results = rewrite(results, legalize.for_kernels)
    results = rewrite(results, lambda x, _: legalize.within_range(x, sizes))
    return memory.give_homes(fusion.fuse(results))
