"""A ReLU's gradient as a product with a mask, where that is the same as selecting.

Selecting is several times slower on both runtimes. The two differ only for a gradient that is not
finite, as after `relu(x).sqrt()`: there 0 * inf is NaN, and PyTorch's answer is 0.
"""

from __future__ import annotations

from trainmod.exporter.ir import ops
from trainmod.exporter.ir.value import FLOAT, Value, rewrite

_SINGULAR = {"div", "pow", "log", "tan", "atanh"}


def expand_gates(roots: list[Value]) -> list[Value]:
    singular: set[Value] = set()

    def rule(new: Value, old: Value) -> Value | None:
        # What goes into a product spreads to its whole row, so no gate could have removed it.
        inherits = old.op not in ("matmul", "conv") and any(x in singular for x in old.inputs)
        if inherits or (old.op in _SINGULAR and not _is_harmless_division(old)):
            singular.add(old)
        if new.op != "gate":
            return None
        is_open, gradient = new.inputs
        if old.inputs[1] in singular:
            return ops.where(is_open, gradient, 0.0)
        return ops.mul(gradient, ops.cast(is_open, FLOAT))

    return rewrite(roots, rule)


def _is_harmless_division(value: Value) -> bool:
    """By a constant, or by a normalisation's `sqrt(variance + eps)`."""
    if value.op != "div":
        return False
    divisor = value.inputs[1]
    if divisor.op == "sqrt" and divisor.inputs[0].op == "add":
        return bool((ops.scalar_of(divisor.inputs[0].inputs[1]) or 0) > 0)
    return divisor.op == "constant" and bool(divisor["array"].all())
