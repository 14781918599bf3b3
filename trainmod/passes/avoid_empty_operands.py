"""Keep tensors that are empty at some dynamic sizes away from the kernels that fail on them.

`x[:, 1:]` is empty at length 1. Runtimes move and add such tensors, but their products, reductions
and sorts return errors or abort. So those get one row of zeros instead, which is cut off after.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from trainmod.extents import Extent
from trainmod.ir import dims, loops, ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.samples import Samples
from trainmod.ir.value import Value
from trainmod.passes.checked import graph_pass, has_no_placeholders

_FAIL_WHEN_EMPTY = prims.REDUCTIONS | {
    prims.MATMUL,
    prims.SOFTMAX,
    prims.LOG_SOFTMAX,
    prims.ARGMAX,
    prims.TOPK,
    prims.TAKE,
    prims.ADD_ROWS,
    prims.CONV,
    prims.MAX_POOL,
}


@graph_pass(requires=[has_no_placeholders])
def avoid_empty_operands(graph: Graph, bounds: dims.Bounds, conditions: Sequence[Extent]) -> Graph:
    """Pad each operand that may be empty to one entry, and slice the result back.

    `bounds` and `conditions` say which sizes a batch may have.
    """
    if not bounds:
        return graph
    samples = Samples(bounds)
    allowed = functools.reduce(np.logical_and, map(samples.of, conditions), np.array([True]))

    @functools.cache
    def missing(size: dims.Dim) -> dims.Dim:
        """1 where `size` is 0, and else 0."""
        if dims.is_static(size) or not (allowed & (samples.of(dims.to_extent(size)) == 0)).any():
            return 0
        return dims.larger(1 - size, 0)

    def rule(value: Value) -> Value | None:
        sizes = [size for x in (value, *value.inputs) for size in x.shape]
        if (
            value.op not in _FAIL_WHEN_EMPTY
            or 0 in sizes
            or all(missing(size) == 0 for size in sizes)
        ):
            return None
        fill = 1 if value.op is prims.PROD else 0
        inputs = [ops.pad(x, [(0, missing(n)) for n in x.shape], fill) for x in value.inputs]
        grown = {name: size for name, size in value.attrs.items() if name in ("count", "places")}
        attrs = value.attrs | dims.with_sizes(grown, lambda size: size + missing(size))
        result = Value(prims.SUM if value.op is prims.MEAN else value.op, inputs, **attrs)
        for axis, size in enumerate(value.shape):
            result = ops.slice_(result, axis, 0, size)
        if value.op is prims.MEAN:
            return result / dims.numel(value.inputs[0].shape[i] for i in value["axes"])
        return result

    def rewritten(graph: Graph) -> Graph:
        return loops.map_bodies(graph, rewritten).replace(rule)

    return rewritten(graph)
