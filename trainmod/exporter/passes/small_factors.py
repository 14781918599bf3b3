"""Multiply the small factors of a product together first, to pass over the large one once.

The rounding changes, and so may the result where a small factor is within 1e6 of float32's limits.
"""

from __future__ import annotations

from trainmod.exporter.ir import dims, ops
from trainmod.exporter.ir.value import FLOAT, Value, count_uses, rewrite


def group_small_factors(roots: list[Value]) -> list[Value]:
    uses = count_uses(roots)

    def rule(new: Value, old: Value) -> Value | None:
        if old.op != "mul" or old.dtype != FLOAT:
            return None
        for side in (0, 1):
            inner, factor = new.inputs[side], new.inputs[1 - side]
            if inner.op != "mul" or inner.shape != new.shape or uses[old.inputs[side]] > 1:
                continue
            large, small = sorted(inner.inputs, key=_entries, reverse=True)
            if any(1e-6 < abs(ops.scalar_of(x) or 0) < 1e6 for x in (small, factor)):
                both = ops.mul(small, factor)
                if _entries(both) < _entries(large):
                    return ops.mul(large, both)
        return None

    return rewrite(roots, rule)


def _entries(value: Value) -> int:
    return dims.example_of(dims.numel(value.shape))
