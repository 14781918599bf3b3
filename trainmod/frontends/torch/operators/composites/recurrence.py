"""One direction of one recurrent layer, as a loop forwards and a loop backwards.

All the work is written in the loops, the weights' gradients too: `passes/block_loops.py` chooses
what to do for many steps at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from trainmod.frontends.torch import compat
from trainmod.frontends.torch.operators.composites.cells import Cell
from trainmod.frontends.torch.operators.composites.loops import Tensors, scan

# Joining two weights copies them, which pays from about this many steps times examples.
_JOINED_FROM = 64
# Fewer examples than this leave too much of a product's vectors empty.
_COLUMNS_FROM = 16


class Run(NamedTuple):
    """Each part of the state: [time, batch, features] after each step, and after the last."""

    steps: Tensors
    last: Tensors


class _Weights(NamedTuple):
    """With no `w_ih`, `w_hh` multiplies the state and the input, joined."""

    w_ih: Tensor | None
    w_hh: Tensor
    b_ih: Tensor | None
    b_hh: Tensor | None
    w_hr: Tensor | None


@dataclass(frozen=True)
class _Layout:
    """How a step's matrices lie: with their features along `axis`, and examples along the other."""

    axis: int

    @staticmethod
    def for_batch(batch: Any) -> _Layout:
        """The runtimes pack a product's right side anew, so it is best that that is the state.

        A single example needs no packing either way, and in a column no transposed weight.
        """
        return _Layout(int(isinstance(batch, int) and 1 < batch < _COLUMNS_FROM))

    def swapped(self, x: Tensor) -> Tensor:
        """[..., batch, features] in this layout, or the other way about."""
        return x if self.axis else x.mT

    def linear(self, weight: Tensor, x: Tensor, addend: Tensor | None = None) -> Tensor:
        factors = (x, weight.t()) if self.axis else (weight, x)
        return _plus(torch.mm(*factors), addend)

    def weight_gradient(self, gradient: Tensor, x: Tensor) -> Tensor:
        return self.swapped(gradient).t() @ self.swapped(x)


def run(cell: Cell, x: Tensor, state: Tensors, weights: Tensors, *, reverse: bool = False) -> Run:
    """Run over `x`, which is [time, batch, features]. `weights` are in the order of torch's."""
    layout = _Layout.for_batch(x.shape[1])
    w_ih, w_hh, *rest = weights
    w_hr = rest.pop() if len(rest) % 2 else None
    if cell.is_summed and rest:
        rest = [rest[0] + rest[1]]
    is_long = compat.optimization_hint(x.shape[0] * x.shape[1]) >= _JOINED_FROM
    # A narrow input and the bias add next to nothing to the state's product.
    if cell.is_summed and is_long and 2 * w_ih.shape[1] <= w_hh.shape[1]:
        x = torch.cat((x, x.new_ones(*x.shape[:2], len(rest))), 2)
        joined = torch.cat((w_hh, w_ih, *(bias[:, None] for bias in rest)), 1)
        held = _Weights(None, joined, None, None, w_hr)
    else:
        b_ih, b_hh, *_ = *(layout.swapped(bias[None]) for bias in rest), None, None
        held = _Weights(w_ih, w_hh, b_ih, b_hh, w_hr)
    x, *first = map(layout.swapped, (x, *state))
    results = [*map(layout.swapped, _Recurrence.apply(cell, layout, reverse, x, *held, *first))]
    return Run(results[: len(state)], results[len(state) :])


def _plus(x: Tensor, other: Tensor | None) -> Tensor:
    return x if other is None else x + other


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, cell: Cell, layout: _Layout, reverse: bool, x: Tensor, *tensors: Any
    ) -> Tensors:
        w, first = _Weights(*tensors[:5]), tensors[5:]

        def step(state: Tensors, entries: Tensors) -> tuple[Tensors, Tensors]:
            if w.w_ih is None:
                read = torch.cat((state[0], entries[0]), layout.axis)
                products = [layout.linear(w.w_hh, read)]
            else:
                read, from_input = state[0], layout.linear(w.w_ih, entries[0], w.b_ih)
                from_state = layout.linear(w.w_hh, read, w.b_hh)
                products = [from_state + from_input] if cell.is_summed else [from_input, from_state]
            (h, *others), saved = cell.forward(products, state, layout.axis)
            new = [h if w.w_hr is None else layout.linear(w.w_hr, h), *others]
            return new, [*new, read, h, *saved]

        last, stacks = scan(step, first, [x], reverse=reverse)
        ctx.cell, ctx.layout, ctx.reverse = cell, layout, reverse
        ctx.shapes = [part.shape for part in first]
        ctx.save_for_backward(*w, x, *stacks[len(first) :])
        ctx.set_materialize_grads(False)
        return (*stacks[: len(first)], *last)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> Sequence[Tensor | None]:
        saved, layout, parts = ctx.saved_tensors, ctx.layout, len(ctx.shapes)
        w, sequences, width = _Weights(*saved[:5]), saved[5:], ctx.shapes[0][layout.axis]
        d_steps = {i: d for i, d in enumerate(gradients[:parts]) if d is not None}
        d_last = [
            w.w_hh.new_zeros(shape) if d is None else d
            for shape, d in zip(ctx.shapes, gradients[parts:], strict=True)
        ]
        to_h, to_x = w.w_hh[:, :width].t(), (w.w_hh[:, width:] if w.w_ih is None else w.w_ih).t()
        totals = {name: torch.zeros_like(x) for name, x in w._asdict().items() if x is not None}

        def step(state: Tensors, entries: Tensors) -> tuple[Tensors, Tensors]:
            given = dict(zip(d_steps, entries, strict=False))
            x, read, h, *rest = entries[len(d_steps) :]
            d_h, *d_others = (_plus(d, given.get(i)) for i, d in enumerate(state[:parts]))
            d_new = [d_h if w.w_hr is None else layout.linear(w.w_hr.t(), d_h), *d_others]
            d_products, (direct, *d_others) = ctx.cell.backward(d_new, rest, layout.axis)
            d_input, d_hidden = d_products[0], d_products[-1]
            terms = {
                "w_ih": layout.weight_gradient(d_input, x),
                "w_hh": layout.weight_gradient(d_hidden, read),
                "w_hr": layout.weight_gradient(d_h, h),
                "b_ih": d_input.sum(1 - layout.axis, keepdim=True),
                "b_hh": d_hidden.sum(1 - layout.axis, keepdim=True),
            }
            sums = [total + terms[name] for name, total in zip(totals, state[parts:], strict=True)]
            d_old = [layout.linear(to_h, d_hidden, direct), *d_others]
            return [*d_old, *sums], [layout.linear(to_x, d_input)]

        first, inputs = [*d_last, *totals.values()], [*d_steps.values(), *sequences]
        last, (d_x,) = scan(step, first, inputs, reverse=not ctx.reverse)
        d_weights = dict(zip(totals, last[parts:], strict=True))
        return None, None, None, d_x, *map(d_weights.get, w._fields), *last[:parts]
