"""Put transposes off for as long as possible, so that they cancel or vanish into a product.

A convolution's result lies channels last, and is transposed to PyTorch's order. The activation and
normalisation after it work in either order, and the next convolution transposes it back.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import Value
from trainmod.passes.checked import graph_pass

Perm = tuple[int, ...]


@graph_pass()
def sink_transposes(graph: Graph) -> Graph:
    """Move each transpose past the operators after it, and fold one that follows a product."""
    graph = graph.replace(_sink)
    uses = graph.uses()

    def into_product(new: Value, old: Value) -> Value | None:
        match new:
            case Value(prims.TRANSPOSE, [Value(prims.MATMUL, [a, b], flips)]):
                if ops.swaps_last_two(new) and uses[old.inputs[0]] == 1:
                    return ops.matmul(
                        b,
                        a,
                        transpose_a=not flips["transpose_b"],
                        transpose_b=not flips["transpose_a"],
                    )
        return None

    return graph.rewrite(into_product)


def _sink(value: Value) -> Value | None:
    match value:
        case Value(prims.TRANSPOSE, [x], {"perm": perm}):
            return ops.transpose(x, perm)
        case Value(op) if op in prims.ELEMENTWISE or op is prims.CONCAT:
            return _through_elementwise(value)
        case Value(prims.RESHAPE, [Value(prims.TRANSPOSE, [x], {"perm": perm})]):
            return _through_reshape(x, perm, value.shape)
        case Value(_, [Value(prims.TRANSPOSE, [x], {"perm": perm})]):
            moved = _before_transpose(value, x, perm)
            return None if moved is None else ops.transpose(moved, perm)
    return None


def _before_transpose(value: Value, x: Value, perm: Perm) -> Value | None:
    """What `value` does to the transpose of `x`, done to the same axes of `x` itself."""
    if value.op in prims.REDUCTIONS:
        return ops.reduce(value.op, x, (perm[axis] for axis in value["axes"]))
    if value.op is prims.SLICE:
        return ops.slice_(x, perm[value["axis"]], value["start"], value["count"], value["step"])
    if value.op is prims.PAD:
        return ops.pad(x, [value["pads"][axis] for axis in _inverse(perm)], value["value"])
    return None


def _inverse(perm: Perm) -> Perm:
    return tuple(int(axis) for axis in np.argsort(perm))


def _transposed_entries(values: Sequence[Value]) -> int:
    return sum(dims.example_of(dims.numel(x.shape)) for x in values if x.op is prims.TRANSPOSE)


def _is_cache(x: Value, axis: int) -> bool:
    """Whether `x` is an input that grows from nothing, so that its traced size says little."""
    size = x.shape[axis]
    return x.op is prims.INPUT and not dims.is_static(size) and not size.is_positive


def _through_elementwise(value: Value) -> Value | None:
    """Compute `value` in the layout of one input, if no more data is transposed that way."""
    is_concat = value.op is prims.CONCAT
    if is_concat and any(_is_cache(x, value["axis"]) for x in value.inputs):
        return None
    for operand in value.inputs:
        is_broadcast = not is_concat and operand.shape != value.shape
        if operand.op is not prims.TRANSPOSE or is_broadcast:
            continue
        perm = operand["perm"]
        inputs = [ops.transpose(ops.with_rank(x, value.rank), _inverse(perm)) for x in value.inputs]
        if 2 * _transposed_entries(inputs) <= _transposed_entries(value.inputs):
            attrs = {"axis": perm[value["axis"]]} if is_concat else value.attrs
            return ops.transpose(Value(value.op, inputs, **attrs), perm)
    return None


def _through_reshape(source: Value, perm: Perm, shape: dims.Shape) -> Value | None:
    """Reshape `source` before it is transposed, if the merged axes are neighbours in it too."""
    groups = dims.axis_groups(tuple(source.shape[axis] for axis in perm), shape)
    if groups is None:
        return None
    long_axes = [axis for axis, size in enumerate(source.shape) if size != 1]
    placed = []
    for old, new in groups:
        places = [long_axes.index(perm[axis]) for axis in old]
        if places != list(range(places[0], places[0] + len(places))):
            return None
        placed.append((places[0], new))
    moving = iter(axis for _, new in sorted(placed) for axis in new)
    order = tuple(axis if size == 1 else next(moving) for axis, size in enumerate(shape))
    return ops.transpose(ops.reshape(source, (shape[axis] for axis in order)), _inverse(order))
