"""Write out the steps of the loops that are quicker so."""

from __future__ import annotations

from trainmod.ir import dims, loops, ops
from trainmod.ir.graph import Graph
from trainmod.ir.value import Value
from trainmod.passes.checked import graph_pass

_MOST_STEPS = 3


@graph_pass()
def unroll_loops(graph: Graph, most_steps: int = _MOST_STEPS) -> Graph:
    """Unroll each loop whose number of steps is fixed, and at most `most_steps`."""

    def rule(loop: Value, _: set[int]) -> dict[int, Value]:
        is_short = dims.is_static(loop["steps"]) and loop["steps"] <= most_steps
        return dict(enumerate(unrolled(loop))) if is_short else {}

    return loops.replace_loops(graph, rule)


def unrolled(loop: Value) -> list[Value]:
    """The results of a scan with a fixed number of steps, computed without it."""
    body, steps = loop["body"], loop["steps"]
    state, sequences, shared = body.split(loop.inputs)
    outputs = {}
    for step in reversed(range(steps)) if loop["reverse"] else range(steps):
        entries = [ops.reshape(ops.slice_(x, 0, step, 1), x.shape[1:]) for x in sequences]
        state, outputs[step] = body.call([*state, *entries, *shared])
    stacks = zip(*(outputs[step] for step in range(steps)), strict=True)
    return [*state, *(ops.concat([ops.with_rank(x, x.rank + 1) for x in xs], 0) for xs in stacks)]
