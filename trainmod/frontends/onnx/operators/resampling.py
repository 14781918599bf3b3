"""Resizing and sampling images."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainmod.frontends.onnx.graph import UnsupportedError
from trainmod.frontends.onnx.operators.indexing import along
from trainmod.frontends.onnx.operators.registry import Call, operator
from trainmod.frontends.onnx.values import (
    Size,
    always,
    branch,
)

_GRID_MODES = {"linear": "bilinear", "cubic": "bicubic"}


@dataclass(frozen=True)
class _Axis:
    """One axis of a resize. Its scale is the fraction `up / down`, so that ties are exact."""

    size: Size
    new_size: Size
    up: Size
    down: Size
    start: Fraction = Fraction(0)
    end: Fraction = Fraction(1)

    def positions(self, transformation: str) -> tuple[Tensor, Size]:
        """Where in the input each output lies, as numerators and their denominator."""
        i, n, m, up, down = (
            torch.arange(self.new_size),
            self.size,
            self.new_size,
            self.up,
            self.down,
        )
        match transformation:
            case "half_pixel":
                return (2 * i + 1) * down - up, 2 * up
            case "pytorch_half_pixel":
                return ((2 * i + 1) * down - up) * torch.sym_min(m - 1, 1), 2 * up
            case "half_pixel_symmetric":
                return (2 * i + 1 - m) * down + (n - 1) * up, 2 * up
            case "tf_half_pixel_for_nn":
                return (2 * i + 1) * down, 2 * up
            case "asymmetric":
                return i * down, up
            case "align_corners":
                return i * (n - 1), torch.sym_max(m - 1, 1)
            case "tf_crop_and_resize":
                unit = math.lcm(self.start.denominator, self.end.denominator)
                start, end = int(self.start * unit), int(self.end * unit)
                if branch(m == 1):
                    return i + (start + end) * (n - 1), 2 * unit
                gaps = n * up - down
                return (start * gaps + i * (end - start) * down) * (n - 1), unit * gaps
        raise UnsupportedError(f"it has the coordinate transformation {transformation!r}")


def _fraction(number: Any) -> Fraction:
    """The simple fraction that a float32 stands for."""
    return Fraction(float(number)).limit_denominator(1 << 13)


def _axes(
    x: Tensor, chosen: Sequence[int], scales: Any, sizes: Any, policy: str
) -> dict[int, _Axis]:
    old = [x.shape[axis] for axis in chosen]
    if not sizes:
        ratios = [_fraction(scale).as_integer_ratio() for scale in scales]
        sizes = [n * up // down for n, (up, down) in zip(old, ratios, strict=True)]
    elif policy == "stretch":
        ratios = list(zip(sizes, old, strict=True))
    else:
        wanted = [Fraction(int(new), int(n)) for new, n in zip(sizes, old, strict=True)]
        scale = min(wanted) if policy == "not_larger" else max(wanted)
        ratios = [scale.as_integer_ratio()] * len(old)
        sizes = [math.floor(int(n) * scale + Fraction(1, 2)) for n in old]
    rows = zip(chosen, old, sizes, ratios, strict=True)
    return {axis: _Axis(n, new, *ratio) for axis, n, new, ratio in rows}


def _floor(top: Tensor, bottom: Size) -> Tensor:
    return torch.div(top, bottom, rounding_mode="floor")


def _nearest(top: Tensor, bottom: Size, rounding: str) -> Tensor:
    return _floor(
        {
            "floor": 2 * top,
            "ceil": 2 * top + 2 * bottom - 1,
            "round_prefer_ceil": 2 * top + bottom,
            "round_prefer_floor": 2 * top + bottom - 1,
        }[rounding],
        2 * bottom,
    )


def _cubic(distance: Tensor, a: float) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((distance - 5) * distance + 8) * distance * a - 4 * a
    return torch.where(distance <= 1, near, torch.where(distance < 2, far, 0.0))


@operator("Resize", "Upsample", numbers=["roi", "scales", "sizes"])
def resize(
    x: Tensor,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    call: Call,
) -> Tensor:
    transformation = coordinate_transformation_mode
    if call.node.opset < 11:  # the scales are the second input, and there are no options
        scales, transformation, nearest_mode = roi or scales, "asymmetric", "floor"
    crops = transformation == "tf_crop_and_resize"
    chosen = _axes(x, axes or range(x.ndim), scales, sizes, keep_aspect_ratio_policy)
    result, outside = x, []
    for number, (axis, along_it) in enumerate(chosen.items()):
        if crops:
            start, end = map(_fraction, roi[number :: len(chosen)])
            along_it = replace(along_it, start=start, end=end)
        elif always(along_it.up == along_it.down):
            continue
        top, bottom = along_it.positions(transformation)
        last = along_it.size - 1
        if crops:
            outside.append(along((top < 0) | (top > last * bottom), axis, x.ndim))
        if mode == "nearest":
            result = result.index_select(axis, _nearest(top, bottom, nearest_mode).clamp(0, last))
            continue
        # With antialiasing, the filter widens as the image shrinks.
        stretch = max(int(along_it.down) / int(along_it.up), 1) if antialias else 1
        reach = math.ceil((2 if mode == "cubic" else 1) * stretch)
        taps = _floor(top, bottom) + torch.arange(1 - reach, reach + 1)[:, None]
        distance = (taps * bottom - top).abs() / bottom / stretch
        weights = (
            _cubic(distance, cubic_coeff_a) if mode == "cubic" else (1 - distance).clamp(min=0)
        )
        if exclude_outside:
            weights = weights * ((taps >= 0) & (taps <= last))
        if exclude_outside or antialias:
            weights = weights / weights.sum(0)
        terms = [
            result.index_select(axis, tap) * along(weight, axis, x.ndim)
            for tap, weight in zip(taps.clamp(0, last), weights, strict=True)
        ]
        result = functools.reduce(torch.add, terms)
    for is_outside in outside:
        result = torch.where(is_outside, extrapolation_value, result)
    return result.to(x.dtype)


@operator("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    if x.ndim not in (4, 5) or (x.ndim == 5 and "cubic" in mode):
        raise UnsupportedError(f"it samples {x.ndim - 2} axes in the mode {mode!r}")
    return F.grid_sample(x, grid, _GRID_MODES.get(mode, mode), padding_mode, bool(align_corners))
