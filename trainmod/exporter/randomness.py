"""PyTorch's random operators, in terms of one source of uniform numbers.

The tracer's source records a hash in the graph. The verifier's source evaluates that hash, so
PyTorch runs the original model with the very masks that the artifact draws.
"""

from __future__ import annotations

import contextlib
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

aten = torch.ops.aten

# (shape, coarse) -> float32 draws from [0, 1)
Source = Callable[[Sequence[Any], bool], Tensor]


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators for a while, and leave them as they were.

    Torch's always starts alike, so that every run of a model draws the same keys. Python's and
    NumPy's take `seed`: a draw from those would be frozen into the graph, and must be found out.
    """
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(0)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def next_key() -> int:
    """What tells one random call from the next.

    It comes from torch's generator, and not from a counter, because activation checkpointing
    rewinds that generator to draw the same masks again.
    """
    with _disable_current_modes():
        return int(torch.randint(1 << 32, ()))


def _flip(source: Source, x: Tensor, p: Any = 0.5, **_: Any) -> Tensor:
    return (source(x.shape, not isinstance(p, Tensor)) < p).to(x.dtype)


def _dropout(source: Source, x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    keep = source(x.shape, True) < 1 - p
    return x * (keep.to(x.dtype) * (1 / (1 - p) if p < 1 else 0.0)), keep


def _uniform(source: Source, shape: Any, low: float = 0.0, high: float = 1.0) -> Tensor:
    draws = source(shape, False)
    return draws if (low, high) == (0, 1) else draws * (high - low) + low


def _exponential(source: Source, shape: Any, rate: float = 1.0) -> Tensor:
    # Half a step up, so that the logarithm is finite.
    return torch.log(source(shape, False).clamp_min(2.0**-25)) / -rate


def _normal(source: Source, shape: Any, mean: Any = 0.0, std: Any = 1.0) -> Tensor:
    radius = _exponential(source, shape, 0.5).sqrt()
    return radius * torch.cos(source(shape, False) * (2 * math.pi)) * std + mean


def _integers(source: Source, shape: Any, low: int, high: int) -> Tensor:
    return (source(shape, False) * (high - low)).floor().long().clamp_max(high - low - 1) + low


def _new(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda source, shape, dtype=None, **_: draw(source, shape).to(
        dtype or torch.get_default_dtype()
    )


def _like(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda source, x, dtype=None, **_: draw(source, x.shape).to(dtype or x.dtype)


def _in_place(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda source, x, *args, **_: x.copy_(draw(source, x.shape, *args))


def _normal_around(source: Source, mean: Any, std: Any = 1.0, **_: Any) -> Tensor:
    shapes = (x.shape for x in (mean, std) if isinstance(x, Tensor))
    return _normal(source, torch.broadcast_shapes(*shapes), mean, std)


def _randint(source: Source, *args: Any, dtype: Any = None, **_: Any) -> Tensor:
    low, high, shape = (0, *args)[-3:]
    return _integers(source, shape, low, high).to(dtype or torch.int64)


def _rrelu(
    source: Source,
    x: Tensor,
    noise: Tensor,
    low: float = 1 / 8,
    high: float = 1 / 3,
    training: bool = False,
    *_: Any,
) -> Tensor:
    if not training:
        return torch.nn.functional.leaky_relu(x, (low + high) / 2)
    return x * noise.copy_(torch.where(x <= 0, _uniform(source, x.shape, low, high), 1.0))


def _multinomial(source: Source, weights: Tensor, count: int, again: bool = False, **_: Any) -> Any:
    if not again:
        return (weights / _exponential(source, weights.shape)).topk(count).indices
    edges = weights.cumsum(-1)
    draws = source((*weights.shape[:-1], count), False) * edges[..., -1:]
    return torch.searchsorted(edges, draws, right=True).clamp_max(weights.shape[-1] - 1)


def _log_normal(source: Source, shape: Any, mean: float = 1.0, std: float = 2.0) -> Tensor:
    return _normal(source, shape, mean, std).exp()


def _cauchy(source: Source, shape: Any, median: float = 0.0, scale: float = 1.0) -> Tensor:
    return _uniform(source, shape, -math.pi / 2, math.pi / 2).tan() * scale + median


def _geometric(source: Source, shape: Any, p: float) -> Tensor:
    return _exponential(source, shape, -math.log1p(-p)).floor() + 1


def _randint_like(source: Source, x: Tensor, *bounds: int, dtype: Any = None, **_: Any) -> Tensor:
    return _randint(source, *bounds, x.shape, dtype=dtype or x.dtype)


DRAWS: dict[Any, Callable[..., Any]] = {
    aten.native_dropout.default: _dropout,
    aten.bernoulli.p: _flip,
    aten.bernoulli.default: lambda source, p, **_: _flip(source, p, p),
    aten.bernoulli_.float: lambda source, x, p=0.5, **_: x.copy_(_flip(source, x, p)),
    aten.bernoulli_.Tensor: lambda source, x, p, **_: x.copy_(_flip(source, x, p)),
    aten.rand.default: _new(_uniform),
    aten.randn.default: _new(_normal),
    aten.rand_like.default: _like(_uniform),
    aten.randn_like.default: _like(_normal),
    aten.uniform_.default: _in_place(_uniform),
    aten.normal_.default: _in_place(_normal),
    aten.exponential_.default: _in_place(_exponential),
    aten.normal.Tensor_float: _normal_around,
    aten.normal.float_Tensor: _normal_around,
    aten.normal.Tensor_Tensor: _normal_around,
    aten.randint.default: _randint,
    aten.randint.low: _randint,
    aten.normal.float_float: lambda source, mean, std, shape, **_: _normal(
        source, shape, mean, std
    ),
    aten.log_normal_.default: _in_place(_log_normal),
    aten.cauchy_.default: _in_place(_cauchy),
    aten.geometric_.default: _in_place(_geometric),
    aten.randint_like.default: _randint_like,
    aten.randint_like.low_dtype: _randint_like,
    aten.multinomial.default: _multinomial,
    aten.rrelu_with_noise.default: _rrelu,
    aten.rrelu_with_noise_.default: lambda source, x, *args: x.copy_(_rrelu(source, x, *args)),
    aten.randperm.default: lambda source, n, **_: source((n,), False).argsort(stable=True),
}
