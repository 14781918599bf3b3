"""Keep a loop from stacking every step for one at its end, as `output[:, -1]` would have it.

The gradient of such a step is a sequence of zeros but for one entry, which need not be made either.
"""

from __future__ import annotations

from trainmod.ir import loops, ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import Value
from trainmod.passes.checked import graph_pass
from trainmod.passes.prune_loops import prune_loops


@graph_pass()
def read_loop_ends(graph: Graph) -> Graph:
    """Take a last output from the last state, and add a lone first entry to the first state."""

    def rule(value: Value) -> Value | None:
        match value:
            case Value(prims.SLICE, [Value(loops.RESULT) as stack], {"axis": 0, "count": 1}):
                return _last_output(value, stack)
            case Value(loops.SCAN):
                return _with_first_entries(value)
        return None

    return prune_loops(graph.replace(rule)) if loops.has_loops(graph) else graph


def _last_output(part: Value, stack: Value) -> Value | None:
    loop, index = stack.inputs[0], stack["index"]
    body, last = loop["body"], 0 if loop["reverse"] else loop["steps"] - 1
    state, output = body.graph.results[: body.carried], body.graph.results[index]
    if index < body.carried or part["start"] != last or output not in state:
        return None
    return ops.reshape(loops.result(loop, state.index(output)), part.shape)


def _with_first_entries(loop: Value) -> Value:
    """`loop`, with zeros for each sequence that adds only one entry to the state, at the start."""
    body, operands = loop["body"], list(loop.inputs)
    state, entries, _ = body.split(body.parameters)
    uses = body.graph.uses()
    for value in body.graph:
        match value:
            case Value(prims.ADD, [part, entry]) if part in state and entry in entries:
                position = entry["position"]
                first = _first_entry(operands[position], reverse=loop["reverse"])
                if (
                    first is not None
                    and uses[part] == uses[entry] == 1
                    and part.shape == entry.shape
                ):
                    operands[part["position"]] += first
                    operands[position] = ops.full(operands[position].shape, 0, entry.dtype)
    return loop.with_inputs(operands)


def _first_entry(sequence: Value, *, reverse: bool) -> Value | None:
    """The entry of `sequence` that a loop reads first, if the others are a padding of zeros."""
    perm = tuple(range(sequence.rank))
    padded = sequence
    if sequence.op is prims.TRANSPOSE:
        padded, perm = sequence.inputs[0], sequence["perm"]
    if padded.op is not prims.PAD or padded["value"] != 0:
        return None
    (before, after), *others = (padded["pads"][axis] for axis in perm)
    entry = ops.transpose(padded.inputs[0], perm)
    is_first = entry.shape[0] == 1 and (after if reverse else before) == 0
    if not is_first or any(pair != (0, 0) for pair in others):
        return None
    return ops.reshape(entry, sequence.shape[1:])
