"""Each primitive on padded operands.

No rule may fail on what is in the padding, or where a size is 0 or a check of it has failed: a
branch that a batch does not take is computed too. So every index is clamped.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from trainmod.ir import dims, loops, ops
from trainmod.ir import primitives as prims
from trainmod.ir.counts import counts_in
from trainmod.ir.dims import Dim, Shape
from trainmod.ir.graph import Graph
from trainmod.ir.padding.axes import Axes, chosen, clamped, fitted, picked, places
from trainmod.ir.primitive import with_size
from trainmod.ir.value import FLOAT, INT, Value


def padded(axes: Axes, value: Value, inputs: Sequence[Value]) -> Value:
    """`value`, from the padded forms of its inputs."""
    if value.op is loops.SCAN:
        return _scan(axes, value, inputs)
    if value.op is loops.RESULT:
        return loops.result(inputs[0], value["index"])
    shape = axes.shape(value.shape)
    return fitted(_padded(axes, value, inputs, shape), shape)


def _padded(axes: Axes, value: Value, inputs: Sequence[Value], shape: Shape) -> Value:
    true = value.inputs[0].shape if inputs else ()
    match value.op, inputs:
        case prims.SIZE, _:
            return axes.number(value["extent"])
        case prims.ARANGE, _:
            return ops.arange(shape[0])
        case op, _ if op in prims.ELEMENTWISE:
            if op is prims.TRUNC_DIV:
                divisor = value.inputs[1]
                inputs = [inputs[0], axes.filled(inputs[1], divisor.shape, range(divisor.rank), 1)]
            pairs = zip(inputs, value.inputs, strict=True)
            return value.with_inputs([_broadcastable(x, old.shape, shape) for x, old in pairs])
        case prims.MEAN, [x]:
            total = ops.reduce(prims.SUM, axes.filled(x, true, value["axes"], 0), value["axes"])
            return total / axes.number(dims.numel(true[axis] for axis in value["axes"]))
        case op, [x] if op in prims.REDUCTIONS:
            return ops.reduce(op, axes.filled(x, true, value["axes"], _unit(op, x)), value["axes"])
        case prims.ARGMAX | prims.SOFTMAX | prims.LOG_SOFTMAX, [x]:
            axis = value.attrs.get("axis", x.rank - 1)
            return value.with_inputs([axes.filled(x, true, [axis], _unit(prims.AMAX, x))])
        case prims.TOPK, [x]:
            if x.dtype == FLOAT and counts_in(true[-1]):  # so that the padding is last of all
                x = ops.clamp(x, low=float(np.finfo(FLOAT).min))
            x = axes.filled(x, true, [x.rank - 1], _unit(prims.AMAX, x))
            return ops.topk(x, dims.smaller(shape[-1], x.shape[-1]))
        case prims.CUMSUM, _:
            return value.with_inputs(inputs)
        case prims.TRANSPOSE, [x]:
            return ops.transpose(x, value["perm"])
        case prims.RESHAPE, [x]:
            return _reshape(axes, x, true, value.shape)
        case prims.EXPAND, [x]:
            return ops.expand(_broadcastable(x, true, shape), shape)
        case prims.SLICE, [x]:
            axis = value["axis"]
            return axes.window(x, axis, value["start"], shape[axis], value["step"])
        case prims.CONCAT, _:
            return _concat(axes, value, inputs, shape)
        case prims.PAD, [x]:
            return _pad(axes, x, true, value["pads"], value["value"])
        case prims.CHECK, [index]:
            size = value["size"]
            index = ops.where(index < axes.number(size), index, -1) if counts_in(size) else index
            return ops.check(axes.filled(index, true, range(index.rank), 0), axes.capacity(size))
        case prims.TAKE, [x, index]:
            return picked(x, index, value["axis"])
        case prims.GATHER, [x, index]:
            axis = value["axis"]
            x = fitted(x, with_size(shape, axis, x.shape[axis]))
            return ops.gather(x, clamped(index, x.shape[axis]), axis)
        case prims.SCATTER, [x, index, source]:
            return _scatter(axes, value, x, index, source)
        case prims.ADD_ROWS, [x, index, source]:
            source = fitted(source, (index.shape[0], x.shape[1]))
            source = axes.filled(source, (value.inputs[1].shape[0], 1), [0], 0)
            return ops.add_rows(x, clamped(index, x.shape[0]), source)
        case prims.MATMUL, [a, b]:
            return _matmul(axes, value, a, b)
        case prims.CONV | prims.MAX_POOL, _:
            return _image_operator(axes, value, inputs)
        case prims.MAX_POOL_GRADIENT, [gradient, x]:
            gradient = axes.filled(gradient, true, range(2, x.rank), 0)
            x = axes.filled(x, value.shape, range(2, x.rank), -math.inf)
            return value.with_inputs([fitted(gradient, (*shape[:2], *gradient.shape[2:])), x])
        case op, _ if "shape" in op.attributes:
            return Value(op, inputs, **value.attrs | {"shape": shape})
    raise NotImplementedError(f"{value.op} does not take a size that depends on values")


def _scan(axes: Axes, value: Value, inputs: Sequence[Value]) -> Value:
    """A step in the padding leaves the state as it is."""
    body, steps = value["body"], axes.capacity(value["steps"])
    parameters = [axes.padded(x) for x in body.parameters]
    graph = Graph.of(map(axes.padded, body.graph.results))
    shapes = [x.shape for x in parameters]
    state, sequences, shared = body.split([*zip(inputs, shapes, strict=True)])
    scanned = [fitted(x, (steps, *shape)) for x, shape in sequences]
    if has_padding := bool(counts_in(value["steps"])):
        scanned.append(ops.arange(steps) < axes.number(value["steps"]))
    others = [fitted(*pair) for pair in shared]

    def step(old: loops.Values, entries: loops.Values) -> tuple[loops.Values, loops.Values]:
        arguments = [*old, *entries[: body.scanned], *others]
        results = loops.substituted(graph, dict(zip(parameters, arguments, strict=True)))
        pairs = [(fitted(new, x.shape), x) for new, x in zip(results, old, strict=False)]
        following = [chosen(entries[-1], new, x) if has_padding else new for new, x in pairs]
        return following, results[len(old) :]

    first = [fitted(*pair) for pair in state]
    return loops.new_scan(step, first, scanned, steps, reverse=value["reverse"])


def _unit(op: object, x: Value) -> float:
    """What the reduction `op` is not changed by."""
    if op in (prims.SUM, prims.PROD):
        return int(op is prims.PROD)
    low, high = (-math.inf, math.inf) if x.dtype == FLOAT else (-(2**63), 2**63 - 1)
    return low if op is prims.AMAX else high


def _broadcastable(x: Value, true: Shape, shape: Shape) -> Value:
    """`x`, whose true shape broadcasts to that of a result of the padded `shape`."""
    lengths = shape[len(shape) - x.rank :]
    return fitted(x, tuple(1 if n == 1 else m for n, m in zip(true, lengths, strict=True)))


def _reshape(axes: Axes, x: Value, true: Shape, new: Shape) -> Value:
    shape = axes.shape(new)
    old, wanted = [n for n in true if n != 1], [n for n in new if n != 1]
    before, after = 1, 1
    while old and wanted and old[0] == wanted[0]:
        before, wanted = before * axes.capacity(old.pop(0)), wanted[1:]
    while old and wanted and old[-1] == wanted[-1]:
        after, wanted = after * axes.capacity(old.pop()), wanted[:-1]
    have, need = (dims.numel(axes.shape(tuple(sizes))) for sizes in (old, wanted))
    x = ops.reshape(x, (before, have, after))
    if counts_in((*old[1:], *wanted[1:])):
        return ops.reshape(picked(x, _reshaped_places(axes, old, wanted), 1), shape)
    # On both sides the true entries are in one run.
    return ops.reshape(fitted(x, dims.shape_of((before, need, after))), shape)


def _reshaped_places(axes: Axes, old: Sequence[Dim], new: Sequence[Dim]) -> Value:
    """For each place in the padded `new`, the one in the padded `old` that holds its entry."""
    rank = ops.full((1,) * len(new), 0, INT)
    for axis, size in enumerate(new):
        rank = rank * axes.number(size) + ops.along(ops.arange(axes.capacity(size)), axis, len(new))
    rest, place, stride = ops.reshape(rank, (-1,)), ops.constant(0, INT), 1
    for size in reversed(old[1:]):
        divisor = ops.maximum(axes.number(size), 1)
        quotient = ops.trunc_div(rest, divisor)
        place = place + (rest - quotient * divisor) * stride
        rest, stride = quotient, stride * axes.capacity(size)
    return place + rest * stride


def _concat(axes: Axes, value: Value, inputs: Sequence[Value], shape: Shape) -> Value:
    axis = value["axis"]
    parts = [fitted(x, with_size(shape, axis, x.shape[axis])) for x in inputs]
    sizes = tuple(x.shape[axis] for x in value.inputs[:-1])
    joined = ops.concat(parts, axis)
    if not counts_in(sizes):
        return joined
    index = place = ops.arange(shape[axis])
    end = 0
    for size in sizes:
        end += size
        if counts_in(size):
            gap = axes.capacity(size) - axes.number(size)
            index = index + ops.where(place < axes.number(end), 0, gap)
    return picked(joined, index, axis)


def _pad(axes: Axes, x: Value, true: Shape, pads: Sequence[tuple[Dim, Dim]], fill: float) -> Value:
    for axis, (size, (before, after)) in enumerate(zip(true, pads, strict=True)):
        if not counts_in((before, after)):
            x = x if after == 0 else axes.filled(x, true, [axis], fill)
            x = ops.pad_axis(x, axis, before, after, fill)
            continue
        x = axes.window(x, axis, -before, axes.capacity(dims.dim(before + size + after)))
        place = places(x, axis) - axes.number(before)
        x = chosen((place >= 0) & (place < axes.number(size)), x, fill)
    return x


def _scatter(axes: Axes, value: Value, x: Value, index: Value, source: Value) -> Value:
    """What is in the padding of the index goes to one more entry, which is then cut off."""
    axis, length = value["axis"], x.shape[value["axis"]]
    index = clamped(fitted(index, with_size(x.shape, axis, index.shape[axis])), length)
    source = fitted(source, index.shape)
    if not counts_in(value.inputs[1].shape[axis]):
        return value.with_inputs([x, index, source])
    index = axes.filled(index, value.inputs[1].shape, [axis], length)
    return value.with_inputs([ops.pad_axis(x, axis, 0, 1), index, source])


def _matmul(axes: Axes, value: Value, a: Value, b: Value) -> Value:
    inner_a = a.rank - (2 if value["transpose_a"] else 1)
    inner_b = b.rank - (1 if value["transpose_b"] else 2)
    true, depth = value.inputs[0].shape, a.shape[inner_a]
    b = fitted(b, with_size((*a.shape[:-2], *b.shape[-2:]), inner_b, depth))
    # Both, as zero times NaN is NaN.
    a = axes.filled(a, true, [inner_a], 0)
    b = axes.filled(b, with_size(b.shape, inner_b, true[inner_a]), [inner_b], 0)
    return value.with_inputs([a, b])


def _image_operator(axes: Axes, value: Value, inputs: Sequence[Value]) -> Value:
    """A convolution or a max pool, in the layout that a trace has."""
    x, *weights = inputs
    true, window = value.inputs[0].shape, dict(value.attrs)
    if counts_in((true[1], window.get("groups"), *(w.shape for w in value.inputs[1:]))):
        raise NotImplementedError("a convolution's channels and kernel cannot depend on values")
    if counts_in((true[2:], window["places"], window["padding"])):
        fill = 0 if weights else -math.inf
        x = _pad(axes, x, true, [(0, 0), (0, 0), *window["padding"]], fill)
        window |= {"places": axes.shape(window["places"]), "padding": ((0, 0), (0, 0))}
        kernel = weights[0].shape[2:] if weights else window["kernel"]
        steps = zip(window["places"], window["stride"], kernel, window["dilation"], strict=True)
        reach = dims.shape_of((n - 1) * step + (k - 1) * gap + 1 for n, step, k, gap in steps)
        x = fitted(x, (*x.shape[:2], *reach))
    return Value(value.op, [x, *weights], **window)
