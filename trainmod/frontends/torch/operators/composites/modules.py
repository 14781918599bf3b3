"""Python code in torch that reads values or hides its steps, and what replaces it in a trace."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.modules import batchnorm, linear_cross_entropy, transformer

from trainmod.frontends.torch.process import replaced_here


def _batch_norm(original: Callable[..., Tensor], layer: Any, input: Tensor) -> Tensor:
    """With `momentum=None`, the statistics are a plain average over all batches so far."""
    averages = layer.momentum is None and layer.training and layer.track_running_stats
    if not averages:
        return original(layer, input)
    layer._check_input_dim(input)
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


def _unchunked(
    x: Tensor, weight: Tensor, target: Tensor, bias: Any, classes: Any, *options: Any
) -> Tensor:
    reduction, ignored, *_ = options
    logits = F.linear(x, weight, bias)
    return F.cross_entropy(logits, target, classes, ignore_index=ignored, reduction=reduction)


@contextlib.contextmanager
def patched() -> Iterator[None]:
    forward, detect = batchnorm._BatchNorm.forward, transformer._detect_is_causal_mask
    chunked = "_linear_cross_entropy_batch_chunked"
    with (
        replaced_here(batchnorm._BatchNorm, "forward", functools.partial(_batch_norm, forward)),
        replaced_here(transformer, "_detect_is_causal_mask", functools.partial(_is_causal, detect)),
        replaced_here(linear_cross_entropy, chunked, lambda *args: [_unchunked(*args)]),
        replaced_here(
            linear_cross_entropy,
            f"{chunked}_no_reduction",
            lambda *args: _unchunked(*args[:5], "none", args[5]),
        ),
        replaced_here(Distribution, "_validate_args", False),
        replaced_here(torch.backends.mha, "_is_fastpath_enabled", False),
    ):
        yield
