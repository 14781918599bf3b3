"""Scale a product where it is thin, as an adapter's is in the middle. Only the rounding changes."""

from __future__ import annotations

import math
from collections import defaultdict

from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import FLOAT, Value
from trainmod.passes.checked import graph_pass

# Scaling fewer entries takes no longer than starting an operator does.
_LARGE = 8192
# What is scaled instead must be this many times smaller.
_GAIN = 4


@graph_pass()
def scale_small_factors(graph: Graph) -> Graph:
    """Rewrite `(a @ b) * c` as `(a * c) @ b`, and `(a * c) @ b` as `(a @ b) * c`, if smaller."""
    # What reads each value or a reshape of it. None stands for the graph's caller.
    readers: defaultdict[Value, list[Value | None]] = defaultdict(list)
    for x in graph.results:
        readers[_unshaped(x)].append(None)
    for value in graph:
        for x in value.inputs if value.op is not prims.RESHAPE else ():
            readers[_unshaped(x)].append(value)
    varying = graph.dependents(prims.INPUT, prims.STATE)
    # The scalings that are left to the products that read them.
    put_off: dict[Value, float] = {}

    def rule(new: Value, old: Value) -> Value | None:
        if old.op is prims.MATMUL:
            factors = [put_off[x] for x in map(_unshaped, old.inputs) if x in put_off]
            return new * math.prod(factors) if factors else None
        position = _scaled_operand(old)
        if position is None:
            return None
        x, factor = new.inputs[position], old.inputs[1 - position].scalar
        source, product = _unshaped(old.inputs[position]), _unshaped(x)
        if source.op is product.op is prims.MATMUL and len(readers[source]) == 1:
            for side, small in enumerate(source.inputs):
                if small in varying and _GAIN * _entries(small) <= _entries(old):
                    inputs = [*product.inputs]
                    inputs[side] = inputs[side] * factor
                    return ops.reshape(product.with_inputs(inputs), old.shape)
        products = [y for y in readers[old] if y is not None and y.op is prims.MATMUL]
        if len(products) == len(readers[old]) and _GAIN * sum(map(_entries, products)) <= _entries(
            old
        ):
            put_off[old] = factor
            return x
        return None

    return graph.rewrite(rule)


def _scaled_operand(value: Value) -> int | None:
    """The position of the large operand, if `value` only multiplies it by a moderate number."""
    if value.op is prims.MUL and value.dtype == FLOAT and _entries(value) >= _LARGE:
        for position, x in enumerate(value.inputs):
            if x.shape == value.shape and 1e-3 < abs(value.inputs[1 - position].scalar or 0) < 1e3:
                return position
    return None


def _unshaped(x: Value) -> Value:
    return _unshaped(x.inputs[0]) if x.op is prims.RESHAPE else x


def _entries(x: Value) -> int:
    return dims.example_of(dims.numel(x.shape))
