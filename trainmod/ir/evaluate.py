"""Running a graph in NumPy. It folds constants, and is what the lowerings are tested against."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from trainmod.arrays import Array
from trainmod.ir import dims
from trainmod.ir import primitives as prims
from trainmod.ir.graph import walk
from trainmod.ir.value import Value


def evaluate(
    roots: Sequence[Value],
    feeds: Mapping[str, Array] | None = None,
    sizes: Mapping[str, int] | None = None,
) -> list[Array]:
    """`roots`, given the inputs and state by name and the symbols' sizes."""
    arrays: dict[Value, Array] = {}
    for value in walk(roots):
        if value.op in (prims.INPUT, prims.STATE):
            arrays[value] = (feeds or {})[value["name"]]
        else:
            arrays[value] = apply(value, [arrays[x] for x in value.inputs], sizes or {})
    return [arrays[root] for root in roots]


def apply(value: Value, inputs: Sequence[Array], sizes: Mapping[str, int]) -> Array:
    """One primitive on these inputs."""
    if value.op.evaluate is None:
        raise NotImplementedError(f"{value.op} has no value at export")
    attrs = dims.with_sizes(value.attrs, lambda size: dims.substitute(size, sizes))
    with np.errstate(all="ignore"):
        return np.asarray(value.op.evaluate(*inputs, **attrs)).astype(value.dtype, copy=False)
