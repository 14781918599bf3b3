"""Making, copying, viewing, cutting and joining tensors."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from trainmod.frontends.torch.operators.rules.pointwise import rounded_to
from trainmod.frontends.torch.operators.rules.registry import Result, rule
from trainmod.ir import dims, ops
from trainmod.ir.dims import Dim
from trainmod.ir.ops import Operand
from trainmod.ir.value import FLOAT, Value


def _register_fill(fill: int, *names: str) -> None:
    rule(*names)(lambda out, *_: ops.full(out.shape, fill, out.dtype))


_register_fill(0, "zeros", "zeros_like", "new_zeros", "zero")
_register_fill(0, "empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided")
_register_fill(0, "empty_permuted")
_register_fill(1, "ones", "ones_like", "new_ones")


@rule("full", "full_like", "fill", "copy")
def full(out: Result, _: object, fill: Operand, *__: object) -> Value:
    return ops.full(out.shape, fill, out.dtype)


@rule("new_full")
def new_full(out: Result, _: Value, __: object, fill: Operand, *___: object) -> Value:
    return ops.full(out.shape, fill, out.dtype)


@rule("scalar_tensor")
def scalar_tensor(out: Result, fill: Operand, *_: object) -> Value:
    return ops.as_value(fill, out.dtype)


@rule("arange")
def arange(out: Result, *args: Any) -> Value:
    numbers = args[:-4]  # then come dtype, layout, device and pin_memory
    start = numbers[0] if len(numbers) > 1 else 0
    step = numbers[2] if len(numbers) > 2 else 1
    return ops.arange(out.shape[0]) * step + start


@rule(
    "alias",
    "detach",
    "clone",
    "lift_fresh",
    "lift_fresh_copy",
    "_conj",
    "prims::view_of",
)
def same(out: Result, x: Value, *_: object) -> Value:
    return x


@rule("_to_copy")
def convert(out: Result, x: Value, dtype: torch.dtype | None, *_: object) -> Value:
    """Every float is held as float32, but a cast to a narrower one still rounds."""
    if dtype is not None and dtype.is_floating_point and dtype.itemsize == 1:
        raise NotImplementedError(f"{dtype} is not supported")
    if x.dtype != FLOAT or dtype not in (torch.float16, torch.complex32, torch.bfloat16):
        return x
    return rounded_to(x, 8 if dtype == torch.bfloat16 else 11)


@rule("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "view_copy")
@rule("prims::reshape", "prims::split_dim", "prims::collapse_view", "prims::squeeze")
def reshape(out: Result, x: Value, target: object = None, *_: object) -> Value:
    if isinstance(target, torch.dtype) and x.dtype != out.dtype:
        raise NotImplementedError("it reads one type's bytes as another's")
    return ops.reshape(x, out.shape)


@rule("expand")
def expand(out: Result, x: Value, *_: object) -> Value:
    return ops.expand(x, out.shape)


@rule("prims::broadcast_in_dim")
def broadcast_in_dim(out: Result, x: Value, _: object, axes: list[int]) -> Value:
    sizes = dict(zip(axes, x.shape, strict=True))
    return ops.expand(ops.reshape(x, (sizes.get(i, 1) for i in range(len(out.shape)))), out.shape)


@rule("repeat")
def repeat(out: Result, x: Value, counts: list[Dim]) -> Value:
    x = ops.with_rank(x, len(counts))
    for axis, count in enumerate(counts):
        if count != 1:
            before, size, after = dims.numel(x.shape[:axis]), x.shape[axis], x.shape[axis + 1 :]
            block = ops.reshape(x, (before, 1, size * dims.numel(after)))
            block = ops.expand(block, (before, count, block.shape[2]))
            x = ops.reshape(block, (*x.shape[:axis], size * count, *after))
    return x


@rule("permute", "prims::transpose")
def permute(out: Result, x: Value, order: list[int]) -> Value:
    return ops.transpose(x, order)


@rule("transpose", "t")
def transpose(out: Result, x: Value, a: int = 0, b: int = -1) -> Value:
    order = list(range(x.rank))
    if order:
        order[a], order[b] = order[b], order[a]
    return ops.transpose(x, order)


def start_of(index: Dim | None, size: Dim) -> Dim:
    """A Python index or slice start, counted from the front."""
    if index is None:
        return 0
    if dims.is_negative(index):
        return dims.larger(size + index, 0)
    return index


@rule("slice")
def slice_(out: Result, x: Value, axis: int, start: Dim, end: Dim, step: int) -> Value:
    count = out.shape[axis]
    return ops.slice_(x, axis, 0 if count == 0 else start_of(start, x.shape[axis]), count, step)


@rule("select")
def select(out: Result, x: Value, axis: int, index: Dim) -> Value:
    return ops.reshape(ops.slice_(x, axis, start_of(index, x.shape[axis]), 1), out.shape)


@rule("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
def split(outs: list[Result], x: Value, _: object, axis: int) -> list[Value]:
    parts, start = [], 0
    for out in outs:
        parts.append(ops.slice_(x, axis, start, out.shape[axis]))
        start += out.shape[axis]
    return parts


@rule("unbind")
def unbind(outs: list[Result], x: Value, axis: int) -> list[Value]:
    return [select(out, x, axis, i) for i, out in enumerate(outs)]


@rule("slice_backward")
def slice_backward(
    out: Result, gradient: Value, _: object, axis: int, start: Dim, end: Dim, step: int
) -> Value:
    axis %= gradient.rank
    count, size = gradient.shape[axis], out.shape[axis]
    if count == 0:
        return ops.full(out.shape, 0, out.dtype)
    start = start_of(start, size)
    if step != 1:
        head, tail = gradient.shape[:axis], gradient.shape[axis + 1 :]
        spread = ops.reshape(gradient, (*head, count, 1, *tail))
        spread = ops.pad_axis(spread, axis + 1, before=0, after=step - 1)
        spread = ops.reshape(spread, (*head, count * step, *tail))
        gradient = ops.slice_(spread, axis, 0, dims.smaller(count * step, size - start))
    return ops.pad_axis(gradient, axis, start, size - start - gradient.shape[axis])


@rule("select_backward")
def select_backward(out: Result, gradient: Value, _: object, axis: int, index: Dim) -> Value:
    shape = list(out.shape)
    shape[axis] = 1
    return slice_backward(out, ops.reshape(gradient, shape), None, axis, index, None, 1)


@rule("cat")
def cat(out: Result, xs: list[Value], axis: int) -> Value:
    # An empty vector may be joined to a tensor of any rank.
    xs = [ops.cast(x, out.dtype) for x in xs if x.rank == len(out.shape)]
    return ops.concat(xs, axis)


@rule("stack")
def stack(out: Result, xs: list[Value], axis: int) -> Value:
    shape = list(out.shape)
    shape[axis] = 1
    return cat(out, [ops.reshape(x, shape) for x in xs], axis)


@rule("constant_pad_nd")
def constant_pad(out: Result, x: Value, amounts: list[Dim], fill: float) -> Value:
    pads = [(amounts[i], amounts[i + 1]) for i in reversed(range(0, len(amounts), 2))]
    pads = [(0, 0)] * (x.rank - len(pads)) + pads
    for axis, (before, after) in enumerate(pads):
        cut_before, cut_after = dims.cut_by(before), dims.cut_by(after)
        if cut_before != 0 or cut_after != 0:
            x = ops.pad_axis(x, axis, before + cut_before, after + cut_after, fill)
            x = ops.slice_(x, axis, cut_before, out.shape[axis])
            pads[axis] = (0, 0)
    return ops.pad(x, pads, fill)


def _diagonal_places(rows: Dim, columns: Dim, offset: Dim) -> Value:
    """Where a diagonal's entries lie in a flattened matrix."""
    top, left = (-offset, 0) if dims.is_negative(offset) else (0, offset)
    count = dims.larger(dims.smaller(rows - top, columns - left), 0)
    return ops.arange(count) * (columns + 1) + (top * columns + left)


