"""Each scan as part of the graph around it, so that all that follows treats its body as any code.

A loop is then an `enter`, the values that depend on it, and a `repeat`. Its state and its stacks
are memory that it overwrites, and are read through `after`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from trainmod.backends.executorch.lower import own_primitives as own
from trainmod.ir import dims, loops, ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import Value
from trainmod.passes.checked import graph_pass
from trainmod.passes.unroll_loops import unrolled

# The most values that a graph's loops are unrolled into.
_MOST_UNROLLED = 1000
# XNNPACK computes 16 columns or more, needed or not. With so few, packing a matrix costs less.
_FEW_COLUMNS = 4


@graph_pass(removes=[loops.SCAN, loops.RESULT])
def open_loops(graph: Graph) -> Graph:
    """Replace each scan by its body, between an `enter` and a `repeat`. Or unroll them all."""
    if not loops.has_loops(graph):
        return graph
    graph = loops.map_bodies(graph, _turn_narrow_products)
    # Beside a long loop, unrolling a short one gains next to nothing.
    if sum(_unrolled_size(x) for x in graph if x.op is loops.SCAN) <= _MOST_UNROLLED:
        graph = loops.replace_loops(graph, lambda loop, _: dict(enumerate(unrolled(loop))))
    while loops.has_loops(graph):  # a body may hold another
        graph = loops.replace_loops(graph, _opened)
    return graph.replace(_without_two_transposes)


def _without_two_transposes(value: Value) -> Value | None:
    """A product that was turned may undo a transpose that was made before its loop."""
    match value:
        case Value(prims.MATMUL, [a, b], {"transpose_b": True}) if ops.swaps_last_two(b):
            return ops.matmul(a, b.inputs[0], transpose_a=value["transpose_a"])
    return None


def _turn_narrow_products(body: Graph) -> Graph:
    """Put a step's few examples on the left of each product, as the weight stays in the cache."""

    def rule(value: Value) -> Value | None:
        match value:
            case Value(prims.MATMUL, [a, b], {"transpose_a": flip_a, "transpose_b": flip_b}):
                rows, columns = map(dims.example_of, value.shape[-2:])
                if value.rank == 2 and columns <= _FEW_COLUMNS < rows:
                    left = b if flip_b else ops.move_axis(b, 0, 1)
                    return ops.move_axis(ops.matmul(left, a, transpose_b=not flip_a), 0, 1)
        return None

    return loops.map_bodies(body, _turn_narrow_products).replace(rule)


def _unrolled_size(loop: Value) -> float:
    """How many values `loop` unrolls into, or infinity if that would not be quicker.

    It is a tenth quicker with fixed sizes, as entries are then read and written where they lie.
    """
    body = loop["body"].graph
    is_fixed = dims.is_static(loop["steps"], *(size for x in body for size in x.shape))
    # A loop transposes a shared matrix once, and not at each step.
    is_plain = not any(x.op is loops.SCAN or x.attrs.get("transpose_a") for x in body)
    steps: int = loop["steps"]
    return steps * sum(1 for x in body if x.inputs) if is_fixed and is_plain and steps else math.inf


def _opened(loop: Value, read: set[int]) -> dict[int, Value]:
    body, steps = loop["body"], loop["steps"]
    firsts, sequences, shared = body.split(loop.inputs)
    memory = {
        index: Value(own.EMPTY if index < body.carried else own.STACK, shape=shape, dtype=dtype)
        for index, (shape, dtype) in enumerate(body.result_types(steps))
        if 0 not in shape and (index < body.carried or index in read)
    }
    carried = [index for index in memory if index < body.carried]
    state = [memory[index] for index in carried]
    # With all the operands, a loop within another is sure to depend on that one.
    operands = [*(firsts[index] for index in carried), *sequences, *shared]
    step = Value(
        own.ENTER,
        [*state, *(x for x in operands if 0 not in x.shape)],
        carried=len(state),
        steps=steps,
        reverse=loop["reverse"],
    )
    current = [
        Value(own.AFTER, [memory[index], step]) if index in memory else first
        for index, first in enumerate(firsts)
    ]
    entries = [Value(own.ENTRY, [x, step]) for x in sequences]
    following, outputs = body.call([*current, *entries, *shared])
    puts = [
        Value(own.PUT, [memory[index], x, step])
        for index, x in enumerate(outputs, body.carried)
        if index in memory
    ]
    end = Value(own.REPEAT, [step, *(following[index] for index in carried), *puts])
    return {
        index: Value(own.AFTER, [memory[index], end]) if index in memory else ops.full(x, 0, dtype)
        for index, (x, dtype) in enumerate(body.result_types(steps))
        if index in read
    }


def first_state(enter: Value) -> list[tuple[Value, Value]]:
    """The memory of each part of a loop's state, and what it holds at first."""
    count = enter["carried"]
    return list(zip(enter.inputs[:count], enter.inputs[count : 2 * count], strict=True))


def next_state(repeat: Value) -> list[tuple[Value, Value]]:
    """The memory of each part of a loop's state, and what a step leaves in it."""
    enter, *rest = repeat.inputs
    return list(zip(enter.inputs[: enter["carried"]], rest, strict=False))


def nested(steps: Sequence[Value]) -> list[Value]:
    """`steps` with each loop in one piece, after all in it that is the same at every step."""
    # The loops that a value is in, outermost first.
    within: dict[Value, tuple[Value, ...]] = {}
    members: dict[tuple[Value, ...], list[Value]] = {(): []}
    for value in steps:
        place = max((within[x] for x in value.inputs), key=len, default=())
        if value.op is own.ENTER:
            place = (*place, value)
            members[place] = []
        members[place].append(value)
        if value.op is own.REPEAT:
            members[place[:-1]] += members.pop(place)
            place = place[:-1]
        within[value] = place
    return members[()]


def spans(steps: Sequence[Value]) -> list[range]:
    """The positions of each loop's steps, from after its `enter` to its `repeat`."""
    starts = {value: position for position, value in enumerate(steps) if value.op is own.ENTER}
    return [
        range(starts[value.inputs[0]] + 1, position + 1)
        for position, value in enumerate(steps)
        if value.op is own.REPEAT
    ]


def read_from_outside(body: Sequence[Value]) -> tuple[Value, ...]:
    """The memory of a loop's state, and what its steps read that none of them computes."""
    inside = set(body)
    state = (target for target, _ in next_state(body[-1]))
    return (*state, *(x for value in body for x in value.inputs if x not in inside))
