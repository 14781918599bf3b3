"""Take a max pool before the ReLU and the bias under it, which then have far fewer entries.

Both keep the order of a window's entries. A ReLU makes ties at zero, but passes them no gradient.
Where adding the bias rounds two entries to one number, the greater still wins, not the first.
"""

from __future__ import annotations

from trainmod.exporter.ir import ops
from trainmod.exporter.ir.value import Value, count_uses, rewrite, walk


def pool_first(roots: list[Value]) -> list[Value]:
    uses = count_uses(roots)
    pools = {v.inputs[0]: v for v in walk(roots) if v.op == "max_pool"}
    gated = {v: v.inputs[2].inputs[1] for v in walk(roots) if _gates_unpooling(v, pools)}
    # A ReLU is read by its pool alone, or also by its gate's test and the pool's gradient.
    movable = {y for y in pools if ops.is_relu(y) and uses[y] == (3 if y in gated.values() else 1)}
    moved: dict[Value, tuple[Value, Value]] = {}

    def rule(new: Value, old: Value) -> Value | None:
        if old.op == "max_pool" and old.inputs[0] in movable:
            source, bias = _without_bias(new.inputs[0].inputs[0])
            result = ops.clamp(ops.add(new.with_inputs([source]), bias), 0.0)
            moved[old.inputs[0]] = source, result
            return result
        if gated.get(old) in moved:
            (source, result), unpooling = moved[gated[old]], new.inputs[2]
            gradient = ops.where(ops.le(result, 0.0), 0.0, unpooling.inputs[0])
            return unpooling.with_inputs([gradient, source])
        if new.op == "sum" and new.inputs[0].op == "max_pool_gradient":
            is_over_image = set(range(2, new.rank)) <= set(new["axes"])
            return (
                ops.reduce("sum", new.inputs[0].inputs[0], new["axes"]) if is_over_image else None
            )
        return None

    return rewrite(roots, rule)


def _gates_unpooling(value: Value, pools: dict[Value, Value]) -> bool:
    """Whether `value` is `where(y <= 0, 0, unpooling)`, for a `y` that is pooled."""
    if value.op != "where" or value.inputs[2].op != "max_pool_gradient":
        return False
    is_closed, fill, unpooling = value.inputs
    y = unpooling.inputs[1]
    if is_closed.op != "le" or is_closed.inputs[0] is not y or y not in pools:
        return False
    return bool(ops.scalar_of(is_closed.inputs[1]) == 0 == ops.scalar_of(fill))


def _without_bias(x: Value) -> tuple[Value, ops.Operand]:
    if (
        x.op == "add"
        and x.inputs[1].shape == (1, x.shape[1], 1, 1)
        and x.inputs[0].shape == x.shape
    ):
        return x.inputs[0], x.inputs[1]
    return x, 0.0
