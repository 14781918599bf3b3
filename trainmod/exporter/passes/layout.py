"""Put transposes off for as long as possible, so that they cancel or vanish into a product.

A convolution's result lies channels last, and is transposed to PyTorch's order. The activation and
normalisation after it work in either order, and the next convolution transposes it back.
"""

from __future__ import annotations

import numpy as np

from trainmod.exporter.ir import dims, ops
from trainmod.exporter.ir.value import ELEMENTWISE, REDUCTIONS, Value, count_uses, rewrite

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


def sink_transposes(roots: list[Value]) -> list[Value]:
    roots = rewrite(roots, lambda new, _: _sink(new))
    uses = count_uses(roots)

    def into_product(new: Value, old: Value) -> Value | None:
        if old.op != "transpose" or old.inputs[0].op != "matmul" or uses[old.inputs[0]] > 1:
            return None
        if old["perm"][:-2] != tuple(range(old.rank - 2)) or new.inputs[0].op != "matmul":
            return None
        product = new.inputs[0]
        a, b = product.inputs
        return ops.matmul(b, a, not product["transpose_b"], not product["transpose_a"])

    return rewrite(roots, into_product)


def _sink(value: Value) -> Value | None:
    if value.op == "transpose":
        return ops.transpose(value.inputs[0], value["perm"])
    if value.op in ELEMENTWISE or value.op == "concat":
        return _through_elementwise(value)
    if not value.inputs or value.inputs[0].op != "transpose":
        return None
    source, perm = value.inputs[0].inputs[0], value.inputs[0]["perm"]
    if value.op == "reshape":
        return _through_reshape(source, perm, value.shape)
    if value.op in REDUCTIONS:
        moved = ops.reduce(value.op, source, (perm[axis] for axis in value["axes"]))
    elif value.op == "slice":
        axis = value["axis"]
        moved = ops.slice_(source, perm[axis], value["start"], value.shape[axis], value["step"])
    elif value.op == "pad":
        moved = ops.pad(source, [value["pads"][axis] for axis in _inverse(perm)], value["value"])
    else:
        return None
    return ops.transpose(moved, perm)


def _inverse(perm: Perm) -> Perm:
    return tuple(int(axis) for axis in np.argsort(perm))


def _through_elementwise(value: Value) -> Value | None:
    """In the layout of one input, if no more data is transposed that way than now."""

    def transposed(inputs: list[Value] | tuple[Value, ...]) -> int:
        return sum(dims.example_of(dims.numel(x.shape)) for x in inputs if x.op == "transpose")

    for leader in value.inputs:
        if leader.op != "transpose" or (value.op != "concat" and leader.shape != value.shape):
            continue
        perm = leader["perm"]
        inputs = [ops.transpose(ops.with_rank(x, value.rank), _inverse(perm)) for x in value.inputs]
        if 2 * transposed(inputs) > transposed(value.inputs):
            continue
        attrs = {"axis": perm[value["axis"]]} if value.op == "concat" else value.attrs
        shape = tuple(value.shape[axis] for axis in _inverse(perm))
        return ops.transpose(Value(value.op, inputs, shape, value.dtype, **attrs), perm)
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
