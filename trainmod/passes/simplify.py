"""Apply local identities, and merge the values that are computed alike."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Sequence

import numpy as np

from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.primitive import with_size
from trainmod.ir.value import Value
from trainmod.passes.checked import graph_pass
from trainmod.passes.expand_stored import sliced_rows

_MOVES = {prims.RESHAPE, prims.TRANSPOSE, prims.EXPAND, prims.SLICE}


@graph_pass()
def simplify(graph: Graph) -> Graph:
    """Simplify each value until no identity applies, and eliminate common subexpressions."""
    seen: dict[Hashable, Value] = {}
    done: dict[Value, Value] = {}

    def canonical(value: Value) -> Value:
        """Simplify and merge `value`, and in turn each value that an identity builds for it."""
        if value not in done:
            current = value.with_inputs([canonical(x) for x in value.inputs])
            simpler = _simpler(current)
            result = (
                seen.setdefault(_key(current), current) if simpler is None else canonical(simpler)
            )
            done[value] = done[result] = result
        return done[value]

    return graph.replace(canonical)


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
        case Value(prims.MATMUL, [Value(prims.TRANSPOSE, [x]) as a, b]) if ops.swaps_last_two(a):
            return ops.matmul(
                x, b, transpose_a=not value["transpose_a"], transpose_b=value["transpose_b"]
            )
        case Value(prims.MATMUL, [a, Value(prims.TRANSPOSE, [x]) as b]) if ops.swaps_last_two(b):
            return ops.matmul(
                a, x, transpose_a=value["transpose_a"], transpose_b=not value["transpose_b"]
            )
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
    """Add two zero-padded tensors that meet, such as slices' gradients, by concatenating them."""
    axis = _padded_axis(first)
    if axis is None or axis != _padded_axis(second) or first["value"] or second["value"]:
        return None
    (head,), (tail,) = first.inputs, second.inputs
    head_start, _ = first["pads"][axis]
    tail_start, after = second["pads"][axis]
    if head_start + head.shape[axis] != tail_start:
        return None
    return ops.pad_axis(ops.concat([head, tail], axis), axis, head_start, after)


def _reshape(value: Value, x: Value) -> Value | None:
    if x.op is prims.RESHAPE or x.shape == value.shape:
        return ops.reshape(x, value.shape)
    if _is_one_step(x) and x.shape[1:] == value.shape and value.rank:
        whole, rows = x.inputs[0], value.shape[0]
        merged = ops.reshape(whole, (whole.shape[0] * rows, *value.shape[1:]))
        return ops.slice_(merged, 0, x["start"] * rows, rows)
    return _reshape_before_expand(value, x) if x.op is prims.EXPAND else None


def _reshape_before_expand(value: Value, x: Value) -> Value | None:
    """Reshape what `x` expands, unless that merges a repeated axis with one that is not."""
    groups = dims.axis_groups(x.shape, value.shape)
    if groups is None:
        return None
    small, shape = x.inputs[0], list(value.shape)
    for old, new in groups:
        is_repeated = [small.shape[axis] == 1 for axis in old]
        if all(is_repeated):
            for axis in new:
                shape[axis] = 1
        elif any(is_repeated):
            return None
    return ops.expand(ops.reshape(small, shape), value.shape)


def _is_one_step(x: Value) -> bool:
    """Whether `x` is `sequence[t]`. A loop's steps can share one reshape of the sequence."""
    is_first_axis = x.op is prims.SLICE and x["axis"] == 0 and x.shape[0] == 1
    return is_first_axis and x.inputs[0].op not in (prims.TRANSPOSE, prims.EXPAND, prims.PAD)


def _stack(value: Value) -> Value | None:
    """Steps that each got a first axis only to be stacked are joined first, and reshaped once."""
    _, *later = value.inputs
    if not all(x.op is prims.RESHAPE and x.shape == (1, *x.inputs[0].shape) for x in later):
        return None
    parts = [ops.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:])) for x in value.inputs]
    return ops.reshape(ops.concat(parts, 0), value.shape)


def _slice(value: Value, x: Value) -> Value | None:
    axis, start, count, step = value["axis"], value["start"], value["count"], value["step"]
    match x:
        case Value(prims.SLICE, [whole]) if x["axis"] == axis:
            return ops.slice_(whole, axis, x["start"] + start * x["step"], count, step * x["step"])
        case Value(prims.STORED):
            return sliced_rows(value)
        case Value(prims.EXPAND, [small]):
            part = small if small.shape[axis] == 1 else ops.slice_(small, axis, start, count, step)
            return ops.expand(part, value.shape)
        case Value(prims.RESHAPE, [Value(prims.CONCAT, parts, {"axis": 0})]):  # from `_stack`
            is_one_step = axis == 0 and count == step == 1 and dims.is_static(start)
            if is_one_step and all(part.shape == x.shape[1:] for part in parts):
                return ops.reshape(parts[start], value.shape)
        case Value(prims.CONCAT, parts) if x["axis"] == axis:
            return _slice_of_one_part(value, parts)
        case Value(prims.PAD, [inner]) if _padded_axis(x) == axis:
            before, after = (
                ops.full(with_size(x.shape, axis, size), x["value"], x.dtype)
                for size in x["pads"][axis]
            )
            return _slice_of_one_part(value, [before, inner, after])
    return None


def _slice_of_one_part(value: Value, parts: Sequence[Value]) -> Value | None:
    """Take `value`, a slice of `parts` joined, from the one part that holds it, if one does."""
    axis, start, count, step = value["axis"], value["start"], value["count"], value["step"]
    for part in parts:
        if not dims.is_static(start, count, part.shape[axis]):
            break
        if start >= 0 and start + (count - 1) * step < part.shape[axis]:
            return ops.slice_(part, axis, start, count, step)
        start -= part.shape[axis]
    return None
