"""Find the gradients that a product with a mask of ones and zeros may select from.

Such a product is several times quicker than a `where`, but turns an infinity into NaN, not zero.
That is no loss behind a trained layer: what it passes back is not finite only if the gradient of
its own weight is not.
"""

from __future__ import annotations

from trainmod.ir import dims
from trainmod.ir import primitives as prims
from trainmod.ir.convolution.gradients import INPUT_GRADIENT, WEIGHT_GRADIENT
from trainmod.ir.graph import Graph, walk
from trainmod.ir.value import BOOL, Value

_MOVES = (prims.RESHAPE, prims.TRANSPOSE, prims.EXPAND, prims.SLICE, prims.MAX_POOL_GRADIENT)
# From this many entries on, the product is worth the exactness that it gives up.
_LARGE = 1 << 13


def finite_gradients(graph: Graph) -> set[Value]:
    """The large values of a backward pass that are finite if the layers above have finite ones."""
    varying = graph.dependents(prims.INPUT, prims.STATE, prims.SIZE, prims.ARANGE)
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
                return x in found and (
                    factor not in varying or (value.op is prims.MUL and _is_mask(factor))
                )
            case Value(prims.WHERE, [_, Value(scalar=0), x]):
                return x in found
        return False

    for value in graph:
        if value not in forward and is_finite(value):
            found.add(value)
    return {x for x in found if dims.example_of(dims.numel(x.shape)) >= _LARGE}


def _is_mask(x: Value) -> bool:
    match x:
        case Value(prims.CEIL, [Value(prims.CLAMP, _, {"low": 0, "high": 1})]):
            return True
    return x.op is prims.CAST and x.inputs[0].dtype == BOOL
