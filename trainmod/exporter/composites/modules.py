"""Python code in torch that reads values or hides its steps, and what replaces it in a trace."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributions import Distribution
from torch.nn.modules import batchnorm, linear_cross_entropy, transformer


def _batch_norm(original: Callable[..., Tensor], layer: Any, input: Tensor) -> Tensor:
    """With `momentum=None`, the statistics are a plain average over all batches so far."""
    averages = layer.momentum is None and layer.training and layer.track_running_stats
    if not averages or not isinstance(input, FakeTensor):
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
def _replaced(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def patched() -> Iterator[None]:
    forward, detect = batchnorm._BatchNorm.forward, transformer._detect_is_causal_mask
    chunked = "_linear_cross_entropy_batch_chunked"
    with (
        _replaced(batchnorm._BatchNorm, "forward", lambda m, input: _batch_norm(forward, m, input)),
        _replaced(transformer, "_detect_is_causal_mask", functools.partial(_is_causal, detect)),
        _replaced(linear_cross_entropy, chunked, lambda *args: [_unchunked(*args)]),
        _replaced(
            linear_cross_entropy,
            f"{chunked}_no_reduction",
            lambda *args: _unchunked(*args[:5], "none", args[5]),
        ),
        _replaced(Distribution, "_validate_args", False),
    ):
        yield
