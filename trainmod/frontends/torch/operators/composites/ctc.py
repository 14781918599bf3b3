"""The connectionist temporal classification loss, unrolled over time. Lengths may be inputs."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from trainmod.frontends.torch.operators.composites.recurrent import unrolled_length

# The logarithm of zero, but finite, so that a difference of two is not NaN.
_NEVER = -1e30
_NONE, _MEAN, _SUM = range(3)


def _path_sums(scores: Tensor, states: Tensor) -> Tensor:
    """[time + 1, batch, states]: the log-probability of each state after so many frames."""
    skip = torch.where(F.pad(states, (2, 0))[:, :-2] != states, 0.0, _NEVER)
    first = torch.where(torch.arange(states.shape[1]) == 0, 0.0, _NEVER)
    sums, frames = [first.expand(states.shape)], scores.shape[0]
    steps = torch.arange(unrolled_length(frames, "a CTC loss")).clamp_max(frames - 1)
    for score in scores.index_select(0, steps).unbind(0):
        padded = F.pad(sums[-1], (2, 0), value=_NEVER)
        a, b, c = sums[-1], padded[:, 1:-1], padded[:, :-2] + skip
        top = a.maximum(b).maximum(c)
        sums.append(((a - top).exp() + (b - top).exp() + (c - top).exp()).log() + top + score)
    return torch.stack(sums).index_select(0, torch.arange(frames + 1))


def _mirrored(x: Tensor, axis: int, place: Tensor, length: Tensor) -> Tensor:
    """Each example's first `length` entries, in reverse."""
    return x.gather(axis, (length - 1 - place).clamp_min(0).expand(x.shape))


class _Ctc(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, states: Tensor, frames: Tensor, last: Tensor, zero_infinity: bool
    ) -> Tensor:
        scores = x.gather(2, states.expand(x.shape[0], *states.shape)).clamp_min(_NEVER)
        before = _path_sums(scores, states)
        end = before.gather(0, frames[:, None].expand(1, *states.shape))[0]
        on_blank, on_label = (F.pad(end, (1, 0), value=_NEVER).gather(1, last + i) for i in (1, 0))
        total = torch.logaddexp(on_blank, on_label)
        ctx.save_for_backward(x, states, frames, last, scores, before[1:], total)
        ctx.zero_infinity = zero_infinity
        return torch.where(total < _NEVER / 2, 0.0 if zero_infinity else math.inf, -total)[:, 0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, states, frames, last, scores, before, total = ctx.saved_tensors
        time, state = torch.arange(x.shape[0])[:, None, None], torch.arange(states.shape[1])

        def mirrored(y: Tensor) -> Tensor:
            return _mirrored(_mirrored(y, 0, time, frames[:, None]), 2, state, last + 1)

        after = mirrored(_path_sums(mirrored(scores), _mirrored(states, 1, state, last + 1))[1:])
        visits = torch.where(state <= last, (before + after - scores - total).exp(), 0.0)
        visits = torch.zeros_like(x).scatter_add(2, states.expand(visits.shape), visits)
        # PyTorch's gradient has this first term, which a log-softmax before it takes away again.
        slope = (x.exp() - visits) * gradient[:, None]
        slope = torch.where(total < _NEVER / 2, 0.0 if ctx.zero_infinity else math.nan, slope)
        return torch.where(time < frames[:, None], slope, 0.0), None, None, None, None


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
    losses: Tensor = _Ctc.apply(x, states, frames, 2 * lengths[:, None], zero_infinity)
    if reduction == _NONE:
        return losses if log_probs.ndim == 3 else losses[0]
    return (losses / lengths.clamp_min(1)).mean() if reduction == _MEAN else losses.sum()
