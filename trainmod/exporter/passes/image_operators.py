"""Convolutions and max pools: the runtime's own kernels where frozen, products where trained."""

from __future__ import annotations

import numpy as np

from trainmod.exporter.ir import convolution, ops, pooling
from trainmod.exporter.ir.value import Value, count_uses, rewrite, walk
from trainmod.exporter.ir.windows import Windows


def _dependents(roots: list[Value], *leaves: str) -> set[Value]:
    found: set[Value] = set()
    for value in walk(roots):
        if value.op in leaves or any(x in found for x in value.inputs):
            found.add(value)
    return found


def absorb_scale_and_shift(roots: list[Value]) -> list[Value]:
    """Move a bias, or a frozen BatchNorm, into the frozen convolution before it."""
    uses, varying = count_uses(roots), _dependents(roots, "input", "state", "size", "arange")
    frozen: set[Value] = set()

    def rule(new: Value, old: Value) -> Value | None:
        if old.op == "conv" and old.inputs[1] not in varying:
            frozen.add(old)
        if old.op not in ("add", "mul") or old.inputs[0] not in frozen or uses[old.inputs[0]] > 1:
            return None
        conv, vector = new.inputs
        if old.inputs[1] in varying or vector.shape != (1, conv.shape[1], 1, 1):
            return None
        frozen.add(old)
        (x, weight, *bias), vector = conv.inputs, ops.reshape(vector, (-1,))
        if old.op == "add":
            return conv.with_inputs([x, weight, ops.add(bias[0], vector) if bias else vector])
        weight = ops.mul(weight, ops.along(vector, 0, 4))
        return conv.with_inputs([x, weight, *(ops.mul(b, vector) for b in bias)])

    return rewrite(roots, rule)


def prefer_channels_last(roots: list[Value]) -> list[Value]:
    def rule(new: Value, _: Value) -> Value | None:
        if new.op not in ("conv", "max_pool"):
            return None
        inputs = [ops.move_axis(x, 1, -1) if x.rank == 4 else x for x in new.inputs]
        shape = (new.shape[0], *new.shape[2:], new.shape[1])
        moved = Value(new.op, inputs, shape, new.dtype, **new.attrs | {"channels_last": True})
        return ops.move_axis(moved, -1, 1)

    return rewrite(roots, rule)


def expand_image_operators(roots: list[Value]) -> list[Value]:
    """A runtime packs a convolution's weight once, so it would never see an update.

    Expanded, the forward pass also shares its windows with the backward pass.
    """
    trained = _dependents(roots, "state")

    def rule(new: Value, old: Value) -> Value | None:
        if new.op == "conv":
            weights = [_as_constant(x) for x in new.inputs[1:]]
            is_frozen = all(x.op == "constant" for x in weights)
            return new.with_inputs([new.inputs[0], *weights]) if is_frozen else _expand(new)
        if new.op == "max_pool_gradient":
            return pooling.maximum_gradient(new.inputs[0], new.inputs[1], new["windows"])
        return _expand(new) if new.op == "max_pool" and old in trained else None

    return rewrite(roots, rule)


def _as_constant(x: Value) -> Value:
    """A tensor of one repeated number, such as a new bias, is held as that number."""
    fill = ops.scalar_of(x)
    return x if fill is None else ops.constant(np.full(x.shape, fill, x.dtype))


def _expand(value: Value) -> Value:
    last = value["channels_last"]
    x, *weights = (ops.move_axis(v, -1, 1) if last and v.rank == 4 else v for v in value.inputs)
    windows = Windows(
        x.shape[2:],
        value.shape[1:3] if last else value.shape[2:],
        weights[0].shape[2:] if weights else value["kernel"],
        value["stride"],
        tuple(before for before, _ in value["padding"]),
        value["dilation"],
    )
    if weights:
        y = convolution.forward(x, weights[0], windows, value["groups"])
        y = ops.add(y, ops.along(weights[1], 1, 4)) if weights[1:] else y
    else:
        y = pooling.maximum(x, windows)
    return ops.move_axis(y, 1, -1) if last else y
