"""Read through a reordering of rows, so that it need not be done.

A convolution leaves its pixels in the order of its tiles, which may be the very order that a pool
wants. Once the indices are folded, `simplify` turns such a `take` into a slice.
"""

from __future__ import annotations

from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.primitive import with_size
from trainmod.ir.value import INT, Value
from trainmod.passes.checked import graph_pass


@graph_pass()
def compose_takes(graph: Graph) -> Graph:
    """Rewrite `take(take(x, i), j)` as `take(x, take(i, j))`, also with a spare row between."""
    varying = graph.dependents(prims.INPUT, prims.STATE, prims.SIZE, prims.ARANGE)
    fixed: set[Value] = set()

    def rule(new: Value, old: Value) -> Value | None:
        if new.op is not prims.TAKE or old.inputs[1] in varying:
            return None
        fixed.add(new)
        axis = new["axis"]
        match new.inputs:
            case [Value(prims.TAKE, [x, first]) as inner, second] if inner in fixed:
                if inner["axis"] == axis:
                    return ops.take(x, ops.take(first, second, 0), axis)
            case [Value(prims.PAD, [Value(prims.TAKE, [x, first]) as inner]) as padded, second]:
                spare = tuple((0, int(i == axis)) for i in range(new.rank))
                is_reordered = inner in fixed and inner["axis"] == axis and x.shape == inner.shape
                if is_reordered and padded["pads"] == spare and dims.is_static(x.shape[axis]):
                    first = ops.concat([first, ops.constant([x.shape[axis]], INT)], 0)
                    rows = _with_spare_row(x, axis, padded["value"])
                    return ops.take(rows, ops.take(first, second, 0), axis)
        return None

    return graph.rewrite(rule)


def _with_spare_row(x: Value, axis: int, fill: float) -> Value:
    """Pad `x`. If it is being joined anyway, the row joins it then, which saves a copy."""
    if x.op is prims.CONCAT and x["axis"] == axis:
        return ops.concat([*x.inputs, ops.full(with_size(x.shape, axis, 1), fill, x.dtype)], axis)
    return ops.pad_axis(x, axis, 0, 1, fill)
