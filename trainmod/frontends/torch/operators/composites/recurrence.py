"""One direction of one recurrent layer, as a loop forwards and a loop backwards.

A step's tensors are [features, batch]. The runtimes pack the right side of each product anew, and
that is then the small state and not the weight. All the work is written in the loops, the weights'
gradients too: `passes/block_loops.py` chooses what to do for many steps at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from trainmod.frontends.torch import compat
from trainmod.frontends.torch.operators.composites.cells import Cell
from trainmod.frontends.torch.operators.composites.loops import Tensors, scan

# Joining two weights copies them, which pays from about this many steps times examples.
_JOINED_FROM = 64


class Run(NamedTuple):
    """Each part of the state: [time, batch, features] after each step, and after the last."""

    steps: Tensors
    last: Tensors


class _Weights(NamedTuple):
    """A bias is a column. With no `w_ih`, `w_hh` multiplies the state and the input, joined."""

    w_ih: Tensor | None
    w_hh: Tensor
    b_ih: Tensor | None
    b_hh: Tensor | None
    w_hr: Tensor | None


def run(cell: Cell, x: Tensor, state: Tensors, weights: Tensors, *, reverse: bool = False) -> Run:
    """Run over `x`, which is [time, batch, features]. `weights` are in the order of torch's."""
    w_ih, w_hh, *rest = weights
    w_hr = rest.pop() if len(rest) % 2 else None
    b_ih, b_hh = [bias[:, None] for bias in rest] or (None, None)
    if cell.is_summed and b_ih is not None:
        b_ih, b_hh = b_ih + b_hh, None
    x, held = x.transpose(1, 2), _Weights(w_ih, w_hh, b_ih, b_hh, w_hr)
    columns = compat.optimization_hint(x.shape[0] * x.shape[2])
    # A narrow input and the bias add next to nothing to the state's product.
    if cell.is_summed and 2 * w_ih.shape[1] <= w_hh.shape[1] and columns >= _JOINED_FROM:
        if b_ih is not None:
            x = torch.cat((x, x.new_ones(x.shape[0], 1, x.shape[2])), 1)
            w_ih = torch.cat((w_ih, b_ih), 1)
        held = _Weights(None, torch.cat((w_hh, w_ih), 1), None, None, w_hr)
    results = _Recurrence.apply(cell, reverse, x, *held, *(part.t() for part in state))
    steps, last = results[: len(state)], results[len(state) :]
    return Run([part.transpose(1, 2) for part in steps], [part.t() for part in last])


def _affine(weight: Tensor, x: Tensor, addend: Tensor | None) -> Tensor:
    return weight @ x if addend is None else torch.addmm(addend, weight, x)


def _plus(x: Tensor, other: Tensor | None) -> Tensor:
    return x if other is None else x + other


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cell: Cell, reverse: bool, x: Tensor, *tensors: Any) -> Tensors:
        w, first = _Weights(*tensors[:5]), tensors[5:]

        def step(state: Tensors, entries: Tensors) -> tuple[Tensors, Tensors]:
            read = state[0] if w.w_ih is not None else torch.cat((state[0], entries[0]))
            from_input = None if w.w_ih is None else _affine(w.w_ih, entries[0], w.b_ih)
            if from_input is None or cell.is_summed:
                products = [_affine(w.w_hh, read, from_input)]
            else:
                products = [from_input, _affine(w.w_hh, read, w.b_hh)]
            (h, *others), saved = cell.forward(products, state)
            new = [h if w.w_hr is None else w.w_hr @ h, *others]
            return new, [*new, read, h, *saved]

        last, stacks = scan(step, first, [x], reverse=reverse)
        ctx.cell, ctx.reverse, ctx.widths = cell, reverse, [part.shape[0] for part in first]
        ctx.save_for_backward(*w, x, *stacks[len(first) :])
        ctx.set_materialize_grads(False)
        return (*stacks[: len(first)], *last)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> Sequence[Tensor | None]:
        saved, widths = ctx.saved_tensors, ctx.widths
        w, sequences, parts = _Weights(*saved[:5]), saved[5:], len(widths)
        batch = sequences[0].shape[2]
        d_steps = {i: d for i, d in enumerate(gradients[:parts]) if d is not None}
        d_last = [
            w.w_hh.new_zeros(width, batch) if d is None else d
            for width, d in zip(widths, gradients[parts:], strict=True)
        ]
        to_h = w.w_hh[:, : widths[0]].t()
        to_x = (w.w_hh[:, widths[0] :] if w.w_ih is None else w.w_ih).t()
        # A bias has a total for each example, until the loop is over.
        totals = {
            name: x.new_zeros(x.shape[0], batch if name.startswith("b") else x.shape[1])
            for name, x in w._asdict().items()
            if x is not None
        }

        def step(state: Tensors, entries: Tensors) -> tuple[Tensors, Tensors]:
            given = dict(zip(d_steps, entries, strict=False))
            x, read, h, *rest = entries[len(d_steps) :]
            d_h, *d_others = (_plus(d, given.get(i)) for i, d in enumerate(state[:parts]))
            d_cell = d_h if w.w_hr is None else w.w_hr.t() @ d_h
            d_products, (direct, *d_others) = ctx.cell.backward([d_cell, *d_others], rest)
            d_input, d_hidden = d_products[0], d_products[-1]
            factors = {"w_ih": (d_input, x), "w_hh": (d_hidden, read), "w_hr": (d_h, h)}
            terms = {name: d @ y.t() for name, (d, y) in factors.items()}
            terms |= {"b_ih": d_input, "b_hh": d_hidden}
            sums = [total + terms[name] for name, total in zip(totals, state[parts:], strict=True)]
            return [_affine(to_h, d_hidden, direct), *d_others, *sums], [to_x @ d_input]

        first, inputs = [*d_last, *totals.values()], [*d_steps.values(), *sequences]
        last, (d_x,) = scan(step, first, inputs, reverse=not ctx.reverse)
        d_weights = {
            name: total.sum(1, keepdim=True) if name.startswith("b") else total
            for name, total in zip(totals, last[parts:], strict=True)
        }
        return None, None, d_x, *map(d_weights.get, w._fields), *last[:parts]
