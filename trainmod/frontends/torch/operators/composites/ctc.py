"""The connectionist temporal classification loss, as a loop over time. Lengths may be inputs.

The states of an example are its labels, with a blank before and after each. They are the axis
before the batch, so that a state's neighbours are whole rows.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from trainmod.frontends.torch.operators.composites.loops import Tensors, scan

# The logarithm of zero, but finite, so that a difference of two is not NaN.
_NEVER = -1e30
_NONE, _MEAN, _SUM = range(3)


def _arrivals(sums: Tensor, skip: Tensor) -> tuple[Tensors, Tensor]:
    """The probabilities of coming from 0, 1 and 2 states back, and the log of their unit."""
    padded = torch.cat((sums.new_full((2, sums.shape[1]), _NEVER), sums))
    stay, move, jump = sums, padded[1:-1], padded[:-2] + skip
    top = stay.maximum(move).maximum(jump)
    return [(way - top).exp() for way in (stay, move, jump)], top


def _path_sums(scores: Tensor, skip: Tensor) -> tuple[Tensor, Tensor]:
    """The log-probability of each state before each frame, and after the last."""

    def step(state: Tensors, entries: Tensors) -> tuple[Tensors, Tensors]:
        (stay, move, jump), top = _arrivals(state[0], skip)
        return [(stay + move + jump).log() + top + entries[0]], state

    first = torch.where(torch.arange(skip.shape[0])[:, None] == 0, 0.0, _NEVER)
    (final,), (before,) = scan(step, [first.expand(skip.shape)], [scores])
    return before, final


def _visits(before: Tensor, skip: Tensor, ending: Tensor, frames: Tensor) -> Tensors:
    """The probability that a path is in each state at each frame, and which frames are padding.

    An example starts from `ending` at its last frame. Each state then hands its share back to
    those that it is reached from.
    """

    def step(state: Tensors, entries: Tensors) -> tuple[Tensors, Tensors]:
        (stay, move, jump), _ = _arrivals(entries[0], skip)
        handed, padding = state
        visits = torch.where(padding == 0, ending, handed)
        share, zeros = visits / (stay + move + jump), ending.new_zeros(2, ending.shape[1])
        moved, jumped = (torch.cat((share * way, zeros)) for way in (move, jump))
        return [share * stay + moved[1:-1] + jumped[2:], padding - 1], [visits, padding > 0]

    return scan(step, [ending, before.shape[0] - frames], [before], reverse=True)[1]


class _Ctc(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, states: Tensor, frames: Tensor, last: Tensor, zero_infinity: bool
    ) -> Tensor:
        _, batch, classes = x.shape
        # The lookup fails on a label that is not a class.
        labels = torch.arange(classes).index_select(0, states.flatten()).view(states.shape)
        columns = (labels + torch.arange(batch) * classes).flatten()
        scores = x.flatten(1).t().index_select(0, columns).t().unflatten(1, states.shape)
        skip = torch.where(F.pad(states, (0, 0, 2, 0))[:-2] != states, 0.0, _NEVER)
        before, final = _path_sums(scores.clamp_min(_NEVER), skip)
        end = torch.cat((before, final[None])).gather(0, frames.expand(1, *states.shape))[0]
        end = F.pad(end, (0, 0, 1, 0), value=_NEVER)
        on_blank, on_label = (end.gather(0, last[None] + i)[0] for i in (1, 0))
        total = torch.logaddexp(on_blank, on_label)
        is_impossible = total < _NEVER / 2
        odds = on_blank - on_label
        ctx.save_for_backward(x, columns, frames, last, skip, before, odds, is_impossible)
        ctx.zero_infinity = zero_infinity
        return torch.where(is_impossible, 0.0 if zero_infinity else math.inf, -total)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, columns, frames, last, skip, before, odds, is_impossible = ctx.saved_tensors
        state = torch.arange(skip.shape[0])[:, None]
        ending = torch.where(state == last - 1, (-odds).sigmoid(), 0.0)
        ending = torch.where(state == last, odds.sigmoid(), ending)
        visits, is_padding = _visits(before, skip, ending, frames)
        visits = (
            torch.zeros_like(x).flatten(1).index_add(1, columns, visits.flatten(1)).view(x.shape)
        )
        # PyTorch's gradient has this first term, which a log-softmax before it takes away again.
        slope = (x.exp() - visits) * gradient[:, None]
        slope = torch.where(is_impossible[:, None], 0.0 if ctx.zero_infinity else math.nan, slope)
        return torch.where(is_padding[..., None], 0.0, slope), None, None, None, None


def _padded_labels(targets: Tensor, lengths: Tensor, blank: int) -> Tensor:
    place = torch.arange(targets.shape[-1])
    is_label = place < lengths[:, None]
    if targets.ndim == 1:
        starts = (lengths.cumsum(0) - lengths)[:, None]
        targets = F.pad(targets, (0, 1))[torch.where(is_label, starts + place, 0)]
    return torch.where(is_label, targets, blank)


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int = _MEAN,
    zero_infinity: bool = False,
) -> Tensor:
    x = log_probs if log_probs.ndim == 3 else log_probs[:, None]
    frames, lengths = (
        n.long().reshape(-1)
        if isinstance(n, Tensor)
        else torch.stack([torch.full((), each, dtype=torch.int64) for each in n])
        for n in (input_lengths, target_lengths)
    )
    labels = _padded_labels(targets.long(), lengths, blank)
    states = F.pad(F.pad(labels[..., None], (1, 0), value=blank).flatten(1), (0, 1), value=blank)
    losses: Tensor = _Ctc.apply(x, states.t(), frames, 2 * lengths, zero_infinity)
    if reduction == _NONE:
        return losses if log_probs.ndim == 3 else losses[0]
    return (losses / lengths.clamp_min(1)).mean() if reduction == _MEAN else losses.sum()
