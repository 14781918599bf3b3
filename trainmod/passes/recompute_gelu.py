"""Compute a GELU's output again in the backward pass, instead of holding it until then.

It is a transformer block's largest tensor, and the GELU's own gradient already has its factors.
"""

from __future__ import annotations

from trainmod.ir import ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import Value
from trainmod.passes.checked import graph_pass


@graph_pass()
def recompute_gelu(graph: Graph) -> Graph:
    """Give a weight gradient's product `x * normal_cdf(x)` in place of the saved `gelu(x)`.

    The result must be simplified, to share the factors.
    """
    differentiated: set[Value] = set()
    for value in graph:
        match value:
            case Value(prims.ERF, [Value(prims.MUL, [x, _])]):
                differentiated.add(x)
    multiplied: set[Value] = set()

    def operand(new: Value, old: Value, is_weight_gradient: bool) -> Value:
        match gelu := _before_reshape(old):
            case Value(prims.GELU, [x], {"approximate": False}) if x in differentiated:
                if gelu in multiplied and is_weight_gradient:
                    (x,) = _before_reshape(new).inputs
                    return ops.reshape(x * ops.normal_cdf(x), old.shape)
                multiplied.add(gelu)
        return new

    def rule(new: Value, old: Value) -> Value | None:
        if old.op is not prims.MATMUL:
            return None
        pairs = zip(new.inputs, old.inputs, strict=True)
        return new.with_inputs([operand(*pair, old["transpose_a"]) for pair in pairs])

    return graph.rewrite(rule)


def _before_reshape(value: Value) -> Value:
    return value.inputs[0] if value.op is prims.RESHAPE else value
