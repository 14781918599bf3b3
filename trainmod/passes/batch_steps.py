"""Do for all of a loop's steps at once the work that need not wait for the step before.

That is what a step computes from its entries alone, which goes before the loop, and what the next
step does not read, which goes after it. Sums over the steps come out in another order.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass

from trainmod.ir import dims, loops, ops
from trainmod.ir import primitives as prims
from trainmod.ir.dims import Dim
from trainmod.ir.graph import Graph, walk
from trainmod.ir.loops import Body, Values
from trainmod.ir.primitive import with_size
from trainmod.ir.value import Value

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
    # For each part of the state that is only added to, the sum over examples that a step adds.
    sums: dict[int, Value]
    # How many examples each product or sum that is moved has in one step.
    examples: list[Dim]

    @property
    def moves_any(self) -> bool:
        return bool(self.before or self.after or self.sums)


def parts_of(body: Body) -> Parts:
    state, entries, _ = body.split(body.parameters)
    varying = {*state, *entries}
    for value in body.graph:
        if not varying.isdisjoint(value.inputs):
            varying.add(value)
    sums = _sums(body, varying)
    absorbed = {*sums.values(), *(body.graph.results[i] for i in sums)}
    values = [x for x in body.graph if x.inputs and x in varying and x not in absorbed]
    held = {x for x in values if not _gains(x, varying)}
    waiting = {*state, *held}
    for value in values:
        if not waiting.isdisjoint(value.inputs):
            waiting.add(value)
    following = (body.graph.results[i] for i in range(body.carried) if i not in sums)
    inside = waiting.intersection(walk([*following, *held]))
    products = [x for x in values if x.op is prims.MATMUL and x not in inside]
    return Parts(
        before=[x for x in values if x not in waiting],
        inside=[x for x in values if x in inside],
        after=[x for x in values if x in waiting and x not in inside],
        sums=sums,
        examples=[*map(_summed, sums.values()), *(_examples(x, varying) for x in products)],
    )


def _sums(body: Body, varying: set[Value]) -> dict[int, Value]:
    uses, sums = body.graph.uses(), {}
    for i, total in enumerate(body.parameters[: body.carried]):
        result = body.graph.results[i]
        if result.op is prims.ADD and total in result.inputs and uses[total] == uses[result] == 1:
            (term,) = (x for x in result.inputs if x is not total)
            is_own = uses[term] == 1 and varying.issuperset(term.inputs)
            is_sum = term.op is prims.MATMUL or (term.op is prims.SUM and len(term["axes"]) == 1)
            fits = term.rank == 2 and term.shape == total.shape
            if is_own and is_sum and fits and _is_few(_summed(term)):
                sums[i] = term
    return sums


def _summed_axes(term: Value) -> tuple[int, ...]:
    """The axis of each operand that a product or a sum adds up."""
    if term.op is prims.SUM:
        return tuple(term["axes"])
    return int(not term["transpose_a"]), int(term["transpose_b"])


def _summed(term: Value) -> Dim:
    return term.inputs[0].shape[_summed_axes(term)[0]]


def _examples(product: Value, varying: set[Value]) -> Dim:
    """The size that a product with a weight takes from its other side."""
    return product.shape[0 if product.inputs[0] in varying else 1]


def _is_few(examples: Dim) -> bool:
    return dims.example_of(examples) < FULL_BATCH


def _gains(value: Value, varying: set[Value]) -> bool:
    """Whether `value` has a form for many steps that is quicker than doing it at each."""
    if value.op is prims.MATMUL:
        has_weight = not varying.issuperset(value.inputs)
        return value.rank == 2 and has_weight and _is_few(_examples(value, varying))
    if _biased_product(value, varying) is not None:
        return True
    is_small = dims.example_of(dims.numel(value.shape)) <= _SMALL
    if value.op is prims.CONCAT:
        return is_small and varying.issuperset(value.inputs)
    return value.op is prims.RESHAPE or (is_small and value.op in prims.ELEMENTWISE)


def _biased_product(value: Value, varying: set[Value]) -> Value | None:
    """The product, if `value` adds to it what is the same for every step and example."""
    match value:
        case Value(prims.ADD, [Value(prims.MATMUL) as product, bias]) if bias not in varying:
            is_bias = bias.rank == 2 and bias.shape[int(product.inputs[0] not in varying)] == 1
            if is_bias and product.shape == value.shape and _gains(product, varying):
                return product
    return None


def batched(body: Body, parts: Parts, operands: Values, steps: Dim, reverse: bool) -> list[Value]:
    """The results of a scan of `body` on `operands`, with only `parts.inside` left in the loop."""
    given = dict(zip(body.parameters, operands, strict=True))
    state, entries, shared = body.split(body.parameters)
    varying = {*state, *entries, *parts.before, *parts.inside, *parts.after}
    same = [x for x in body.graph if varying.isdisjoint(walk([x]))]
    invariants = loops.substituted(Graph.of(same), {x: given[x] for x in shared})
    fixed = dict(zip(same, invariants, strict=True))
    stacks = _Stacks({x: given[x] for x in entries}, fixed, steps)
    for value in parts.before:
        stacks.add(value, _biased_product(value, varying))

    carried = [i for i in range(body.carried) if i not in parts.sums]
    following = [body.graph.results[i] for i in carried]
    outputs = body.graph.results[body.carried :]
    later = [x for y in (*parts.after, *parts.sums.values()) for x in y.inputs if x not in fixed]
    kept = [x for x in dict.fromkeys([*later, *outputs]) if x not in {*stacks.of, *parts.after}]
    read = {*following, *(x for y in parts.inside for x in y.inputs)}
    scanned = [x for x in stacks.of if x in read] or entries[:1]

    def step(old: Values, items: Values) -> tuple[Values, Values]:
        known = dict(zip([*(state[i] for i in carried), *scanned], [*old, *items], strict=True))
        graph = Graph((*following, *kept), tuple(parts.inside))
        results = loops.substituted(graph, fixed | known)
        return results[: len(carried)], results[len(carried) :]

    firsts, sequences = [operands[i] for i in carried], [stacks.of[x] for x in scanned]
    lasts, found = loops.scan(step, firsts, sequences, steps, reverse=reverse)
    stacks.of |= zip(kept, found, strict=True)
    for value in parts.after:
        stacks.add(value, None)
    last = dict(zip(carried, lasts, strict=True))
    for i, term in parts.sums.items():
        total = stacks.total(term)
        last[i] = total if operands[i].scalar == 0 else operands[i] + total
    return [*(last[i] for i in range(body.carried)), *(stacks.of[x] for x in outputs)]


class _Stacks:
    """A body's values at every step. `of` has those so far, and `fixed` those that never change."""

    def __init__(self, of: dict[Value, Value], fixed: Mapping[Value, Value], steps: Dim) -> None:
        self.of = of
        self._fixed = fixed
        self._steps = steps
        self._joined = functools.cache(self._join)

    def add(self, value: Value, product: Value | None) -> None:
        """Stack `value`. If it only adds a bias to a `product`, that is done in the same step."""
        if product is not None:
            self.of[value] = self._product(product, self._fixed[value.inputs[1]])
        elif value.op is prims.MATMUL:
            self.of[value] = self._product(value, None)
        elif value.op is prims.CONCAT:
            self.of[value] = ops.concat([self.of[x] for x in value.inputs], value["axis"] + 1)
        elif value.op is prims.RESHAPE:
            self.of[value] = ops.reshape(self.of[value.inputs[0]], (self._steps, *value.shape))
        else:
            self.of[value] = value.with_inputs([self._operand(x, value.rank) for x in value.inputs])

    def total(self, term: Value) -> Value:
        """The sum over the steps of a product or a sum."""
        return term.with_inputs([*map(self._joined, term.inputs, _summed_axes(term))])

    def _operand(self, x: Value, rank: int) -> Value:
        if x in self._fixed:
            return self._fixed[x]
        return ops.reshape(self.of[x], (self._steps, *ops.with_rank(x, rank).shape))

    def _product(self, value: Value, bias: Value | None) -> Value:
        sides = zip(value.inputs, _summed_axes(value), strict=True)
        inputs = [self._fixed[x] if x in self._fixed else self._joined(x, 1 - i) for x, i in sides]
        product = _without_transposes(value.with_inputs(inputs))
        product = product if bias is None else product + bias
        if value.inputs[1] in self._fixed:
            return ops.reshape(product, (self._steps, *value.shape))
        rows, columns = value.shape
        return ops.transpose(ops.reshape(product, (rows, self._steps, columns)), (1, 0, 2))

    def _join(self, x: Value, axis: int) -> Value:
        """The matrix `x` of every step, joined along `axis`."""
        stack = ops.transpose(self.of[x], (1, 0, 2)) if axis else self.of[x]
        return ops.reshape(stack, with_size(x.shape, axis, self._steps * x.shape[axis]))


def _without_transposes(product: Value) -> Value:
    """A weight is transposed ahead for many small products, which does not pay for one."""
    a, b = (x.inputs[0] if ops.swaps_last_two(x) else x for x in product.inputs)
    return ops.matmul(
        a,
        b,
        transpose_a=product["transpose_a"] == (a is product.inputs[0]),
        transpose_b=product["transpose_b"] == (b is product.inputs[1]),
    )
