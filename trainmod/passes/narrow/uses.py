"""How a graph reads each tensor that it computes from constants alone."""

from __future__ import annotations

import enum
from collections import defaultdict

from trainmod.ir import ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph, walk
from trainmod.ir.value import Value

_MOVES = (prims.RESHAPE, prims.TRANSPOSE, prims.SLICE, prims.EXPAND)


class Use(enum.Enum):
    # In a product that sums along the tensor's last axis, as a linear layer does; or the other.
    ALONG_ROWS = enum.auto()
    DOWN_COLUMNS = enum.auto()
    LOOKUP = enum.auto()
    KERNEL = enum.auto()


def find_uses(graph: Graph, varying: set[Value]) -> dict[Value, list[Use]]:
    """Each value's uses, directly or after it is moved, in the order that they run."""
    found: defaultdict[Value, list[Use]] = defaultdict(list)
    for value in graph:
        match value:
            case Value(prims.MATMUL, [a, b]):
                for x, is_last in ((a, not value["transpose_a"]), (b, value["transpose_b"])):
                    while x not in varying:
                        found[x].append(Use.ALONG_ROWS if is_last else Use.DOWN_COLUMNS)
                        if x.op not in _MOVES:
                            break
                        x, is_last = x.inputs[0], is_last != ops.swaps_last_two(x)
            case Value(prims.TAKE, [x, index], {"axis": 0}) if index in varying:
                while x not in varying:
                    found[x].append(Use.LOOKUP)
                    if x.op not in _MOVES:
                        break
                    x = x.inputs[0]
            case Value(prims.CONV, [_, weight, *_]) if weight not in varying:
                for x in walk([weight]):
                    found[x].append(Use.KERNEL)
    return found
