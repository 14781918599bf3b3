"""Find the gradients that a product with a mask of ones and zeros may select from.

Such a product is several times quicker than a `where`, but turns an infinity into NaN, not zero.
That is no loss behind a trained layer: what it passes back is not finite only if the gradient of
its own weight is not.
"""

from __future__ import annotations

from collections.abc import Set

from trainmod.ir import primitives as prims
from trainmod.ir.convolution.gradients import INPUT_GRADIENT, WEIGHT_GRADIENT
from trainmod.ir.graph import Graph, walk
from trainmod.ir.value import Value

_MOVES = (prims.RESHAPE, prims.TRANSPOSE, prims.EXPAND, prims.SLICE, prims.MAX_POOL_GRADIENT)


def finite_gradients(graph: Graph, varying: Set[Value]) -> set[Value]:
    """The values of a backward pass that are finite whenever the layers above have finite ones.

    What is not among `varying` is computed from constants alone.
    """
    forward = set(walk(graph.results[:1]))
    of_trained_layers = {
        value.inputs[0]
        for value in graph
        if value.op is WEIGHT_GRADIENT or (value.op is prims.MATMUL and value["transpose_a"])
    }
    found: set[Value] = set()

    def is_finite(value: Value) -> bool:
        match value:
            case Value(op, [x, _]) if op in (INPUT_GRADIENT, prims.MATMUL):
                return x in of_trained_layers or (op is INPUT_GRADIENT and x in found)
            case Value(op, [x, *_]) if op in _MOVES:
                return x in found
            case Value(prims.ADD, [a, b]):
                return a in found and b in found
            case Value(prims.MUL | prims.DIV, [x, factor]):
                return x in found and factor not in varying
            case Value(prims.WHERE, [_, Value(scalar=0), x]):
                return x in found
        return False

    for value in graph:
        if value not in forward and is_finite(value):
            found.add(value)
    return found
