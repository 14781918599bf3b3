"""Which branches on values may have two working ways: those that test a number of entries."""

from __future__ import annotations

from trainmod.ir import primitives as prims
from trainmod.ir.value import BOOL, FLOAT, Value

_PASS_ON = prims.ELEMENTWISE | prims.REDUCTIONS | {prims.RESHAPE, prims.SLICE, prims.CONCAT}


def is_of_counts(root: Value) -> bool:
    """Whether `root` is computed from counts alone, as `mask.any()` and `len(rows) > 1` are."""
    pending, seen = [root], {root}
    while pending:
        match value := pending.pop():
            case Value(prims.CAST, [x]) if x.dtype == BOOL:
                continue
            case Value(prims.SUM) if value.dtype != FLOAT:
                continue
            case Value(prims.SIZE | prims.CONSTANT):
                continue
            case Value(op) if op not in _PASS_ON:
                return False
        pending += [x for x in value.inputs if x not in seen]
        seen.update(value.inputs)
    return True
