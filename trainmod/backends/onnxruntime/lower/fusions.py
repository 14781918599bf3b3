"""Fewer nodes for a quantised decoder's step, where starting a node takes longer than its work.

A session that has a memory budget runs none of the runtime's own optimisers.
"""

from __future__ import annotations

from collections import Counter

from trainmod.backends.onnxruntime.lower.raw_node import NODE, node
from trainmod.backends.onnxruntime.lower.speed import speed_up
from trainmod.backends.onnxruntime.lower.stored import has_loss
from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import FLOAT, Value

_INTEGER_PRODUCTS = ("MatMulInteger", "MatMulIntegerToFloat")
# One vector of the float kernel's columns.
_FEW_QUERIES = 8


def fuse(graph: Graph) -> Graph:
    """`graph` in fewer and cheaper nodes. Most are for one with integer products and no loss."""
    graph = speed_up(graph)
    if has_loss(graph) or not any(x.op is NODE and x["kind"] in _INTEGER_PRODUCTS for x in graph):
        return graph
    uses = graph.uses()
    graph = graph.rewrite(lambda new, old: _scaled_sum(new, old, uses))
    return graph.replace(_inverse_root_mean_square).replace(_few_queries)


def _scaled_sum(new: Value, old: Value, uses: Counter[Value]) -> Value | None:
    """`addend + (a @ b) * factor`, as when an adapter joins its layer, in one Gemm."""
    match new:
        case Value(
            prims.ADD,
            [addend, Value(prims.MUL, [Value(prims.MATMUL) as product, Value(scalar=factor)])],
        ) if factor and new.rank == 2 and product.shape == new.shape:
            scaled = old.inputs[1]
            if uses[scaled] == uses[scaled.inputs[0]] == 1 and 0 not in product.inputs[0].shape:
                return node(
                    "Gemm",
                    [*product.inputs, addend],
                    new.shape,
                    alpha=float(factor),
                    transA=int(product["transpose_a"]),
                    transB=int(product["transpose_b"]),
                )
    return None


def _inverse_root_mean_square(value: Value) -> Value | None:
    """`1 / sqrt(mean(x * x) + epsilon)` of one row, in two nodes for nine."""
    match value:
        case Value(
            prims.DIV,
            [
                Value(scalar=1),
                Value(prims.SQRT, [Value(prims.ADD, [Value(prims.MEAN, [squares]), epsilon])]),
            ],
        ) if value.shape == (1, 1) and squares.op is prims.MUL and (epsilon.scalar or 0) > 0:
            x, other = squares.inputs
            if x is other and x.rank == 2 and x.shape[0] == 1 and dims.is_static(x.shape[1]):
                mean = node("Gemm", [x, x, epsilon], (1, 1), alpha=1 / x.shape[1], transB=1)
                return node("Pow", [mean, ops.constant(-0.5, FLOAT)], (1, 1))
    return None


def _few_queries(value: Value) -> Value | None:
    """`(keys @ queries.T).T` for `queries @ keys.T`, so that a whole cache is not transposed."""
    match value:
        case Value(prims.MATMUL, [a, b], {"transpose_a": False, "transpose_b": True}):
            queries, keys = value.shape[-2:]
            is_few = dims.is_static(queries) and 0 < queries <= _FEW_QUERIES
            if value.rank > 2 and is_few and not dims.is_static(keys):
                swap = (*range(value.rank - 2), value.rank - 1, value.rank - 2)
                return ops.transpose(ops.matmul(b, a, transpose_b=True), swap)
    return None
