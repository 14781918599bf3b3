"""Which inputs are used as indices, so that a bad label or token id can be named in an error."""

from __future__ import annotations

from collections.abc import Sequence

from trainmod.ir import dims
from trainmod.ir import primitives as prims
from trainmod.ir.graph import walk
from trainmod.ir.value import INT, Value
from trainmod.module.manifest import IndexRange


def index_ranges(training: Sequence[Value], evaluations: Sequence[Value]) -> tuple[IndexRange, ...]:
    """A range is `whole` only if every call that takes the input checks all of it."""
    ranges = _ranges(training)
    for output in evaluations:
        taken = {value["name"] for value in walk([output]) if value.op is prims.INPUT}
        checked = _ranges([output])
        ranges = [
            r
            if r in checked or r.input not in taken
            else IndexRange(r.input, r.size, r.ignored, False)
            for r in ranges
        ]
    return tuple(dict.fromkeys(ranges))


def _ranges(roots: Sequence[Value]) -> list[IndexRange]:
    checks = (v for v in walk(roots) if v.op is prims.CHECK and dims.is_static(v["size"]))
    return [found for check in checks if (found := _source(check)) is not None]


def _source(check: Value) -> IndexRange | None:
    value, ignored, whole = check.inputs[0], None, True
    while value.op is not prims.INPUT:
        if value.op is prims.WHERE and value.inputs[0].op is prims.EQ:
            labels, marker = value.inputs[0].inputs
            ignored = marker.scalar
            if labels is not value.inputs[2] or ignored is None or value.inputs[1].scalar != 0:
                return None
            value = labels
            continue
        if value.op in (prims.SLICE, prims.TAKE):
            whole = False
        elif value.op not in (prims.RESHAPE, prims.TRANSPOSE, prims.EXPAND, prims.PAD) and (
            value.op is not prims.CAST
            or value.dtype != INT
            or value.inputs[0].dtype.kind not in "iu"
        ):
            return None
        value = value.inputs[0]
    return IndexRange(value["name"], check["size"], ignored, whole)
