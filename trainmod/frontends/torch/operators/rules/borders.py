"""Padding with an image's own entries, and laying its windows out."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from trainmod.frontends.torch.operators.rules.convolution import windows_of
from trainmod.frontends.torch.operators.rules.registry import Result, rule
from trainmod.frontends.torch.operators.rules.shapes import reverse
from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.dims import Dim
from trainmod.ir.primitive import with_size
from trainmod.ir.value import Value
from trainmod.ir.windows import Windows, fold, from_rows, to_rows, unfold, with_spare_window


def _sides(amounts: list[Dim], rank: int) -> Iterator[tuple[int, Dim, Dim, Dim, Dim]]:
    """Each padded axis, what is added before and after it, and what is cut off there."""
    for i in range(len(amounts) // 2):
        pair = amounts[2 * i : 2 * i + 2]
        cuts = [-size if dims.is_negative(size) else 0 for size in pair]
        yield rank - 1 - i, pair[0] + cuts[0], pair[1] + cuts[1], cuts[0], cuts[1]


def _register_padding(kind: str, reflects: bool) -> None:
    @rule(*(f"{kind}_pad{rank}d" for rank in (1, 2, 3)))
    def pad(out: Result, x: Value, amounts: list[Dim]) -> Value:
        for axis, before, after, cut, _ in _sides(amounts, x.rank):
            size = x.shape[axis]
            if reflects:
                ends = ops.slice_(x, axis, 1, before), ops.slice_(x, axis, size - 1 - after, after)
                first, last = (reverse(end, axis) for end in ends)
            else:
                first = ops.expand(ops.slice_(x, axis, 0, 1), with_size(x.shape, axis, before))
                last = ops.expand(ops.slice_(x, axis, size - 1, 1), with_size(x.shape, axis, after))
            x = ops.slice_(ops.concat([first, x, last], axis), axis, cut, out.shape[axis])
        return x

    @rule(*(f"{kind}_pad{rank}d_backward" for rank in (1, 2, 3)))
    def pad_backward(out: Result, gradient: Value, x: Value, amounts: list[Dim]) -> Value:
        for axis, before, after, *cuts in _sides(amounts, x.rank):
            size, whole = x.shape[axis], ops.pad_axis(gradient, axis, *cuts)
            gradient = ops.slice_(whole, axis, before, size)
            for start, count in ((0, before), (before + size, after)):
                if count == 0:
                    continue
                border = ops.slice_(whole, axis, start, count)
                border = (
                    reverse(border, axis) if reflects else ops.reduce(prims.SUM, border, [axis])
                )
                edge = 1 if reflects else 0  # a reflection skips the edge itself
                rest = size - border.shape[axis] - edge
                margins = (edge, rest) if start == 0 else (rest, edge)
                gradient = gradient + ops.pad_axis(border, axis, *margins)
        return gradient


_register_padding("reflection", reflects=True)
_register_padding("replication", reflects=False)


def _image_windows(
    image: dims.Shape, kernel: Any, dilation: Any, padding: Any, stride: Any
) -> Windows:
    w = windows_of(image, image, kernel, stride, padding, dilation)
    places = tuple(
        dims.floor_div(size + 2 * p - d * (k - 1) - 1, s) + 1
        for size, k, s, p, d in zip(image, w.kernel, w.stride, w.padding, w.dilation, strict=True)
    )
    return windows_of(image, places, kernel, stride, padding, dilation)


@rule("im2col")
def im2col(out: Result, x: Value, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Value:
    x = ops.with_rank(x, 4)
    patches = unfold(to_rows(x), _image_windows(x.shape[2:], kernel, dilation, padding, stride))
    return ops.reshape(ops.transpose(patches, (0, 3, 2, 1)), out.shape)


@rule("col2im")
def col2im(
    out: Result, columns: Value, _: object, kernel: Any, dilation: Any, padding: Any, stride: Any
) -> Value:
    shape = out.shape if len(out.shape) == 4 else (1, *out.shape)
    windows = _image_windows(shape[2:], kernel, dilation, padding, stride)
    patches = ops.reshape(columns, (*shape[:2], windows.taps, windows.count))
    patches = with_spare_window(ops.transpose(patches, (0, 3, 2, 1)), windows)
    return ops.reshape(from_rows(fold(patches, windows), shape), out.shape)


@rule("unfold")
def sliding_view(out: Result, x: Value, axis: int, size: Dim, step: Dim) -> Value:
    if x.rank == 0:
        return ops.expand(x, out.shape)
    axis %= x.rank
    starts = ops.along(ops.arange(out.shape[axis]) * step, 0, 2)
    return ops.move_axis(ops.take(x, starts + ops.arange(size), axis), axis + 1, -1)


@rule("unfold_backward")
def sliding_view_backward(
    out: Result, gradient: Value, _: object, axis: int, size: int, step: int
) -> Value:
    if 0 in gradient.shape:
        return ops.full(out.shape, 0.0)
    if not out.shape:
        return ops.reshape(gradient, ())
    axis %= len(out.shape)
    windows = Windows((out.shape[axis],), (gradient.shape[axis],), (size,), (step,), (0,), (1,))
    before, after = dims.numel(out.shape[:axis]), dims.numel(out.shape[axis + 1 :])
    patches = ops.reshape(gradient, (before, windows.count, after, size))
    patches = with_spare_window(ops.transpose(patches, (0, 1, 3, 2)), windows)
    return ops.reshape(fold(patches, windows), out.shape)
