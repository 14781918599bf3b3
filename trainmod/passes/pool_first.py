"""Take a max pool before the ReLU and the bias under it, which then have far fewer entries.

Both keep the order of a window's entries. A ReLU makes ties at zero, but passes them no gradient.
Where adding the bias rounds two entries to one number, the greater still wins, not the first.
"""

from __future__ import annotations

from trainmod.ir import ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import Value
from trainmod.passes.checked import graph_pass, has_channels_first


@graph_pass(requires=[has_channels_first])
def pool_first(graph: Graph) -> Graph:
    """Rewrite `max_pool(relu(x + bias))` as `relu(max_pool(x) + bias)`, and its gradient too."""
    uses = graph.uses()
    differentiated = {_relu_differentiated_by(value) for value in graph}
    # For each ReLU that has moved: what the pool now reads, and the ReLU of the pool's result.
    moved: dict[Value | None, tuple[Value, Value]] = {}

    def is_movable(relu: Value) -> bool:
        """It is read by its pool alone, or also by the pool's gradient and its own."""
        return ops.is_relu(relu) and uses[relu] == (3 if relu in differentiated else 1)

    def rule(new: Value, old: Value) -> Value | None:
        match new:
            case Value(prims.MAX_POOL, [Value(prims.CLAMP, [x])]) if is_movable(old.inputs[0]):
                source, bias = _without_bias(x)
                result = ops.clamp(new.with_inputs([source]) + bias, 0.0)
                moved[old.inputs[0]] = source, result
                return result
            case Value(
                prims.WHERE, [_, _, Value(prims.MAX_POOL_GRADIENT, [gradient, _]) as spread]
            ):
                if (relu := _relu_differentiated_by(old)) in moved:
                    source, result = moved[relu]
                    return spread.with_inputs([ops.where(result <= 0.0, 0.0, gradient), source])
            case Value(prims.SUM, [Value(prims.MAX_POOL_GRADIENT, [gradient, _])], {"axes": axes}):
                if set(range(2, new.rank)) <= set(axes):  # the bias's gradient
                    return ops.reduce(prims.SUM, gradient, axes)
        return None

    return graph.rewrite(rule)


def _relu_differentiated_by(value: Value) -> Value | None:
    """The `y` of `where(y <= 0, 0, max_pool_gradient(_, y))`."""
    match value:
        case Value(
            prims.WHERE,
            [
                Value(prims.LE, [y, Value(scalar=0)]),
                Value(scalar=0),
                Value(prims.MAX_POOL_GRADIENT, [_, pooled]),
            ],
        ) if y is pooled:
            relu: Value = y
            return relu
    return None


def _without_bias(x: Value) -> tuple[Value, ops.Operand]:
    match x:
        case Value(prims.ADD, [source, bias]):
            if source.shape == x.shape and bias.shape == (1, x.shape[1], 1, 1):
                return source, bias
    return x, 0.0
