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
    margins: list[dims.Dim] = []
    for value in walk(roots):
        margins += value.shape
        if value.op is prims.SLICE:
            axis, start = value["axis"], value["start"]
            end = start + (value.shape[axis] - 1) * value["step"] + 1
            margins += (start, value.inputs[0].shape[axis] - end)
        elif value.op is prims.PAD:
            margins += (size for pair in value["pads"] for size in pair)
        elif value.op is prims.TOPK:
            margins.append(value.inputs[0].shape[-1] - value.shape[-1])
        elif value.op in (prims.AMAX, prims.AMIN):
            margins += (value.inputs[0].shape[axis] - 1 for axis in value["axes"])
        elif value.op is prims.ARGMAX:
            margins.append(value.inputs[0].shape[value["axis"]] - 1)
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