def _with_last(rank: int, *axes: int) -> list[int]:
    last = [axis % rank for axis in axes]
    return [axis for axis in range(rank) if axis not in last] + last


@rule("diagonal")
def diagonal(out: Result, x: Value, offset: Dim, *axes: int) -> Value:
    x = ops.transpose(x, _with_last(x.rank, *axes))
    flat = ops.reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]))
    return ops.take(flat, _diagonal_places(x.shape[-2], x.shape[-1], offset), -1)


@rule("diagonal_backward")
def diagonal_backward(out: Result, gradient: Value, _: object, offset: Dim, *axes: int) -> Value:
    order = _with_last(len(out.shape), *axes)
    *outer, rows, columns = (out.shape[axis] for axis in order)
    places = ops.expand(_diagonal_places(rows, columns, offset), gradient.shape)
    flat = ops.scatter(ops.full((*outer, rows * columns), 0.0), places, gradient, -1, add=False)
    return ops.transpose(ops.reshape(flat, (*outer, rows, columns)), np.argsort(order))


def reverse(x: Value, axis: int) -> Value:
    size = x.shape[axis]
    return x if size in (0, 1) else ops.take(x, size - 1 - ops.arange(size), axis)


@rule("flip", "prims::rev")
def flip(out: Result, x: Value, axes: list[int]) -> Value:
    for axis in axes if x.rank else ():
        x = reverse(x, axis)
    return x


@rule("roll")
def roll(out: Result, x: Value, shifts: list[Dim], axes: list[int]) -> Any:
    """PyTorch's decomposition divides by the axis's length, which may be 0 at some sizes."""
    if not axes or dims.is_static(*x.shape):
        return NotImplemented
    for shift, axis in zip(shifts, axes, strict=True):
        size = x.shape[axis]
        start = dims.remainder(-shift, dims.larger(size, 1))
        tail, head = ops.slice_(x, axis, start, size - start), ops.slice_(x, axis, 0, start)
        x = ops.concat([tail, head], axis)
    return x


def _register_triangle(name: str, positions: Any) -> None:
    @rule(name)
    def indices(out: Result, rows: Dim, columns: Dim, offset: Dim, *_: object) -> Value:
        return ops.constant(np.stack(positions(rows, offset, columns)), out.dtype)


_register_triangle("triu_indices", np.triu_indices)
_register_triangle("tril_indices", np.tril_indices)
