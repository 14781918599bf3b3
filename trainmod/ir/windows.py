"""Sliding windows in any number of dimensions, as gathers of whole rows of channels.

With channels last, a pixel is one contiguous row. Laying windows out (im2col) is then one gather
of rows, and so is its transpose, which adds the windows back up. Neither needs a scatter.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.value import INT, Value


class Sources(NamedTuple):
    """What each window reads."""

    # [windows, taps]: the pixel under each tap, or one past the last pixel for padding.
    pixel: Value
    reads_padding: bool


class Readers(NamedTuple):
    """The window and the tap that read each pixel, as [pixels, most readers of one]."""

    window: Value
    tap: Value
    used: Value
    # Whether any entry of `used` may be false.
    has_gaps: bool


@dataclass(frozen=True)
class Windows:
    """Where windows lie in an image. `padding` is the amount before it, and the rest is implied."""

    image: dims.Shape
    places: dims.Shape
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: dims.Shape
    dilation: tuple[int, ...]

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def count(self) -> dims.Dim:
        return dims.numel(self.places)

    @property
    def is_pointwise(self) -> bool:
        return (
            self.taps == 1
            and self.image == self.places
            and not any(self.padding)
            and max(self.stride) == 1
        )

    def overhang(self) -> dims.Shape:
        """How far the last window reaches past each axis's end; negative if it stops short."""
        overhangs = []
        for axis, size in enumerate(self.image):
            last_start = (self.places[axis] - 1) * self.stride[axis] - self.padding[axis]
            span = (self.kernel[axis] - 1) * self.dilation[axis] + 1
            overhangs.append(last_start + span - size)
        return dims.shape_of(overhangs)

    def _grid(self, axis: int, outer: dims.Dim, inner: dims.Dim) -> tuple[Value, Value]:
        rank = len(self.image)
        return (
            ops.along(ops.arange(outer), axis, 2 * rank),
            ops.along(ops.arange(inner), rank + axis, 2 * rank),
        )

    def sources(self) -> Sources:
        """Find the pixel under each tap of each window."""
        pixel, inside = ops.constant(0, INT), ops.constant(True)
        for axis, size in enumerate(self.image):
            place, tap = self._grid(axis, self.places[axis], self.kernel[axis])
            at = place * self.stride[axis] + tap * self.dilation[axis] - self.padding[axis]
            inside = inside & ((at >= 0) & (at < size))
            pixel = pixel * size + at
        padded = any(self.padding) or any(not dims.is_static(n) or n > 0 for n in self.overhang())
        pixel = ops.where(inside, pixel, dims.numel(self.image)) if padded else pixel
        return Sources(ops.reshape(pixel, (self.count, self.taps)), padded)

    def readers(self) -> Readers:
        """Find the taps that read each pixel: the inverse of `sources`."""
        window, tap, used = ops.constant(0, INT), ops.constant(0, INT), ops.constant(True)
        for axis, size in enumerate(self.image):
            stride, dilation, kernel = self.stride[axis], self.dilation[axis], self.kernel[axis]
            # The taps that reach one pixel are `period` apart.
            common = math.gcd(stride, dilation)
            period = stride // common
            pixel, turn = self._grid(axis, size, dims.ceil_div(kernel, period))
            at = pixel + self.padding[axis]
            first = _modulo(ops.trunc_div(at, common) * pow(dilation // common, -1, period), period)
            this_tap = first + turn * period
            start = at - this_tap * dilation
            place = ops.trunc_div(start, stride)
            used = used & (this_tap < kernel) & (start >= 0)
            used = used & ops.eq(place * stride, start) & (place < self.places[axis])
            window = window * self.places[axis] + place
            tap = tap * kernel + this_tap
        tiles = self.kernel == self.stride and max(self.dilation) == 1
        gaps = not tiles or any(not dims.is_static(n) or n < 0 for n in self.overhang())
        shape = (dims.numel(self.image), dims.numel(used.shape[len(self.image) :]))
        window, tap, used = (
            ops.reshape(ops.expand(v, used.shape), shape) for v in (window, tap, used)
        )
        return Readers(window, tap, used, gaps)


def _modulo(x: Value, n: int) -> Value:
    return x - ops.trunc_div(x, n) * n


def to_rows(x: Value) -> Value:
    """[batch, channels, *image] as [batch, pixels, channels]."""
    return ops.reshape(ops.move_axis(x, 1, -1), (x.shape[0], dims.numel(x.shape[2:]), x.shape[1]))


def from_rows(rows: Value, shape: dims.Shape) -> Value:
    """Undo `to_rows`, to give a tensor of `shape`."""
    return ops.move_axis(ops.reshape(rows, (shape[0], *shape[2:], shape[1])), -1, 1)


def as_one_image(x: Value) -> Value:
    """[batch, channels, *image] as [1, batch * channels, *image], whose rows are far longer."""
    return ops.reshape(x, (1, x.shape[0] * x.shape[1], *x.shape[2:]))


def to_pixels(x: Value) -> Value:
    """[batch, channels, *image] as [1, pixels, batch * channels]."""
    moved = ops.transpose(x, (*range(2, x.rank), 0, 1))
    return ops.reshape(moved, (1, dims.numel(x.shape[2:]), x.shape[0] * x.shape[1]))


def from_pixels(rows: Value, shape: dims.Shape) -> Value:
    """Undo `to_pixels`, to give a tensor of `shape`."""
    rank = len(shape) - 2
    return ops.transpose(ops.reshape(rows, (*shape[2:], *shape[:2])), (-2, -1, *range(rank)))


def before_elementwise(x: Value) -> Value:
    """What `x` comes of by element-wise steps, and so will lie as. Each follows its first image."""
    while x.op in prims.ELEMENTWISE:
        whole = [operand for operand in x.inputs if operand.shape == x.shape]
        if not whole:
            break
        x = whole[0]
    return x


def lies_by_pixel(x: Value) -> bool:
    """Whether `x` will lie as `to_pixels` has it, once the transposes have cancelled."""
    source = before_elementwise(x)
    return source.op is prims.TRANSPOSE and source["perm"] == (2, 3, 0, 1)


def to_planes(x: Value) -> Value:
    """[batch, channels, *image] as [channels, pixels, batch]."""
    return ops.reshape(ops.move_axis(x, 0, -1), (x.shape[1], dims.numel(x.shape[2:]), x.shape[0]))


def from_planes(planes: Value, shape: dims.Shape) -> Value:
    """Undo `to_planes`, to give a tensor of `shape`."""
    return ops.move_axis(ops.reshape(planes, (*shape[1:], shape[0])), -1, 0)


def unfold(rows: Value, windows: Windows, fill: float = 0.0, *, taps_first: bool = False) -> Value:
    """[batch, pixels, channels] to [batch, windows, taps, channels].

    With `taps_first`, it is to [batch, taps, windows, channels].
    """
    if windows.is_pointwise and not taps_first:
        return ops.reshape(rows, (*rows.shape[:2], 1, rows.shape[2]))
    index, reads_padding = windows.sources()
    if reads_padding:
        rows = _with_spare_row(rows, fill)
    return ops.take(rows, ops.transpose(index, (1, 0)) if taps_first else index, 1)


def unfold_planes(x: Value, windows: Windows) -> Value:
    """[batch, channels, *image] to [taps * channels, batch * windows], by copying whole lines.

    For an image of a few channels, whose pixels are too short to gather one by one.
    """
    pads = [
        (a, dims.larger(b, 0)) for a, b in zip(windows.padding, windows.overhang(), strict=True)
    ]
    x = ops.pad(ops.move_axis(x, 1, 0), [(0, 0), (0, 0), *pads])
    for i in reversed(range(len(pads))):
        starts = (tap * windows.dilation[i] for tap in range(windows.kernel[i]))
        x = ops.concat(
            [ops.slice_(x, 2 + i, n, windows.places[i], windows.stride[i]) for n in starts], 0
        )
    return ops.reshape(x, (x.shape[0], dims.numel(x.shape[1:])))


def unfold_taps(rows: Value, windows: Windows, fill: float = 0.0) -> list[Value]:
    """`unfold`, as one [batch, windows, channels] for each tap."""
    index, reads_padding = windows.sources()
    if reads_padding:
        rows = _with_spare_row(rows, fill)
    columns = (ops.reshape(ops.slice_(index, 1, tap, 1), (-1,)) for tap in range(windows.taps))
    return [ops.take(rows, column, 1) for column in columns]


def _with_spare_row(rows: Value, fill: float) -> Value:
    return ops.pad_axis(rows, axis=1, before=0, after=1, value=fill)


def with_spare_window(rows: Value, windows: Windows) -> Value:
    """Add the window of zeros that `fold` reads in gaps. That is cheapest before the taps exist."""
    if windows.is_pointwise or not windows.readers().has_gaps:
        return rows
    return _with_spare_row(rows, 0)


def fold(patches: Value, windows: Windows, *, taps_first: bool = False) -> Value:
    """The transpose of `unfold`, for patches made from `with_spare_window`'s rows.

    With `taps_first`, they are [batch, taps, windows, channels].
    """
    batch, channels = patches.shape[0], patches.shape[3]
    flat = ops.reshape(patches, (batch, patches.shape[1] * patches.shape[2], channels))
    if windows.is_pointwise:
        return flat
    window, tap, used, gaps = windows.readers()
    if gaps:
        window, tap = ops.where(used, window, windows.count), ops.where(used, tap, 0)
    window_stride, tap_stride = (1, patches.shape[2]) if taps_first else (windows.taps, 1)
    index = window * window_stride + tap * tap_stride
    total = ops.reduce(prims.SUM, ops.take(flat, ops.transpose(index, (1, 0)), 1), [1])
    return ops.reshape(total, (batch, index.shape[0], channels))
