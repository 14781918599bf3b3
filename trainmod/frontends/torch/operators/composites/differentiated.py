"""A loop whose backward pass autograd derives from one step.

It keeps each step's state, and the backward loop runs the step again from that.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trainmod.frontends.torch.operators.composites import loops
from trainmod.frontends.torch.operators.composites.loops import Tensors

# (the state, an entry of each sequence, the shared tensors) -> (the next state, the outputs)
Step = Callable[[Tensors, Tensors, Tensors], tuple[Tensors, Tensors]]


def scan(
    step: Step, state: Tensors, sequences: Tensors, shared: Tensors, *, reverse: bool = False
) -> tuple[Tensors, Tensors]:
    """`loops.scan`, with gradients. Any other tensor that needs one must be among `shared`."""
    counts = len(state), len(sequences)
    results = _Scan.apply(step, counts, reverse, *state, *sequences, *shared)
    last, _, outputs = _split(results, len(state), len(state))
    return last, outputs


def _split(items: Sequence[Any], first: int, second: int) -> tuple[Any, Any, Any]:
    return items[:first], items[first : first + second], items[first + second :]


class _Scan(torch.autograd.Function):
    """It returns the last state, the state before each step, and the outputs."""

    @staticmethod
    def forward(
        ctx: Any, step: Step, counts: tuple[int, int], reverse: bool, *operands: Tensor
    ) -> Tensors:
        state, sequences, shared = _split(operands, *counts)

        def keeping_state(old: Tensors, entries: Tensors) -> tuple[Tensors, Tensors]:
            new, outputs = step(old, entries, shared)
            return new, [*old, *outputs]

        last, stacks = loops.scan(keeping_state, state, sequences, reverse=reverse)
        ctx.step, ctx.counts, ctx.reverse = step, counts, reverse
        ctx.save_for_backward(*stacks[: len(state)], *sequences, *shared)
        ctx.set_materialize_grads(False)
        return (*last, *stacks)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Sequence[Tensor | None]:
        saved, (carried, scanned) = ctx.saved_tensors, ctx.counts
        stacked = carried + scanned
        # The positions of the operands that get a gradient.
        in_state = [i for i in range(carried) if saved[i].is_floating_point()]
        asked = [i for i, is_asked in enumerate(ctx.needs_input_grad[3:]) if is_asked]
        in_sequences = [i for i in asked if carried <= i < stacked]
        in_shared = [i for i in asked if i >= stacked]
        wanted = [*in_state, *in_sequences, *in_shared]
        d_stacks = {i: d for i, d in enumerate(gradients[carried:]) if d is not None}

        def step(state: Tensors, entries: Tensors, shared: Tensors) -> tuple[Tensors, Tensors]:
            d_new, totals = state[: len(in_state)], state[len(in_state) :]
            with torch.enable_grad():
                operands = [*entries[:stacked], *shared]
                for i in wanted:
                    operands[i] = _as_source(operands[i])
                new, outputs = ctx.step(*_split(operands, carried, scanned))
                kept = [*operands[:carried], *outputs]
                results = [*(new[i] for i in in_state), *(kept[i] for i in d_stacks)]
                d_results = [*d_new, *entries[stacked:]]
                found = _pulled_back(results, d_results, [operands[i] for i in wanted])
            d_old, d_entries, terms = _split(found, len(in_state), len(in_sequences))
            return [*d_old, *map(torch.add, totals, terms)], d_entries

        first = [
            saved[i].new_zeros(saved[i].shape[1:]) if (d := gradients[i]) is None else d
            for i in in_state
        ]
        first += [torch.zeros_like(saved[i]) for i in in_shared]
        sequences = [*saved[:stacked], *d_stacks.values()]
        last, stacks = scan(step, first, sequences, saved[stacked:], reverse=not ctx.reverse)
        found = dict(zip([*in_state, *in_shared, *in_sequences], [*last, *stacks], strict=True))
        return None, None, None, *map(found.get, range(len(saved)))


def _as_source(x: Tensor) -> Tensor:
    """`x` as a tensor of its own, whose gradient has nothing from other operands made of `x`."""
    return x.clone() if x.requires_grad else x.detach().requires_grad_()


def _pulled_back(results: Tensors, gradients: Tensors, sources: Tensors) -> Tensors:
    """The gradients of `sources`, which can be differentiated in their turn."""
    flows = [x.requires_grad for x in results]
    if not any(flows):
        return [torch.zeros_like(x) for x in sources]
    results, gradients = ([*itertools.compress(xs, flows)] for xs in (results, gradients))
    return torch.autograd.grad(
        results, sources, gradients, create_graph=True, materialize_grads=True
    )
