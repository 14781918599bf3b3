"""Local identities, and the merging of values that are computed alike."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable

import numpy as np

from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import Value
from trainmod.passes.checked import graph_pass
from trainmod.passes.layout import axis_groups, swaps_last_two

_MOVES = {prims.RESHAPE, prims.TRANSPOSE, prims.EXPAND, prims.SLICE}


@graph_pass()
def simplify(graph: Graph) -> Graph:
    seen: dict[Hashable, Value] = {}
    settled: dict[Value, Value] = {}

    def settle(value: Value) -> Value:
        """A rule may build several new values, each of which may simplify or merge in turn."""
        if value not in settled:
            current = value.with_inputs([settle(x) for x in value.inputs])
            simpler = _simpler(current)
            result = seen.setdefault(_key(current), current) if simpler is None else settle(simpler)
            settled[value] = settled[result] = result
        return settled[value]

    return graph.replace(settle)


def _key(value: Value) -> Hashable:
    if value.op is not prims.CONSTANT:
        return value.op, value.inputs, tuple(value.attrs.items())
    contents = value["name"] or hashlib.sha1(value["array"].tobytes()).digest()
    return value.shape, value.dtype, contents


def _simpler(value: Value) -> Value | None:
    if value.inputs and 0 in value.shape and dims.is_static(*value.shape):
        return ops.constant(np.empty(value.shape, value.dtype))
    match value:
        case Value(op, [Value(prims.EXPAND) as x]) if op in _MOVES and x.scalar is not None:
            return ops.full(value.shape, x.scalar, value.dtype)
        case Value(op) if op in prims.ELEMENTWISE:
            return _elementwise(value)
        case Value(prims.RESHAPE, [x]):
            return _reshape(value, x)
        case Value(prims.SLICE, [x]):
            return _slice(value, x)
        case Value(prims.CONCAT, [_, _, _, *_], {"axis": 0}) if value.rank > 1:
            return _stack(value)
        case Value(prims.EXPAND, [Value(prims.EXPAND, [x])]):
            return ops.expand(x, value.shape)
        case Value(prims.EXPAND, [x]) if x.shape == value.shape:
            return ops.expand(x, value.shape)
        case Value(prims.TRANSPOSE, [Value(prims.TRANSPOSE) as x], {"perm": perm}):
            return ops.transpose(x, perm)
        case Value(prims.TRANSPOSE, [Value(prims.EXPAND, [x])], {"perm": perm}):
            return ops.expand(ops.transpose(x, perm), value.shape)
        case Value(prims.MATMUL, [a, b], flips) if swaps_last_two(a):
            return ops.matmul(a.inputs[0], b, not flips["transpose_a"], flips["transpose_b"])
        case Value(prims.MATMUL, [a, b], flips) if swaps_last_two(b):
            return ops.matmul(a, b.inputs[0], flips["transpose_a"], not flips["transpose_b"])
        case Value(prims.TAKE, [x, Value(prims.CONSTANT, [], {"array": index, "name": None})]):
            if len(index) and (np.diff(index) == 1).all():
                return ops.slice_(x, value["axis"], int(index[0]), len(index))
        case Value(prims.CHECK, [Value(prims.CHECK) as index]) if index["size"] == value["size"]:
            return value.inputs[0]
    return None


def _elementwise(value: Value) -> Value | None:
    match value:
        case Value(prims.CAST, [x]) if x.dtype == value.dtype:
            return value.inputs[0]
        case (
            Value(prims.ADD | prims.SUB | prims.OR, [x, Value(scalar=0)])
            | Value(prims.ADD | prims.OR, [Value(scalar=0), x])
            | Value(prims.MUL | prims.DIV, [x, Value(scalar=1)])
            | Value(prims.MUL, [Value(scalar=1), x])
            | Value(prims.AND, [x, Value(scalar=True)] | [Value(scalar=True), x])
            | Value(prims.WHERE, [Value(scalar=True), x, _] | [Value(scalar=False), _, x])
        ):
            return ops.expand(x, value.shape)
        case Value(_, inputs) if any(x.op is prims.EXPAND for x in inputs):
            unexpanded = [x.inputs[0] if x.op is prims.EXPAND else x for x in inputs]
            return ops.expand(value.with_inputs(unexpanded), value.shape)
        case Value(prims.ADD, [Value(prims.PAD) as a, Value(prims.PAD) as b]) if a.shape == b.shape:
            joined = _joined(a, b)
            return _joined(b, a) if joined is None else joined
    return None


def _padded_axis(pad: Value) -> int | None:
    axes = [axis for axis, pair in enumerate(pad["pads"]) if pair != (0, 0)]
    return axes[0] if len(axes) == 1 else None


def _joined(first: Value, second: Value) -> Value | None:
    """The gradients of two slices that meet are their concatenation."""
    axis = _padded_axis(first)
    if axis is None or axis != _padded_axis(second) or first["value"] or second["value"]:
        return None
    before, (meeting, after) = first["pads"][axis][0], second["pads"][axis]
    if before + first.inputs[0].shape[axis] != meeting:
        return None
    return ops.pad_axis(ops.concat([first.inputs[0], second.inputs[0]], axis), axis, before, after)


def _reshape(value: Value, x: Value) -> Value | None:
    if x.op is prims.RESHAPE or x.shape == value.shape:
        return ops.reshape(x, value.shape)
    if _is_one_step(x) and x.shape[1:] == value.shape and value.rank:
        whole, rows = x.inputs[0], value.shape[0]
        merged = ops.reshape(whole, (whole.shape[0] * rows, *value.shape[1:]))
        return ops.slice_(merged, 0, x["start"] * rows, rows)
    if x.op is not prims.EXPAND or (groups := axis_groups(x.shape, value.shape)) is None:
        return None
    small, shape = x.inputs[0], list(value.shape)
    for old, new in groups:
        repeated = {small.shape[axis] == 1 for axis in old}
        if len(repeated) > 1:
            return None
        for axis in new if True in repeated else ():
            shape[axis] = 1
    return ops.expand(ops.reshape(small, shape), value.shape)


def _is_one_step(x: Value) -> bool:
    """`sequence[t]`. A loop's steps can share one reshape, and so can those that are stacked."""
    is_first_axis = x.op is prims.SLICE and x["axis"] == 0 and x.shape[0] == 1
    return is_first_axis and x.inputs[0].op not in (prims.TRANSPOSE, prims.EXPAND, prims.PAD)


