"""The rewrites for ExecuTorch, in order."""

from __future__ import annotations

from collections.abc import Sequence

from trainmod.exporter.executorch import legalize, memory, products
from trainmod.exporter.executorch.sizes import Sizes
from trainmod.exporter.ir.value import Value, rewrite


def lower(results: Sequence[Value], sizes: Sizes) -> list[Value]:
    """`results` in the operators of `kernels.py`, each with memory of its own."""
    results = rewrite(results, legalize.without_empty_tensors)
    results = rewrite(results, lambda x, _: products.orient(x, sizes) if x.op == "matmul" else None)
    results = rewrite(results, legalize.for_kernels)
    return memory.give_homes(results)
