"""Running a graph in NumPy. It folds constants, and is what the lowerings are tested against."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trainmod.arrays import Array
from trainmod.ir import dims, loops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph, walk
from trainmod.ir.prefix import PREFIX
from trainmod.ir.value import Value


def evaluate(
    roots: Sequence[Value],
    feeds: Mapping[str, Array] | None = None,
    sizes: Mapping[str, int] | None = None,
) -> list[Array]:
    """`roots`, given the inputs and state by name and the symbols' sizes."""
    values = walk(roots)
    given = {x: (feeds or {})[x["name"]] for x in values if x.op in (prims.INPUT, prims.STATE)}
    return _run(Graph(tuple(roots), tuple(values)), given, sizes or {})


def _run(graph: Graph, given: Mapping[Value, Array], sizes: Mapping[str, int]) -> list[Array]:
    arrays: dict[Value, Any] = dict(given)
    for value in graph:
        if value.op is PREFIX:
            sizes = {**sizes, value["length"].name: int(arrays[value.inputs[1]])}
        if value not in arrays:
            run = _scan if value.op is loops.SCAN else apply
            arrays[value] = run(value, [arrays[x] for x in value.inputs], sizes)
    return [arrays[x] for x in graph.results]


def _scan(loop: Value, inputs: Sequence[Array], sizes: Mapping[str, int]) -> list[Array]:
    """All the results of a loop."""
    body, steps = loop["body"], dims.substitute(loop["steps"], sizes)
    state, sequences, shared = body.split(inputs)
    stacks = [
        np.empty([dims.substitute(size, sizes) for size in shape], dtype)
        for shape, dtype in body.result_types(steps)[body.carried :]
    ]
    for step in reversed(range(steps)) if loop["reverse"] else range(steps):
        arguments = [*state, *(x[step, ...] for x in sequences), *shared]
        results = _run(body.graph, dict(zip(body.parameters, arguments, strict=True)), sizes)
        state = results[: body.carried]
        for stack, output in zip(stacks, results[body.carried :], strict=True):
            stack[step] = output
    return [*state, *stacks]


def apply(value: Value, inputs: Sequence[Array], sizes: Mapping[str, int]) -> Array:
    """One primitive on these inputs."""
    if value.op.evaluate is None:
        raise NotImplementedError(f"{value.op} has no value at export")
    attrs = dims.with_sizes(value.attrs, lambda size: dims.substitute(size, sizes))
    with np.errstate(all="ignore"):
        return np.asarray(value.op.evaluate(*inputs, **attrs)).astype(value.dtype, copy=False)
