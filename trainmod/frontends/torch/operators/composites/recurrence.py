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

from trainmod.frontends.torch import compat
from trainmod.frontends.torch.operators.composites import differentiated
from trainmod.frontends.torch.operators.composites.cells import Cell
from trainmod.frontends.torch.operators.composites.loops import Tensors, scan

# Joining two weights copies them, which pays from about this many steps times examples.
_JOINED_FROM = 64
# Fewer examples than this leave too much of a product's vectors empty.
_COLUMNS_FROM = 16
# A gradient below this is dropped, in a loop of so many steps that it could fade that far.
_FADED, _FADES_FROM = 2.0**-100, 128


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
    layer = _Layer(cell, layout, reverse)
    results = [*map(layout.swapped, _Recurrence.apply(layer, x, *held, *first))]
    return Run(results[: len(state)], results[len(state) :])


def _plus(x: Tensor, other: Tensor | None) -> Tensor:
    return x if other is None else x + other


@dataclass(frozen=True)
class _Layer:
    cell: Cell
    layout: _Layout
    reverse: bool

    def step(self, w: _Weights, state: Tensors, x: Tensor) -> tuple[Tensors, Tensors]:
        """The new state, and what the backward step needs."""
        linear, axis = self.layout.linear, self.layout.axis
        if w.w_ih is None:
            read = torch.cat((state[0], x), axis)
            products = [linear(w.w_hh, read)]
        else:
            read = state[0]
            of_input, of_state = linear(w.w_ih, x, w.b_ih), linear(w.w_hh, read, w.b_hh)
            products = [of_state + of_input] if self.cell.is_summed else [of_input, of_state]
        (h, *others), saved = self.cell.forward(products, state, axis)
        return [h if w.w_hr is None else linear(w.w_hr, h), *others], [read, h, *saved]

    def step_back(
        self, w: _Weights, d_state: Tensors, x: Tensor, saved: Tensors
    ) -> tuple[Tensors, Tensor, _Weights]:
        """The gradients of the old state, of `x` and of each weight that a layer can have."""
        layout, (d_h, *d_others), (read, h, *rest) = self.layout, d_state, saved
        d_new = [d_h if w.w_hr is None else layout.linear(w.w_hr.t(), d_h), *d_others]
        d_products, direct, d_kept = self.cell.backward(d_new, rest, layout.axis)
        d_of_input, d_of_state, width = d_products[0], d_products[-1], d_h.shape[layout.axis]
        d_weights = _Weights(
            w_ih=layout.weight_gradient(d_of_input, x),
            w_hh=layout.weight_gradient(d_of_state, read),
            b_ih=d_of_input.sum(1 - layout.axis, keepdim=True),
            b_hh=d_of_state.sum(1 - layout.axis, keepdim=True),
            w_hr=layout.weight_gradient(d_h, h),
        )
        w_ih = w.w_hh[:, width:] if w.w_ih is None else w.w_ih
        d_old = [layout.linear(w.w_hh[:, :width].t(), d_of_state, direct), *d_kept]
        return d_old, layout.linear(w_ih.t(), d_of_input), d_weights


def _operands(tensors: Sequence[Any]) -> tuple[Tensor, _Weights, Tensors]:
    """The input, the weights and the first state."""
    end = 1 + len(_Weights._fields)
    return tensors[0], _Weights(*tensors[1:end]), tensors[end:]


class _Recurrence(torch.autograd.Function):
    """It returns each part of the state after each step, and then after the last."""

    @staticmethod
    def forward(ctx: Any, layer: _Layer, *operands: Any) -> Tensors:
        x, w, first = _operands(operands)

        def step(state: Tensors, entries: Tensors) -> tuple[Tensors, Tensors]:
            new, saved = layer.step(w, state, entries[0])
            return new, [*new, *saved]

        last, stacks = scan(step, first, [x], reverse=layer.reverse)
        ctx.layer, ctx.operands = layer, len(operands)
        ctx.save_for_backward(*operands, *stacks[len(first) :])
        ctx.set_materialize_grads(False)
        return (*stacks[: len(first)], *last)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Sequence[Tensor | None]:
        tensors = ctx.saved_tensors
        operands, saved = tensors[: ctx.operands], tensors[ctx.operands :]
        if torch.is_grad_enabled():
            return None, *_derived_gradients(ctx.layer, operands, gradients)
        return None, *_gradients(ctx.layer, operands, saved, gradients)


def _gradients(
    layer: _Layer, operands: Sequence[Any], saved: Tensors, gradients: Sequence[Tensor | None]
) -> Sequence[Tensor | None]:
    x, w, first = _operands(operands)
    parts = len(first)
    d_steps = {i: d for i, d in enumerate(gradients[:parts]) if d is not None}
    pairs = zip(first, gradients[parts:], strict=True)
    d_last = [torch.zeros_like(part) if d is None else d for part, d in pairs]
    totals = {i: torch.zeros_like(weight) for i, weight in enumerate(w) if weight is not None}
    may_fade = not isinstance(x.shape[0], int) or x.shape[0] >= _FADES_FROM

    def step(state: Tensors, entries: Tensors) -> tuple[Tensors, Tensors]:
        given, (entry, *kept) = dict(zip(d_steps, entries, strict=False)), entries[len(d_steps) :]
        d_state = [_plus(d, given.get(i)) for i, d in enumerate(state[:parts])]
        d_old, d_entry, terms = layer.step_back(w, d_state, entry, kept)
        d_old = [*map(_unless_faded, d_old)] if may_fade else d_old
        sums = [_plus(total, terms[i]) for i, total in zip(totals, state[parts:], strict=True)]
        return [*d_old, *sums], [d_entry]

    state, sequences = [*d_last, *totals.values()], [*d_steps.values(), x, *saved]
    last, (d_x,) = scan(step, state, sequences, reverse=not layer.reverse)
    d_weights = dict(zip(totals, last[parts:], strict=True))
    return d_x, *map(d_weights.get, range(len(w))), *last[:parts]


def _unless_faded(gradient: Tensor) -> Tensor:
    """A gate above a half keeps the least denormal for ever, and those slow Intel's processors."""
    return gradient - gradient.clamp(-_FADED, _FADED)


def _derived_gradients(
    layer: _Layer, operands: Sequence[Any], gradients: Sequence[Tensor | None]
) -> Sequence[Tensor | None]:
    """Gradients that can be differentiated in their turn, as a gradient penalty needs."""
    # Copies, so that none gets a gradient through another that was made of it.
    sources = {i: x.clone() for i, x in enumerate(operands) if x is not None and x.requires_grad}
    x, w, first = _operands([sources.get(i, x) for i, x in enumerate(operands)])
    weights = {name: weight for name, weight in w._asdict().items() if weight is not None}

    def step(state: Tensors, entries: Tensors, shared: Tensors) -> tuple[Tensors, Tensors]:
        new, _ = layer.step(
            w._replace(**dict(zip(weights, shared, strict=True))), state, entries[0]
        )
        return new, new

    last, steps = differentiated.scan(step, first, [x], [*weights.values()], reverse=layer.reverse)
    flowing = [(y, d) for y, d in zip((*steps, *last), gradients, strict=True) if d is not None]
    results, given = zip(*flowing, strict=True)
    found = torch.autograd.grad(results, [*sources.values()], given, create_graph=True)
    return [*map(dict(zip(sources, found, strict=True)).get, range(len(operands)))]
