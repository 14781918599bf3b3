"""Python code in torch that reads values or hides its steps, and what replaces it in a trace."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import constraints

from trainmod.frontends.torch import compat
from trainmod.frontends.torch.operators.composites import packed
from trainmod.frontends.torch.process import replaced_here


def _batch_norm(original: Callable[..., Tensor], layer: Any, input: Tensor) -> Tensor:
    """With `momentum=None`, the statistics are a plain average over all batches so far."""
    averages = layer.momentum is None and layer.training and layer.track_running_stats
    if not averages:
        return original(layer, input)
    compat.check_input_rank(layer, input)
    running = layer.running_mean, layer.running_var
    mean, variance = map(torch.zeros_like, running)
    result = F.batch_norm(input, mean, variance, layer.weight, layer.bias, True, 1.0, layer.eps)
    layer.num_batches_tracked.add_(1)
    for old, new in zip(running, (mean, variance), strict=True):
        old.add_((new - old) / layer.num_batches_tracked)
    return result


def _is_causal(original: Callable[..., bool], mask: Any, is_causal: Any = None, *size: Any) -> bool:
    """A mask that turns out to be causal only saves time: applying it gives the same."""
    return is_causal is True if isinstance(mask, Tensor) else original(mask, is_causal, *size)


def _linear_loss(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Any,
    classes: Any,
    reduction: str,
    ignored: int,
    *_: Any,
) -> list[Tensor]:
    """A linear layer and its cross-entropy, not in chunks."""
    logits = F.linear(x, weight, bias)
    return [F.cross_entropy(logits, target, classes, ignore_index=ignored, reduction=reduction)]


def _unreduced_linear_loss(
    x: Tensor, weight: Tensor, target: Tensor, bias: Any, classes: Any, ignored: int, *_: Any
) -> Tensor:
    (losses,) = _linear_loss(x, weight, target, bias, classes, reduction="none", ignored=ignored)
    return losses


def _is_on_simplex(_: object, x: Tensor) -> Tensor:
    """PyTorch allows the sum an error of 1e-6, which another order of adding may pass."""
    return (x >= 0).all(-1) & ((x.sum(-1) - 1).abs() < 1e-4)


@contextlib.contextmanager
def patched() -> Iterator[None]:
    """Put the replacements in place, for this thread."""
    batch_norm = functools.partial(_batch_norm, compat.BATCH_NORM_FORWARD.get())
    is_causal = functools.partial(_is_causal, compat.DETECT_CAUSAL_MASK.get())
    hidden_size = functools.partial(packed.expected_size, nn.RNNBase.get_expected_hidden_size)
    cell_size = functools.partial(packed.expected_size, nn.LSTM.get_expected_cell_size)
    with (
        replaced_here(*compat.BATCH_NORM_FORWARD, batch_norm),
        replaced_here(*compat.DETECT_CAUSAL_MASK, is_causal),
        replaced_here(*compat.CHUNKED_LOSS, _linear_loss),
        replaced_here(*compat.CHUNKED_LOSS_UNREDUCED, _unreduced_linear_loss),
        replaced_here(type(constraints.simplex), "check", _is_on_simplex),
        replaced_here(nn.RNNBase, "get_expected_hidden_size", hidden_size),
        replaced_here(nn.LSTM, "get_expected_cell_size", cell_size),
        replaced_here(*compat.ATTENTION_FAST_PATH, False),
    ):
        yield
