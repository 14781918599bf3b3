"""Frozen matrices that products read where they lie in the file, with no packed copy.

XNNPACK otherwise keeps such a copy for each method, and for each way that a matrix is multiplied.
"""

from __future__ import annotations

from trainmod.io.blob import SMALL
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import Value
from trainmod.passes.checked import graph_pass

# The bytes of a step's frozen matrices. Packed copies save about a tenth of its products' time,
# and past this size that is not worth three times the memory.
PACK_UP_TO = 256 << 20


def is_too_large_to_pack(graph: Graph) -> bool:
    operands = [x for value in graph if value.op is prims.MATMUL for x in value.inputs]
    sizes = {id(x["array"]): x["array"].nbytes for x in operands if _is_large_constant(x)}
    return sum(sizes.values()) > PACK_UP_TO


@graph_pass()
def unpacked(graph: Graph) -> Graph:
    """Hide each large constant matrix behind a view, which a product reads as any other tensor."""

    def rule(value: Value) -> Value | None:
        if value.op is not prims.MATMUL:
            return None
        inputs = [
            Value(prims.RESHAPE, [x], shape=x.shape) if _is_large_constant(x) else x
            for x in value.inputs
        ]
        return value.with_inputs(inputs)

    return graph.replace(rule)


def is_unpacked(x: Value) -> bool:
    """Whether `x` is a matrix that `unpacked` has hidden."""
    return x.op is prims.RESHAPE and x.rank == 2 and _is_large_constant(x.inputs[0])


def _is_large_constant(x: Value) -> bool:
    return x.op is prims.CONSTANT and x["array"].nbytes > SMALL
