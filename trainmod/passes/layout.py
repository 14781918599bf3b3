"""Put transposes off for as long as possible, so that they cancel or vanish into a product.

A convolution's result lies channels last, and is transposed to PyTorch's order. The activation and
normalisation after it work in either order, and the next convolution transposes it back.
"""

from __future__ import annotations

import numpy as np

from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import Value
from trainmod.passes.checked import graph_pass

Perm = tuple[int, ...]


def axis_groups(old: dims.Shape, new: dims.Shape) -> list[tuple[list[int], list[int]]] | None:
    """Which axes of `old` a reshape turns into which of `new`. Axes of size 1 are left out."""
    olds, news = ([axis for axis, size in enumerate(s) if size != 1] for s in (old, new))
    groups = []
    while olds and news:
        a, b = [olds.pop(0)], [news.pop(0)]
        while (have := dims.numel(old[i] for i in a)) != (want := dims.numel(new[i] for i in b)):
            group, rest = (a, olds) if dims.example_of(have) < dims.example_of(want) else (b, news)
            if not rest:
                return None
            group.append(rest.pop(0))
        groups.append((a, b))
    return None if olds or news else groups


@graph_pass()
def sink_transposes(graph: Graph) -> Graph:
    graph = graph.replace(lambda new: _sink(new))
    uses = graph.uses()

    def into_product(new: Value, old: Value) -> Value | None:
        match new:
            case Value(prims.TRANSPOSE, [Value(prims.MATMUL, [a, b], flips)]):
                if swaps_last_two(new) and uses[old.inputs[0]] == 1:
                    return ops.matmul(b, a, not flips["transpose_b"], not flips["transpose_a"])
        return None

    return graph.rewrite(into_product)


def swaps_last_two(value: Value) -> bool:
    last = value.rank - 1
    return value.op is prims.TRANSPOSE and value["perm"] == (*range(last - 1), last, last - 1)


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


def _through_elementwise(value: Value) -> Value | None:
    """In the layout of one input, if no more data is transposed that way than now."""

    def transposed(inputs: list[Value] | tuple[Value, ...]) -> int:
        return sum(dims.example_of(dims.numel(x.shape)) for x in inputs if x.op is prims.TRANSPOSE)

    for leader in value.inputs:
        if leader.op is not prims.TRANSPOSE or (
            value.op is not prims.CONCAT and leader.shape != value.shape
        ):
            continue
        perm = leader["perm"]
        inputs = [ops.transpose(ops.with_rank(x, value.rank), _inverse(perm)) for x in value.inputs]
        if 2 * transposed(inputs) > transposed(value.inputs):
            continue
        attrs = {"axis": perm[value["axis"]]} if value.op is prims.CONCAT else value.attrs
        return ops.transpose(Value(value.op, inputs, **attrs), perm)
    return None


def _through_reshape(source: Value, perm: Perm, shape: dims.Shape) -> Value | None:
    """Possible when the axes that are merged are neighbours in `source` too."""
    groups = axis_groups(tuple(source.shape[axis] for axis in perm), shape)
    if groups is None:
        return None
    rank_of = {axis: i for i, axis in enumerate(a for a, n in enumerate(source.shape) if n != 1)}
    placed = []
    for old, new in groups:
        places = [rank_of[perm[axis]] for axis in old]
        if places != list(range(places[0], places[0] + len(places))):
            return None
        placed.append((places[0], new))
    moving = iter(axis for _, new in sorted(placed) for axis in new)
    order = tuple(axis if size == 1 else next(moving) for axis, size in enumerate(shape))
    return ops.transpose(ops.reshape(source, (shape[axis] for axis in order)), _inverse(order))
