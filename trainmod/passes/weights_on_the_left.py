"""Compute the layers of a small batch as `W @ x.T`, and keep the results transposed between them.

A matrix kernel reads its left side as it lies, and packs its right side on every call. A trained
weight cannot be packed ahead, and with few rows packing it takes a quarter of the product's time.
"""

from __future__ import annotations

import math

from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import Value
from trainmod.passes.checked import graph_pass
from trainmod.passes.simplify import simplify
from trainmod.passes.sink_transposes import sink_transposes

# Fewer rows do not fill the kernel's columns, and more make the packing a small share.
_ROWS = range(16, 41)
_LARGE_WEIGHT = 1 << 15
# Transposing an entry of a result costs as much as packing this many of a weight.
_TRANSPOSE_COST = 24


@graph_pass()
def weights_on_the_left(graph: Graph) -> Graph:
    """Transpose each product of a few rows and a trained weight, if few transposes then remain."""
    products = [value for value in graph if _suits(value) and value["transpose_b"]]
    packed = [math.prod(product.inputs[1].shape) for product in products]
    if max(packed, default=0) < _LARGE_WEIGHT:
        return graph
    if not all(dims.is_static(*value.shape) for value in graph):
        return graph
    flipped = simplify(sink_transposes(graph.replace(_flip)))
    added = _transposed_entries(flipped) - _transposed_entries(graph)
    return flipped if added * _TRANSPOSE_COST < sum(packed) else graph


def _suits(value: Value) -> bool:
    is_layer = value.op is prims.MATMUL and value.inputs[1].op is prims.STATE and value.rank == 2
    return is_layer and dims.is_static(*value.shape) and value.shape[0] in _ROWS


def _flip(value: Value) -> Value | None:
    if not _suits(value) or value.shape[1] < _ROWS.start:
        return None
    x, weight = value.inputs
    product = ops.matmul(
        weight, x, transpose_a=not value["transpose_b"], transpose_b=not value["transpose_a"]
    )
    return ops.transpose(product, (1, 0))


def _transposed_entries(graph: Graph) -> int:
    return sum(math.prod(value.shape) for value in graph if value.op is prims.TRANSPOSE)
