"""Take out of each loop what nothing needs, and what is the same at every step."""

from __future__ import annotations

from trainmod.ir import loops, ops
from trainmod.ir.graph import Graph, walk
from trainmod.ir.loops import Body, Values
from trainmod.ir.value import Value
from trainmod.passes.checked import graph_pass
from trainmod.passes.simplify import simplify


@graph_pass()
def prune_loops(graph: Graph) -> Graph:
    """Drop the outputs, state and sequences that no result depends on, and simplify each body."""
    while loops.has_loops(graph):
        size = _size(graph)
        graph = loops.map_bodies(loops.replace_loops(graph, _pruned), _tidy)
        # What a loop no longer reads may have been another's output.
        if _size(graph) >= size:
            break
    return graph


def _tidy(body: Graph) -> Graph:
    return simplify(prune_loops(body))


def _size(graph: Graph) -> int:
    bodies = [x["body"] for x in graph if x.op is loops.SCAN]
    return sum(len(x.parameters) + len(x.graph.results) + len(x.graph.schedule) for x in bodies)


def _pruned(loop: Value, read: set[int]) -> dict[int, Value]:
    body, operands = loop["body"], loop.inputs
    kept, used = _needed(body, read)
    carried = [i for i in kept if i < body.carried]
    stacked = [i for i in kept if i >= body.carried]
    _, sequences, _ = body.split(range(len(operands)))
    # An entry that is the same at every step is no longer one.
    fixed = {i: x for i in sequences if (x := _repeated_entry(operands[i])) is not None}
    scanned = [i for i in sequences if body.parameters[i] in used and i not in fixed]

    def step(state: Values, entries: Values) -> tuple[Values, Values]:
        given = fixed | dict(zip([*carried, *scanned], [*state, *entries], strict=True))
        arguments = {x: given.get(i, operands[i]) for i, x in enumerate(body.parameters)}
        results = loops.substituted(Graph.of(body.graph.results[i] for i in kept), arguments)
        return results[: len(carried)], results[len(carried) :]

    scanned = scanned or [*sequences[:1]]  # a runtime counts the steps by one
    state, inputs = [operands[i] for i in carried], [operands[i] for i in scanned]
    lasts, stacks = loops.scan(step, state, inputs, loop["steps"], reverse=loop["reverse"])
    return dict(zip([*carried, *stacked], [*lasts, *stacks], strict=True))


def _needed(body: Body, read: set[int]) -> tuple[list[int], set[Value]]:
    """The results that those in `read` depend on through the state, and the values of all these."""
    while True:
        used = set(walk(body.graph.results[i] for i in read))
        more = {i for i in range(body.carried) if body.parameters[i] in used} - read
        if not more:
            return sorted(read), used
        read = read | more


def _repeated_entry(sequence: Value) -> Value | None:
    number = sequence.scalar
    return None if number is None else ops.full(sequence.shape[1:], number, sequence.dtype)
