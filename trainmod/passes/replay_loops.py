"""Have a backward loop run each step of its forward loop again, in place of reading its outputs.

The forward loop then keeps only the state that each step starts from. Where a step is a block of
`block_loops`, that is a small share of what it kept before.
"""

from __future__ import annotations

from trainmod.ir import loops
from trainmod.ir.graph import Graph
from trainmod.ir.loops import Values
from trainmod.ir.value import Value
from trainmod.passes.checked import graph_pass
from trainmod.passes.prune_loops import prune_loops


@graph_pass()
def replay_loops(graph: Graph) -> Graph:
    """Recompute the sequences that only a loop in the other direction reads."""
    links = _links(graph)
    if not links:
        return graph
    sources = {source for source, _ in links.values()}
    # For each forward loop, its new operands and the state before each of its steps.
    kept: dict[Value, tuple[Value, Values]] = {}
    results: dict[Value, Values] = {}

    def rule(new: Value, old: Value) -> Value | None:
        if old in sources:
            results[old], states = _keeping_states(new)
            kept[old] = new, states
        elif old in links:
            source, outputs = links[old]
            results[old] = _replaying(new, *kept[source], outputs)
        elif old.op is loops.RESULT and old.inputs[0] in results:
            return results[old.inputs[0]][old["index"]]
        return None

    return prune_loops(graph.rewrite(rule))


def _links(graph: Graph) -> dict[Value, tuple[Value, dict[int, int]]]:
    """For each backward loop, its forward loop, and which result of that each operand is."""
    uses, links = graph.uses(), {}
    for loop in graph:
        if loop.op is not loops.SCAN:
            continue
        found: dict[Value, dict[int, int]] = {}
        for position in loop["body"].split(range(len(loop.inputs)))[1]:
            x = loop.inputs[position]
            if x.op is loops.RESULT and uses[x] == loop.inputs.count(x):
                source = x.inputs[0]
                is_stack = x["index"] >= source["body"].carried
                if is_stack and source["reverse"] != loop["reverse"] and source not in links:
                    found.setdefault(source, {})[position] = x["index"]
        if found:
            source, outputs = max(found.items(), key=lambda item: len(item[1]))
            # One output, such as a layer's for the next, is no larger than the state.
            if len(outputs) > 1 or _is_nested(source):
                links[loop] = source, outputs
    return links


def _is_nested(loop: Value) -> bool:
    return loops.has_loops(loop["body"].graph)


def _keeping_states(loop: Value) -> tuple[Values, Values]:
    """The results of `loop`, and the state before each step."""
    body = loop["body"]
    first, sequences, shared = body.split(loop.inputs)

    def step(state: Values, entries: Values) -> tuple[Values, Values]:
        following, outputs = body.call([*state, *entries, *shared])
        return following, [*state, *outputs]

    last, stacks = loops.scan(step, first, sequences, loop["steps"], reverse=loop["reverse"])
    return [*last, *stacks[body.carried :]], stacks[: body.carried]


def _replaying(loop: Value, source: Value, states: Values, outputs: dict[int, int]) -> Values:
    """The results of `loop`, with each operand in `outputs` computed from `source`'s `states`."""
    body, forward = loop["body"], source["body"]
    first, sequences, shared = body.split(loop.inputs)
    _, inputs, weights = forward.split(source.inputs)

    def step(state: Values, entries: Values) -> tuple[Values, Values]:
        _, again = forward.call([*entries[len(sequences) :], *weights])
        arguments = [*state, *entries[: len(sequences)], *shared]
        for position, index in outputs.items():
            arguments[position] = again[index - forward.carried]
        return body.call(arguments)

    scanned = [*sequences, *states, *inputs]
    last, stacks = loops.scan(step, first, scanned, loop["steps"], reverse=loop["reverse"])
    return [*last, *stacks]
