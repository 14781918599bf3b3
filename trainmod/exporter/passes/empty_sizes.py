"""Keep tensors that are empty at some dynamic sizes away from the kernels that fail on them.

`x[:, 1:]` is empty at length 1. Runtimes move and add such tensors, but their products, reductions
and sorts return errors or abort. So those get one row of zeros instead, which is cut off after.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from trainmod.exporter.ir import dims, ops
from trainmod.exporter.ir.program import Method
from trainmod.exporter.ir.samples import Samples
from trainmod.exporter.ir.value import REDUCTIONS, Value, rewrite
from trainmod.extents import Extent
from trainmod.formats.manifest import MethodManifest

_FRAGILE = REDUCTIONS | {
    *("matmul", "softmax", "log_softmax", "argmax", "topk"),
    *("take", "add_rows", "conv", "max_pool"),
}


def without_empty_operands(method: Method, described: MethodManifest) -> Method:
    parts = method.outputs, method.gradients, method.updates, method.eval_outputs
    roots = [x for part in parts for x in part]
    results = iter(avoid_empty(roots, described.symbols, described.conditions))
    return Method(method.inputs, *(tuple(next(results) for _ in part) for part in parts))


def avoid_empty(
    roots: Sequence[Value], bounds: dims.Bounds, conditions: Sequence[Extent]
) -> list[Value]:
    if not bounds:
        return list(roots)
    samples = Samples(bounds)
    allowed = functools.reduce(np.logical_and, map(samples.of, conditions), np.array([True]))

    @functools.cache
    def missing(size: dims.Dim) -> dims.Dim:
        """1 where `size` is 0, and else 0."""
        if dims.is_static(size) or not (allowed & (samples.of(dims.to_extent(size)) == 0)).any():
            return 0
        return dims.larger(1 - size, 0)

    def rule(value: Value, _: Value) -> Value | None:
        sizes = [size for x in (value, *value.inputs) for size in x.shape]
        if value.op not in _FRAGILE or 0 in sizes or all(missing(size) == 0 for size in sizes):
            return None
        fill = int(value.op == "prod")
        inputs = [ops.pad(x, [(0, missing(n)) for n in x.shape], fill) for x in value.inputs]
        shape = dims.shape_of(size + missing(size) for size in value.shape)
        op = "sum" if value.op == "mean" else value.op
        result = Value(op, inputs, shape, value.dtype, **value.attrs)
        for axis, size in enumerate(value.shape):
            result = ops.slice_(result, axis, 0, size)
        if value.op == "mean":
            return ops.div(result, dims.numel(value.inputs[0].shape[i] for i in value["axes"]))
        return result

    return rewrite(roots, rule)
