"""Multiply by a repeated matrix without repeating it.

Grouped-query attention repeats each head of keys for several heads of queries. In a decoder step,
that copy of the cache costs more than the product.
"""

from __future__ import annotations

from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import Value
from trainmod.passes.checked import graph_pass


@graph_pass()
def share_repeated_operands(graph: Graph) -> Graph:
    """Stack the matrices that meet copies of one right operand, and multiply them by it once."""
    return graph.replace(_share)


def _share(product: Value) -> Value | None:
    match product:
        case Value(
            prims.MATMUL,
            [a, Value(prims.RESHAPE, [Value(prims.EXPAND, [x]) as repeated]) as b],
            {"transpose_a": False, "transpose_b": transpose_b},
        ) if a.shape[:-2] == b.shape[:-2] and _repeats_each_matrix(x, repeated, b):
            count, copies = dims.numel(x.shape[:-2]), repeated.shape[-3]
            stacked = ops.reshape(a, (count, copies * a.shape[-2], a.shape[-1]))
            shared = ops.reshape(x, (count, *x.shape[-2:]))
            return ops.reshape(ops.matmul(stacked, shared, transpose_b=transpose_b), product.shape)
    return None


def _repeats_each_matrix(x: Value, repeated: Value, operand: Value) -> bool:
    """Whether `operand` is the matrices of `x` in their order, each several times in a row."""
    once = (*repeated.shape[:-3], 1, *operand.shape[-2:])
    return x.shape == once and repeated.shape[-2:] == operand.shape[-2:]
