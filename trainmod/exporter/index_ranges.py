"""Which inputs are used as indices, so that a bad label or token id can be named in an error."""

from __future__ import annotations

from collections.abc import Sequence

from trainmod.exporter.ir import dims, ops
from trainmod.exporter.ir.value import INT, Value, walk
from trainmod.formats.manifest import IndexRange


def index_ranges(training: Sequence[Value], evaluations: Sequence[Value]) -> tuple[IndexRange, ...]:
    """A range is `whole` only if every call that takes the input checks all of it."""
    ranges = _ranges(training)
    for output in evaluations:
        taken = {value["name"] for value in walk([output]) if value.op == "input"}
        checked = _ranges([output])
        ranges = [
            r
            if r in checked or r.input not in taken
            else IndexRange(r.input, r.size, r.ignored, False)
            for r in ranges
        ]
    return tuple(dict.fromkeys(ranges))


def _ranges(roots: Sequence[Value]) -> list[IndexRange]:
    checks = (v for v in walk(roots) if v.op == "check" and dims.is_static(v["size"]))
    return [found for check in checks if (found := _source(check)) is not None]


def _source(check: Value) -> IndexRange | None:
    value, ignored, whole = check.inputs[0], None, True
    while value.op != "input":
        if value.op == "where" and value.inputs[0].op == "eq":
            labels, marker = value.inputs[0].inputs
            ignored = ops.scalar_of(marker)
            if (
                labels is not value.inputs[2]
                or ignored is None
                or ops.scalar_of(value.inputs[1]) != 0
            ):
                return None
            value = labels
            continue
        if value.op in ("slice", "take"):
            whole = False
        elif value.op not in ("reshape", "transpose", "expand", "pad") and (
            value.op != "cast" or value.dtype != INT or value.inputs[0].dtype.kind not in "iu"
        ):
            return None
        value = value.inputs[0]
    return IndexRange(value["name"], check["size"], ignored, whole)
