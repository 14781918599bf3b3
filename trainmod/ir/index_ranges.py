"""Which inputs are used as indices, so that a bad label or token id can be named in an error."""

from __future__ import annotations

from collections.abc import Sequence

from trainmod.ir import dims
from trainmod.ir import primitives as prims
from trainmod.ir.graph import walk
from trainmod.ir.value import INT, Value
from trainmod.module.manifest import IndexRange


def index_ranges(training: Sequence[Value], evaluations: Sequence[Value]) -> tuple[IndexRange, ...]:
    """Find the range that each index input must lie in.

    A range is `whole` only if every call that takes the input checks all of it.
    """
    ranges = _ranges(training)
    for output in evaluations:
        taken = {value["name"] for value in walk([output]) if value.op is prims.INPUT}
        checked = _ranges([output])
        for position, found in enumerate(ranges):
            if found.input in taken and found not in checked:
                ranges[position] = IndexRange(found.input, found.size, found.ignored, whole=False)
    return tuple(dict.fromkeys(ranges))


def _ranges(roots: Sequence[Value]) -> list[IndexRange]:
    checks = (v for v in walk(roots) if v.op is prims.CHECK and dims.is_static(v["size"]))
    return [found for check in checks if (found := _source(check)) is not None]


def _source(check: Value) -> IndexRange | None:
    """Follow a checked index back to the input that holds it, if there is one."""
    value, ignored, whole = check.inputs[0], None, True
    while value.op is not prims.INPUT:
        match value:
            case Value(prims.WHERE, [Value(prims.EQ, [x, marker]), Value(scalar=0), kept]):
                if x is not kept or marker.scalar is None:
                    return None
                value, ignored = x, marker.scalar
            case Value(prims.SLICE | prims.TAKE, [x, *_]):
                value, whole = x, False
            case Value(prims.RESHAPE | prims.TRANSPOSE | prims.EXPAND | prims.PAD, [x]):
                value = x
            case Value(prims.CAST, [x]) if value.dtype == INT and x.dtype.kind in "iu":
                value = x
            case _:
                return None
    return IndexRange(value["name"], check["size"], ignored, whole)
