"""Compute at export what never changes, without storing a frozen weight twice or wider."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from trainmod.arrays import Array
from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.evaluate import apply
from trainmod.ir.graph import Graph
from trainmod.ir.loops import SCAN
from trainmod.ir.value import Value
from trainmod.passes.checked import graph_pass, has_no_twins

# A copy of this many bytes does not matter.
_SMALL = 1 << 14
# The most entries of a table made from nothing, such as a mask or a convolution's indices.
_LARGEST_TABLE = 1 << 20


@graph_pass(requires=[has_no_twins])
def fold_constants(graph: Graph) -> Graph:
    """Replace what is computed from constants alone by its value.

    `graph` must join every graph that shares the constants.
    """
    uses = graph.uses()
    known: dict[Value, Array] = {}
    weights: set[Value] = set()

    def rule(new: Value, old: Value) -> Value | None:
        if old.op is prims.CONSTANT:
            known[old] = old["array"]
            if old["is_weight"] or (old["name"] and _counts_as_weight(old)):
                weights.add(old)
            return None
        if not old.inputs or not all(x in known for x in old.inputs) or not _is_static(old):
            return None
        if old.op is SCAN:  # it is not one array
            return None
        sources = [x for x in old.inputs if x in weights]
        if not _is_worth_storing(old, sources, uses):
            return None
        array = known[old] = apply(old, [known[x] for x in old.inputs], {})
        if old.op is prims.EXPAND:
            return None
        if array.size > 1 and not sources and (array == array.flat[0]).all():
            return ops.full(old.shape, ops.constant(array.flat[0]), old.dtype)
        if sources and _counts_as_weight(old):
            weights.add(old)
        array = np.asarray(array, order="C")
        return Value(prims.CONSTANT, array=array, name=None, is_weight=old in weights)

    return graph.rewrite(rule)


def _is_worth_storing(value: Value, weights: Sequence[Value], uses: Mapping[Value, int]) -> bool:
    """Whether folding `value`, which reads these `weights`, leaves the file about as small."""
    if not weights:
        largest_input = max(math.prod(x.shape) for x in value.inputs)
        return bool(math.prod(value.shape) <= max(_LARGEST_TABLE, largest_input))
    is_no_larger = _bytes(value) <= sum(map(_bytes, weights))
    replaces_them = all(uses[x] == 1 for x in weights)
    return is_no_larger and (replaces_them or _bytes(value) <= _SMALL)


def _bytes(value: Value) -> int:
    return int(math.prod(value.shape)) * value.dtype.itemsize


def _counts_as_weight(value: Value) -> bool:
    is_quantised = value.dtype.kind in "iu" and value.dtype.itemsize < 8
    return is_quantised or _bytes(value) > _SMALL


def _is_static(value: Value) -> bool:
    return not dims.symbols_in((value.shape, tuple(value.attrs.values())))
