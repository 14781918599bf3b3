"""Local identities, and the merging of values that are computed alike."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable

import numpy as np

from trainmod.exporter.ir import dims, ops
from trainmod.exporter.ir.value import BOOL, ELEMENTWISE, Value, rewrite
from trainmod.exporter.passes.layout import axis_groups

_MOVES = {"reshape", "transpose", "expand", "slice", "take"}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "and": True, "or": False}


def simplify(roots: list[Value]) -> list[Value]:
    seen: dict[Hashable, Value] = {}
    settled: dict[Value, Value] = {}

    def settle(value: Value) -> Value:
        """A rule may build several new values, each of which may simplify or merge in turn."""
        if value not in settled:
            inputs = tuple(settle(x) for x in value.inputs)
            current = value if inputs == value.inputs else value.with_inputs(inputs)
            simpler = _simpler(current)
            result = seen.setdefault(_key(current), current) if simpler is None else settle(simpler)
            settled[value] = settled[result] = result
        return settled[value]

    return rewrite(roots, lambda new, _: settle(new))


def _key(value: Value) -> Hashable:
    if value.op != "constant":
        return value.op, value.inputs, value.shape, value.dtype, tuple(value.attrs.items())
    contents = value["name"] or hashlib.sha1(value["array"].tobytes()).digest()
    return value.shape, value.dtype, contents


def _simpler(value: Value) -> Value | None:
    if not value.inputs:
        return None
    x = value.inputs[0]
    if 0 in value.shape and dims.is_static(*value.shape):
        return ops.constant(np.empty(value.shape, value.dtype))
    if value.op in _MOVES and x.op == "expand" and (fill := ops.scalar_of(x)) is not None:
        return None if value.op == "take" else ops.full(value.shape, fill, value.dtype)
    if value.op in ELEMENTWISE:
        return _elementwise(value)
    rule = _RULES.get(value.op)
    return None if rule is None else rule(value, x)


def _elementwise(value: Value) -> Value | None:
    a, b = value.inputs[0], value.inputs[-1]
    if value.op == "cast" and a.dtype == value.dtype:
        return a
    if value.op in _NEUTRAL and (value.op not in ("and", "or") or value.dtype == BOOL):
        if ops.scalar_of(b) == _NEUTRAL[value.op]:
            return ops.expand(a, value.shape)
        if ops.scalar_of(a) == _NEUTRAL[value.op] and value.op not in ("sub", "div"):
            return ops.expand(b, value.shape)
    if value.op == "where" and (choice := ops.scalar_of(a)) is not None:
        return ops.expand(value.inputs[1 if choice else 2], value.shape)
    if any(x.op == "expand" for x in value.inputs):
        inputs = [x.inputs[0] if x.op == "expand" else x for x in value.inputs]
        shape = ops.broadcast_shapes(*(x.shape for x in inputs))
        return ops.expand(Value(value.op, inputs, shape, value.dtype, **value.attrs), value.shape)
    if value.op == "add" and a.op == b.op == "pad" and a.shape == b.shape:
        return _joined(a, b) or _joined(b, a)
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
    if x.op == "reshape" or x.shape == value.shape:
        return ops.reshape(x, value.shape)
    if _is_one_step(x) and x.shape[1:] == value.shape and value.rank:
        whole, rows = x.inputs[0], value.shape[0]
        merged = ops.reshape(whole, (whole.shape[0] * rows, *value.shape[1:]))
        return ops.slice_(merged, 0, x["start"] * rows, rows)
    if x.op != "expand" or (groups := axis_groups(x.shape, value.shape)) is None:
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
    is_first_axis = x.op == "slice" and x["axis"] == 0 and x.shape[0] == 1
    return is_first_axis and x.inputs[0].op not in ("transpose", "expand", "pad")


def _is_stack(x: Value) -> bool:
    """What `_concat` makes."""
    joined = x.inputs[0]
    is_joined = joined.op == "concat" and joined["axis"] == 0
    return is_joined and all(part.shape == x.shape[1:] for part in joined.inputs)


def _concat(value: Value, first: Value) -> Value | None:
    is_stack = value["axis"] == 0 and value.rank > 1 and len(value.inputs) > 2
    if is_stack and all(
        x.op == "reshape" and x.shape == (1, *x.inputs[0].shape) for x in value.inputs[1:]
    ):
        parts = [ops.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:])) for x in value.inputs]
        return ops.reshape(ops.concat(parts, 0), value.shape)
    return None


def _expand(value: Value, x: Value) -> Value | None:
    if x.op == "expand":
        return ops.expand(x.inputs[0], value.shape)
    return x if x.shape == value.shape else None


def _swaps_last_two(value: Value) -> bool:
    last = value.rank - 1
    return value.op == "transpose" and value["perm"] == (*range(last - 1), last, last - 1)


def _transpose(value: Value, x: Value) -> Value | None:
    if x.op == "transpose":
        return ops.transpose(x, value["perm"])
    if x.op == "expand":
        return ops.expand(ops.transpose(x.inputs[0], value["perm"]), value.shape)
    return None


def _matmul(value: Value, a: Value) -> Value | None:
    flips = [_swaps_last_two(x) for x in value.inputs]
    if not any(flips):
        return None
    a, b = (x.inputs[0] if flip else x for x, flip in zip(value.inputs, flips, strict=True))
    return ops.matmul(a, b, value["transpose_a"] != flips[0], value["transpose_b"] != flips[1])


def _slice(value: Value, x: Value) -> Value | None:
    axis, start, step = value["axis"], value["start"], value["step"]
    count = value.shape[axis]
    if x.op == "slice" and x["axis"] == axis:
        return ops.slice_(
            x.inputs[0], axis, x["start"] + start * x["step"], count, step * x["step"]
        )
    if x.op == "expand":
        small = x.inputs[0]
        part = small if small.shape[axis] == 1 else ops.slice_(small, axis, start, count, step)
        return ops.expand(part, value.shape)
    if x.op == "reshape" and axis == 0 and count == step == 1 and _is_stack(x):
        parts = x.inputs[0].inputs
        return ops.reshape(parts[start], value.shape) if dims.is_static(start) else None
    if x.op == "concat" and x["axis"] == axis:
        parts = x.inputs
    elif x.op == "pad" and _padded_axis(x) == axis:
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


def _take(value: Value, x: Value) -> Value | None:
    index = value.inputs[1]
    if index.op != "constant" or index["name"] or not index.shape[0]:
        return None
    array = index["array"]
    if (np.diff(array) == 1).all():
        return ops.slice_(x, value["axis"], int(array[0]), len(array))
    return None


def _check(value: Value, index: Value) -> Value | None:
    return index if index.op == "check" and index["size"] == value["size"] else None


_RULES = {
    "reshape": _reshape,
    "concat": _concat,
    "expand": _expand,
    "transpose": _transpose,
    "matmul": _matmul,
    "slice": _slice,
    "take": _take,
    "check": _check,
}
