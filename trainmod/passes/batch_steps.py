"""Do for all of a loop's steps at once the work that need not wait for the step before.

That is what a step computes from its entries alone, which goes before the loop, and what the next
step does not read, which goes after it. Sums over the steps come out in another order.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from trainmod.ir import dims, loops, ops
from trainmod.ir import primitives as prims
from trainmod.ir.dims import Dim
from trainmod.ir.graph import Graph, walk
from trainmod.ir.loops import Body, Values
from trainmod.ir.value import FLOAT, Value

# With more entries than this, an element-wise step takes far longer than it does to start.
_SMALL = 4096
# A product with this many examples is as quick, for each, as one with more.
FULL_BATCH = 256


@dataclass(frozen=True)
class Parts:
    """Where each value of a body that differs from step to step is computed."""

    before: list[Value]
    inside: list[Value]
    after: list[Value]
    # For each part of the state that is only added to, the term that a step adds.
    sums: dict[int, Value]

    @property
    def moves_any(self) -> bool:
        return bool(self.before or self.after or self.sums)


def parts_of(body: Body) -> Parts:
    state, entries, _ = body.split(body.parameters)
    varying, held = {*state, *entries}, set()
    for value in body.graph:
        if not varying.isdisjoint(value.inputs):
            varying.add(value)
    sums = _sums(body, varying)
    # A product that is summed over the steps is never stacked.
    absorbed = {body.graph.results[i] for i in sums} | {*filter(_is_product, sums.values())}
    values = [x for x in body.graph if x.inputs and x in varying and x not in absorbed]
    waiting = set(state)
    for value in values:
        if not _gains(value, varying):
            held.add(value)
        if value in held or not waiting.isdisjoint(value.inputs):
            waiting.add(value)
    following = (body.graph.results[i] for i in range(body.carried) if i not in sums)
    awaited = set(walk([*following, *held]))
    return Parts(
        before=[x for x in values if x not in waiting],
        inside=[x for x in values if x in waiting and x in awaited],
        after=[x for x in values if x in waiting and x not in awaited],
        sums=sums,
    )


def _sums(body: Body, varying: set[Value]) -> dict[int, Value]:
    uses, sums = body.graph.uses(), {}
    for i, total in enumerate(body.parameters[: body.carried]):
        result = body.graph.results[i]
        if result.op is prims.ADD and total in result.inputs and uses[total] == uses[result] == 1:
            (term,) = (x for x in result.inputs if x is not total)
            if _is_product(term):
                is_own = uses[term] == 1 and varying.issuperset(term.inputs)
                gains = is_own and dims.example_of(examples_in(term, summed=True)) < FULL_BATCH
            else:
                gains = term in varying and term.dtype == FLOAT and _is_small(term)
            if gains and term.shape == total.shape:
                sums[i] = term
    return sums


def _is_product(value: Value) -> bool:
    return value.op is prims.MATMUL and value.rank == 2


def _is_small(value: Value) -> bool:
    return dims.example_of(dims.numel(value.shape)) <= _SMALL


def examples_in(product: Value, *, summed: bool) -> Dim:
    """The size of `product` that grows with the steps: its depth if `summed`, else its width."""
    if summed:
        return product.inputs[0].shape[0 if product["transpose_a"] else 1]
    return product.shape[1]


def _gains(value: Value, varying: set[Value]) -> bool:
    """Whether `_stacked` has a form of `value` that is quicker than doing it at each step."""
    if _is_product(value):
        is_narrow = dims.example_of(examples_in(value, summed=False)) < FULL_BATCH
        return is_narrow and value.inputs[0] not in varying
    if value.op is prims.CONCAT:
        return varying.issuperset(value.inputs) and _is_small(value)
    return value.op is prims.RESHAPE or (value.op in prims.ELEMENTWISE and _is_small(value))


def batched(body: Body, parts: Parts, operands: Values, steps: Dim, reverse: bool) -> list[Value]:
    """The results of a scan of `body` on `operands`, with only `parts.inside` left in the loop."""
    given = dict(zip(body.parameters, operands, strict=True))
    state, entries, shared = body.split(body.parameters)
    varying = {*state, *entries, *parts.before, *parts.inside, *parts.after}
    same = [x for x in body.graph if all(y not in varying for y in walk([x]))]
    invariants = loops.substituted(Graph.of(same), {x: given[x] for x in shared})
    fixed = dict(zip(same, invariants, strict=True))
    stacks = {x: given[x] for x in entries}
    for value in parts.before:
        stacks[value] = _stacked(value, stacks, fixed, steps)

    carried = [i for i in range(body.carried) if i not in parts.sums]
    following = [body.graph.results[i] for i in carried]
    outputs = body.graph.results[body.carried :]
    terms = [x for term in parts.sums.values() for x in _factors(term)]
    later = dict.fromkeys([*(x for y in parts.after for x in y.inputs), *terms, *outputs])
    kept = [x for x in later if x not in stacks and x not in parts.after]
    kept = [x for x in kept if x not in fixed or x in outputs]
    read = {*following, *(x for y in parts.inside for x in y.inputs)}
    scanned = [x for x in stacks if x in read] or entries[:1]

    def step(old: Values, items: Values) -> tuple[Values, Values]:
        known = dict(zip([*(state[i] for i in carried), *scanned], [*old, *items], strict=True))
        graph = Graph((*following, *kept), tuple(parts.inside))
        results = loops.substituted(graph, fixed | known)
        return results[: len(carried)], results[len(carried) :]

    firsts, sequences = [operands[i] for i in carried], [stacks[x] for x in scanned]
    lasts, found = loops.scan(step, firsts, sequences, steps, reverse=reverse)
    stacks |= zip(kept, found, strict=True)
    for value in parts.after:
        stacks[value] = _stacked(value, stacks, fixed, steps)
    last = dict(zip(carried, lasts, strict=True))
    for i, term in parts.sums.items():
        total = _total(term, stacks)
        last[i] = total if operands[i].scalar == 0 else operands[i] + total
    return [*(last[i] for i in range(body.carried)), *(stacks[x] for x in outputs)]


def _factors(term: Value) -> Values:
    return term.inputs if _is_product(term) else [term]


def _stacked(
    value: Value, stacks: Mapping[Value, Value], fixed: Mapping[Value, Value], steps: Dim
) -> Value:
    """`value` at every step, from its operands' `stacks`, or their `fixed` values."""
    match value:
        case Value(prims.MATMUL, [a, b], {"transpose_a": flip_a, "transpose_b": flip_b}):
            columns = _side_by_side(stacks[b], 0 if flip_b else 1)
            product = ops.matmul(fixed[a], columns, transpose_a=flip_a)
            rows, examples = value.shape
            return ops.transpose(ops.reshape(product, (rows, steps, examples)), (1, 0, 2))
        case Value(prims.CONCAT, xs, {"axis": axis}):
            return ops.concat([stacks[x] for x in xs], axis + 1)
        case Value(prims.RESHAPE, [x]):
            return ops.reshape(stacks[x], (steps, *value.shape))
    return value.with_inputs(
        [
            fixed[x]
            if x in fixed
            else ops.reshape(stacks[x], (steps, *ops.with_rank(x, value.rank).shape))
            for x in value.inputs
        ]
    )


def _total(term: Value, stacks: Mapping[Value, Value]) -> Value:
    if not _is_product(term):
        return ops.reshape(ops.reduce(prims.SUM, stacks[term], [0]), term.shape)
    a, b = term.inputs
    left = _side_by_side(stacks[a], 0 if term["transpose_a"] else 1)
    right = _side_by_side(stacks[b], 1 if term["transpose_b"] else 0)
    return ops.matmul(left, right, transpose_b=True)


def _side_by_side(stack: Value, axis: int) -> Value:
    """The matrices of `stack` as one, whose columns are their entries along `axis`."""
    moved = ops.transpose(stack, (2 - axis, 0, 1 + axis))
    return ops.reshape(moved, (moved.shape[0], moved.shape[1] * moved.shape[2]))
