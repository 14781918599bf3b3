"""What a graph needs of its dynamic sizes for every slice and shape in it to exist.

The trace leaves no condition where torch only skipped a shortcut, such as for an empty tensor.
"""

from __future__ import annotations

from collections.abc import Sequence

from trainmod.extents import Extent
from trainmod.ir import dims
from trainmod.ir import primitives as prims
from trainmod.ir.graph import walk
from trainmod.ir.samples import Samples
from trainmod.ir.value import Value


def size_conditions(roots: Sequence[Value], bounds: dims.Bounds) -> list[Extent]:
    """List the conditions that `bounds` do not already ensure."""
    margins = [margin for value in walk(roots) for margin in (*value.shape, *_margins(value))]
    samples = Samples(bounds)
    conditions: list[Extent] = []
    for margin in dict.fromkeys(dims.shape_of(margins)):
        if dims.is_static(margin):
            continue
        shortfall = samples.greatest(-margin)
        if shortfall is None or shortfall > 0:
            constant, rest = margin.as_coeff_Add()
            conditions.append(("<=", -int(constant), dims.to_extent(rest)))
    return conditions


def _margins(value: Value) -> list[dims.Dim]:
    """The sizes that must not be negative for `value` to exist, besides its shape."""
    match value:
        case Value(prims.SLICE, [x], {"axis": axis, "start": start, "count": count, "step": step}):
            end = start + (count - 1) * step + 1
            return [start, x.shape[axis] - end]
        case Value(prims.PAD, _, {"pads": pads}):
            return [size for pair in pads for size in pair]
        case Value(prims.TOPK, [x], {"count": count}):
            return [x.shape[-1] - count]
        case Value(prims.AMAX | prims.AMIN, [x], {"axes": axes}):
            return [x.shape[axis] - 1 for axis in axes]
        case Value(prims.ARGMAX, [x], {"axis": axis}):
            return [x.shape[axis] - 1]
    return []
