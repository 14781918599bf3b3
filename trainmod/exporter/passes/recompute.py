"""Compute a GELU's output again in the backward pass, instead of holding it until then.

It is a transformer block's largest tensor, and the GELU's own gradient already has its factors.
"""

from __future__ import annotations

from trainmod.exporter.ir import ops
from trainmod.exporter.ir.value import Value, rewrite, walk


def recompute_gelu(roots: list[Value]) -> list[Value]:
    """For a simplified graph, which must be simplified again to share the factors."""
    differentiated = {
        v.inputs[0].inputs[0] for v in walk(roots) if v.op == "erf" and v.inputs[0].op == "mul"
    }
    consumed: set[Value] = set()

    def rule(new: Value, old: Value) -> Value | None:
        if old.op != "matmul":
            return None
        inputs = list(new.inputs)
        for i, operand in enumerate(old.inputs):
            y = _unshaped(operand)
            if y.op == "gelu" and not y["approximate"] and y.inputs[0] in differentiated:
                if y in consumed and old["transpose_a"]:
                    x = _unshaped(inputs[i]).inputs[0]
                    inputs[i] = ops.reshape(ops.mul(x, ops.normal_cdf(x)), operand.shape)
                consumed.add(y)
        return None if inputs == list(new.inputs) else new.with_inputs(inputs)

    return rewrite(roots, rule)


def _unshaped(value: Value) -> Value:
    return value.inputs[0] if value.op == "reshape" else value
