"""Cut each long loop into blocks of steps, and do at once what need not wait inside a block.

A block is short enough to stay in the cache, and long enough for its products to be quick. The
result is a loop over the blocks, and a loop over the steps that are left.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from trainmod.ir import dims, loops, ops
from trainmod.ir.dims import Dim
from trainmod.ir.graph import Graph
from trainmod.ir.loops import Body, Values
from trainmod.ir.samples import Samples
from trainmod.ir.value import Value
from trainmod.passes.batch_steps import FULL_BATCH, batched, parts_of
from trainmod.passes.checked import graph_pass
from trainmod.passes.simplify import simplify
from trainmod.passes.sink_transposes import sink_transposes

# What the steps of a block read and write.
_BLOCK_ENTRIES = 1 << 18
_SHORTEST_BLOCK = 4

# A sequence as [blocks, steps, ...], and what follows those.
Pieces = tuple[Value, Value]


@graph_pass()
def block_loops(graph: Graph, bounds: dims.Bounds, has_budget: bool = False) -> Graph:
    """Cut up the loops that gain by it. With a budget, all that `replay_loops` could use are."""
    if not loops.has_loops(graph):
        return graph
    greatest = functools.cache(Samples(bounds).greatest)

    def most(size: Dim) -> int:
        return size if dims.is_static(size) else greatest(size) or dims.example_of(size)

    lengths = _block_lengths(graph, most, has_budget)
    pieces: dict[Value, Pieces] = {}

    def rule(loop: Value, _: set[int]) -> dict[int, Value]:
        body, steps = loop["body"], loop["steps"]
        if (length := lengths.get((body, steps))) is None:
            return {}
        longest = steps if dims.is_static(steps) else greatest(steps)
        if longest is not None and longest <= 2 * length:
            return dict(enumerate(_block(loop, loop.inputs, steps)))
        is_nested = has_budget or parts_of(body).moves_any
        return dict(enumerate(_in_blocks(loop, length, pieces, is_nested)))

    return loops.map_bodies(loops.replace_loops(graph, rule), _tidy)


def _tidy(body: Graph) -> Graph:
    return simplify(sink_transposes(simplify(body)))


def _block_lengths(
    graph: Graph, most: Callable[[Dim], int], has_budget: bool
) -> dict[tuple[Body, Dim], int]:
    """The steps in a block of each loop to cut up.

    A loop that passes sequences to or from such a one is cut alike, so that nothing is copied.
    """
    scans = [x for x in graph if x.op is loops.SCAN]
    gaining = {x for x in scans if parts_of(x["body"]).moves_any}
    chosen = set(gaining)
    for loop in scans:
        for x in loop["body"].split(loop.inputs)[1]:
            if x.op is loops.RESULT and (has_budget or gaining & {loop, x.inputs[0]}):
                chosen |= {loop, x.inputs[0]}
    wanted: dict[Dim, int] = {}
    for loop in chosen:
        wanted[loop["steps"]] = max(wanted.get(loop["steps"], 0), _block_length(loop, most))
    return {(x["body"], x["steps"]): _evenly(wanted[x["steps"]], x["steps"]) for x in chosen}


def _block_length(loop: Value, most: Callable[[Dim], int]) -> int:
    body = loop["body"]
    moved = (*body.split(body.parameters)[1], *body.graph.results[body.carried :])
    entries = sum(math.prod(map(most, x.shape)) for x in moved)
    examples = min(map(most, parts_of(body).examples), default=FULL_BATCH)
    return max(
        _BLOCK_ENTRIES // max(entries, 1),
        FULL_BATCH // max(examples, 1),
        # Blocks that are run again need one block's memory, and each one's first state.
        math.isqrt(most(loop["steps"]) // 4),
        _SHORTEST_BLOCK,
    )


def _evenly(length: int, steps: Dim) -> int:
    """A length near this one that leaves no steps over, if there is one."""
    if not dims.is_static(steps):
        return length
    near = range(max(2 * length // 3, _SHORTEST_BLOCK), min(3 * length // 2, steps // 2) + 1)
    return min((n for n in near if steps % n == 0), key=lambda n: abs(n - length), default=length)


def _block(loop: Value, operands: Values, steps: Dim) -> list[Value]:
    return batched(loop["body"], parts_of(loop["body"]), operands, steps, loop["reverse"])


def _in_blocks(
    loop: Value, length: int, pieces: dict[Value, Pieces], is_nested: bool
) -> list[Value]:
    """The results of `loop`. `pieces` has the sequences that are cut already, and gets more."""
    body, steps, reverse = loop["body"], loop["steps"], loop["reverse"]
    state, sequences, shared = body.split(loop.inputs)
    blocks, rest = _counts(steps, length)
    for x in sequences:
        if x not in pieces:
            whole = ops.slice_(x, 0, 0, blocks * length)
            tail = ops.slice_(x, 0, blocks * length, rest)
            pieces[x] = ops.reshape(whole, (blocks, length, *x.shape[1:])), tail

    def run(count: Dim, state: Values, entries: Values) -> tuple[Values, Values]:
        results = _block(loop, [*state, *entries, *shared], count)
        return results[: body.carried], results[body.carried :]

    wholes, tails = zip(*(pieces[x] for x in sequences), strict=True)
    ends: Sequence[Value | None] = [None] * (len(body.graph.results) - body.carried)
    if reverse and rest != 0:
        state, ends = run(rest, state, tails)
    if is_nested:
        step = functools.partial(run, length)
        state, stacks = loops.scan(step, state, wholes, blocks, reverse=reverse)
    else:
        state, flat = run(blocks * length, state, [*map(_joined, wholes)])
        stacks = [ops.reshape(x, (blocks, length, *x.shape[1:])) for x in flat]
    if not reverse and rest != 0:
        state, ends = run(rest, state, tails)
    joined = []
    for stack, end in zip(stacks, ends, strict=True):
        whole = _joined(stack)
        end = ops.slice_(whole, 0, 0, 0) if end is None else end
        joined.append(ops.reshape(ops.concat([whole, end], 0), (steps, *stack.shape[2:])))
        pieces[joined[-1]] = stack, end
    return [*state, *joined]


def _joined(blocks: Value) -> Value:
    return ops.reshape(blocks, (blocks.shape[0] * blocks.shape[1], *blocks.shape[2:]))


def _counts(steps: Dim, length: int) -> tuple[Dim, Dim]:
    """The whole blocks, and the steps left. Of a dynamic number some are left, if it has any."""
    if dims.is_static(steps):
        return divmod(steps, length)
    blocks, rest = dims.floor_div(steps - 1, length), dims.remainder(steps - 1, length) + 1
    if steps.is_positive:
        return blocks, rest
    return dims.larger(blocks, 0), dims.smaller(rest, steps)