def _is_stack(x: Value) -> bool:
    """What `_stack` makes."""
    joined = x.inputs[0]
    is_joined = joined.op is prims.CONCAT and joined["axis"] == 0
    return is_joined and all(part.shape == x.shape[1:] for part in joined.inputs)


def _stack(value: Value) -> Value | None:
    """Steps that each got a first axis only to be stacked are joined first, and reshaped once."""
    _, *later = value.inputs
    if not all(x.op is prims.RESHAPE and x.shape == (1, *x.inputs[0].shape) for x in later):
        return None
    parts = [ops.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:])) for x in value.inputs]
    return ops.reshape(ops.concat(parts, 0), value.shape)


def _slice(value: Value, x: Value) -> Value | None:
    axis, start, step = value["axis"], value["start"], value["step"]
    count = value.shape[axis]
    if x.op is prims.SLICE and x["axis"] == axis:
        return ops.slice_(
            x.inputs[0], axis, x["start"] + start * x["step"], count, step * x["step"]
        )
    if x.op is prims.EXPAND:
        small = x.inputs[0]
        part = small if small.shape[axis] == 1 else ops.slice_(small, axis, start, count, step)
        return ops.expand(part, value.shape)
    if x.op is prims.RESHAPE and axis == 0 and count == step == 1 and _is_stack(x):
        parts = x.inputs[0].inputs
        return ops.reshape(parts[start], value.shape) if dims.is_static(start) else None
    if x.op is prims.CONCAT and x["axis"] == axis:
        parts = x.inputs
    elif x.op is prims.PAD and _padded_axis(x) == axis:
        margins = (
            ops.full((*x.shape[:axis], size, *x.shape[axis + 1 :]), x["value"], x.dtype)
            for size in x["pads"][axis]
        )
        parts = (next(margins), x.inputs[0], next(margins))
    else:
        return None
    for part in parts:
        if not dims.is_static(start, count, part.shape[axis]):
            break
        if start >= 0 and start + (count - 1) * step < part.shape[axis]:
            return ops.slice_(part, axis, start, count, step)
        start -= part.shape[axis]
    return None
