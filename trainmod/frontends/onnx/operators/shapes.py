"""Sizes, new tensors, and the operators that rearrange a tensor."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from onnx import TensorProto, helper
from torch import Tensor

from trainmod.arrays import Array
from trainmod.frontends.onnx.graph import UnsupportedError
from trainmod.frontends.onnx.operators.registry import Call, operator
from trainmod.frontends.onnx.values import (
    Known,
    Size,
    always,
    branch,
    listed,
    single,
)

# Exporters write "to the end" as a huge number.
_FAR = 2**31 - 1


@operator("Shape", raw=["x"])
def shape_of(x: Any, *, start: int = 0, end: int | None = None) -> Known:
    sizes = list(x.shape)[start:end]
    return Known.of(sizes, [len(sizes)], torch.int64)


@operator("Size", raw=["x"])
def size_of(x: Any) -> Known:
    return Known.of([math.prod(x.shape)], [], torch.int64)


@operator("Identity", raw=["x"], moves=["x"])
def identity(x: Any) -> Any:
    return x


@operator("ConstantOfShape", numbers=["shape"])
def constant_of_shape(shape: Any, *, value: Array | None = None, call: Call) -> Tensor:
    if value is None:
        return torch.zeros(listed(shape), dtype=call.dtype(TensorProto.FLOAT))
    dtype = call.dtype(helper.np_dtype_to_tensor_dtype(value.dtype))
    return torch.full(listed(shape), value.item(), dtype=dtype)


@operator("EyeLike", raw=["x"])
def eye_like(x: Any, *, dtype: int | None = None, k: int = 0, call: Call) -> Tensor:
    rows, columns = map(torch.arange, x.shape)
    return (rows[:, None] + k == columns).to(x.dtype if dtype is None else call.dtype(dtype))


@operator("Range", raw=["start"], numbers=["limit", "delta"], fixed=["start"])
def arange(start: Any, limit: Any, delta: Any) -> Tensor:
    first, limit, delta = single(start.tolist()), single(limit), single(delta)
    if start.dtype.is_floating_point:
        count = math.ceil((limit - first) / delta)
    else:
        count = (
            (limit - first + delta - 1) // delta
            if branch(delta > 0)
            else (first - limit - delta - 1) // -delta
        )
    steps = torch.arange(count if always(count >= 0) else torch.sym_max(count, 0))
    return (steps * delta + first).to(start.dtype)


@operator("Reshape", moves=["x"], numbers=["shape"])
def reshape(x: Tensor, shape: Any, *, allowzero: int = 0) -> Tensor:
    sizes = listed(shape)
    if not allowzero:
        sizes = [x.shape[i] if always(size == 0) else size for i, size in enumerate(sizes)]
    return x.reshape(sizes)


@operator("Flatten", moves=["x"])
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze", moves=["x"], numbers=["axes"])
def squeeze(x: Tensor, axes: Any = None) -> Tensor:
    if axes is None:
        return x.squeeze()
    dropped = {axis % x.ndim for axis in listed(axes)}
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in dropped])


@operator("Unsqueeze", moves=["x"], numbers=["axes"])
def unsqueeze(x: Tensor, axes: Any) -> Tensor:
    rank = x.ndim + len(listed(axes))
    for axis in sorted(axis % rank for axis in listed(axes)):
        x = x.unsqueeze(axis)
    return x


@operator("Transpose", moves=["x"])
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x.permute(list(reversed(range(x.ndim))) if perm is None else perm)


@operator("Expand", moves=["x"], numbers=["shape"])
def expand(x: Tensor, shape: Any) -> Tensor:
    rank = max(x.ndim, len(listed(shape)))
    old, new = ([1] * (rank - len(sizes)) + list(sizes) for sizes in (x.shape, listed(shape)))
    return x.expand([_broadcast(a, b) for a, b in zip(old, new, strict=True)])


def _broadcast(old: Size, new: Size) -> Size:
    if always(old == 1):
        return new
    if always(new == 1) or always(old == new):
        return old
    return new if branch(old == new) or branch(old == 1) else old if branch(new == 1) else new


@operator("Tile", moves=["x"], numbers=["repeats"])
def tile(x: Tensor, repeats: Any) -> Tensor:
    return x.repeat(listed(repeats))


@operator("Concat", moves=["xs"])
def concat(*xs: Tensor, axis: int) -> Tensor:
    return torch.cat(xs, axis)


@operator("Split", moves=["x"], numbers=["split"])
def split_into(
    x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int = 0, call: Call
) -> tuple[Tensor, ...]:
    if not split:
        count = num_outputs or len(call.node.outputs)
        each = (x.shape[axis] + count - 1) // count
        return tuple(part(x, axis, i * each, (i + 1) * each) for i in range(count))
    return tuple(x.split_with_sizes(split, axis))


def part(x: Tensor, axis: int, start: Size, end: Size, step: int = 1) -> Tensor:
    """A Python slice along one axis."""
    return x[(*[slice(None)] * (axis % x.ndim), slice(start, end, step))]


@operator("Slice", moves=["x"], numbers=["starts", "ends", "axes", "steps"])
def slice_of(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        if step < 0:
            # The entry at i is at -1 - i once the axis is flipped. A start is clamped to it.
            start = start if always(start >= -1) else torch.sym_max(start, -x.shape[axis])
            x, start, end, step = x.flip(axis), -1 - start, -1 - end, -step
        start = 0 if always(start <= -_FAR) else start
        x = part(x, axis, start, None if always(end >= _FAR) else end, step)
    return x


@operator("Pad", numbers=["pads", "axes"], settings=["value"])
def pad(
    x: Tensor, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant"
) -> Tensor:
    axes = range(x.ndim) if axes is None else [axis % x.ndim for axis in axes]
    amounts = {axis: (pads[i], pads[i + len(axes)]) for i, axis in enumerate(axes)}
    if mode != "constant":
        for axis, (before, after) in amounts.items():
            x = _pad_from_itself(x, axis, before, after, mode)
        return x
    flat = [amount for axis in reversed(range(x.ndim)) for amount in amounts.get(axis, (0, 0))]
    if any(always(n < 0) for n in flat) and any(always(n > 0) for n in flat):
        # A cut may reach into the other side's padding.
        x = pad(x, [torch.sym_max(n, 0) for n in pads], value, axes)
        return F.pad(x, [torch.sym_min(n, 0) for n in flat])
    if not isinstance(value, Tensor):
        return F.pad(x, flat, value=value or 0)
    if always(value.numel() == 0):
        return F.pad(x, flat)
    is_inside = F.pad(torch.ones_like(x, dtype=torch.bool), flat)
    return torch.where(is_inside, F.pad(x, flat), value.reshape(()))


def _pad_from_itself(x: Tensor, axis: int, before: Size, after: Size, mode: str) -> Tensor:
    if always(before == 0) and always(after == 0):
        return x
    # What negative amounts cut off is not there to be repeated.
    if branch(before < 0):
        x, before = part(x, axis, -before, None), 0
    if branch(after < 0):
        x, after = part(x, axis, 0, after), 0
    size = x.shape[axis]
    index = torch.arange(before + size + after) - before
    if mode == "edge":
        index = index.clamp(0, size - 1)
    elif mode == "wrap":
        index = index % size
    elif mode == "reflect":
        index = size - 1 - (index % torch.sym_max(2 * size - 2, 1) - (size - 1)).abs()
    else:
        raise UnsupportedError(f"it has the mode {mode!r}")
    return x.index_select(axis, index)


@operator("Trilu", numbers=["k"])
def trilu(x: Tensor, k: Any = None, *, upper: int = 1) -> Tensor:
    offsets = torch.arange(x.shape[-1]) - torch.arange(x.shape[-2])[:, None]
    diagonal = 0 if k is None else single(k)
    is_kept = offsets >= diagonal if upper else offsets <= diagonal
    return torch.where(is_kept, x, x.new_zeros(()))


@operator("DepthToSpace", moves=["x"])
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


@operator("SpaceToDepth", moves=["x"])
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    x = F.pixel_unshuffle(x, blocksize)
    return x.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2) if mode == "DCR" else x
