"""Move a bias, or a frozen BatchNorm, into the frozen convolution before it.

The rounding changes, as the scale now meets the weight and not the sum.
"""

from __future__ import annotations

from trainmod.ir import ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import Value
from trainmod.passes.checked import graph_pass, has_channels_first


@graph_pass(requires=[has_channels_first])
def absorb_scale_and_shift(graph: Graph) -> Graph:
    """Rewrite `conv(x, w) * s + b` as `conv(x, w * s, b)`, where only `x` varies."""
    uses = graph.uses()
    varying = graph.dependents(prims.INPUT, prims.STATE, prims.SIZE, prims.ARANGE)
    # The old values that are, or have now become, a frozen convolution.
    frozen: set[Value] = set()

    def rule(new: Value, old: Value) -> Value | None:
        match old:
            case Value(prims.CONV, [_, weight, *_]) if weight not in varying:
                frozen.add(old)
            case Value(prims.ADD | prims.MUL, [y, vector]) if y in frozen and uses[y] == 1:
                if vector not in varying and vector.shape == (1, y.shape[1], 1, 1):
                    frozen.add(old)
                    absorb = _shifted if old.op is prims.ADD else _scaled
                    return absorb(*new.inputs)
        return None

    return graph.rewrite(rule)


def _shifted(conv: Value, shift: Value) -> Value:
    x, weight, *bias = conv.inputs
    shift = ops.reshape(shift, (-1,))
    return conv.with_inputs([x, weight, bias[0] + shift if bias else shift])


def _scaled(conv: Value, scale: Value) -> Value:
    x, weight, *bias = conv.inputs
    scale = ops.reshape(scale, (-1,))
    return conv.with_inputs([x, weight * ops.along(scale, 0, 4), *(b * scale for b in bias)])
