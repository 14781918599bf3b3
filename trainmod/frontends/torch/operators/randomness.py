"""PyTorch's random operators, in terms of one source of uniform numbers.

The tracer's source records a hash of the hidden state in the graph.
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

from trainmod.frontends.torch import compat

# (shape, coarse) -> float32 draws from [0, 1)
Source = Callable[[Sequence[Any], bool], Tensor]
Draw = Callable[..., Tensor]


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
    with compat.no_dispatch_modes():
        return int(torch.randint(1 << 32, ()))


def _coins(source: Source, shape: Any, p: Any) -> Tensor:
    # With coarse draws, rare outcomes would come in clumps.
    return source(shape, isinstance(p, float) and 0.01 <= p <= 0.99) < p


def _flip(source: Source, x: Tensor, p: Any = 0.5, **_: Any) -> Tensor:
    return _coins(source, x.shape, p).to(x.dtype)


def _dropout(source: Source, x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    if p == 1:  # PyTorch draws nothing
        return x * 0, torch.zeros_like(x, dtype=torch.bool)
    keep = _coins(source, x.shape, 1 - p)
    return x * (keep.to(x.dtype) * (1 / (1 - p))), keep


def _uniform(source: Source, shape: Any, low: float = 0.0, high: float = 1.0) -> Tensor:
    draws = source(shape, False)
    return draws if (low, high) == (0, 1) else draws * (high - low) + low


def _exponential(source: Source, shape: Any, rate: float = 1.0) -> Tensor:
    # Half a step up, so that the logarithm is finite.
    return torch.log(source(shape, False).clamp_min(2.0**-25)) / -rate


def _normal(source: Source, shape: Any, mean: Any = 0.0, std: Any = 1.0) -> Tensor:
    radius = _exponential(source, shape, 0.5).sqrt()
    return radius * torch.cos(source(shape, False) * (2 * math.pi)) * std + mean


def _bits(source: Source, shape: Any, count: int) -> Tensor:
    """Integers below 2 ** count. A uniform number has only 24 bits, so it may take several."""
    width = min(count, 24)
    low = (source(shape, False) * 2**width).long()
    return low if count == width else _bits(source, shape, count - width) * 2**width + low


def _integers(source: Source, shape: Any, low: Any, high: Any) -> Tensor:
    span = high - low
    if isinstance(span, int) and span >= 2**63:
        return _integers(source, shape, 0, span // 2) + _bits(source, shape, 1) * (span // 2) + low
    # Spare bits keep the remainders about equally likely. A dynamic size is below 2 ** 32.
    count = min(span.bit_length() + 16, 63) if isinstance(span, int) else 48
    return _bits(source, shape, count).fmod(span) + low


def _typed(draw: Draw, dtype: torch.dtype, source: Source, shape: Any, *options: Any) -> Tensor:
    """`draw`'s numbers as `dtype`."""
    if dtype.is_complex:
        real, imaginary = (draw(source, shape, *options) for _ in range(2))
        if draw is _normal:  # the two parts share the variance
            mean = options[0] if options else 0.0
            real, imaginary = ((x - mean) * math.sqrt(0.5) + mean for x in (real, imaginary))
        return torch.complex(real, imaginary).to(dtype)
    if draw is _uniform and dtype.itemsize == 2 and options in ((), (0, 1)):
        rounded = source(shape, False).to(dtype)
        return rounded.masked_fill(rounded == 1, 0)
    return draw(source, shape, *options).to(dtype)


def _new(draw: Draw) -> Draw:
    def new(source: Source, *args: Any, dtype: Any = None, **_: Any) -> Tensor:
        *options, shape = args
        return _typed(draw, dtype or torch.get_default_dtype(), source, shape, *options)

    return new


def _like(draw: Draw) -> Draw:
    return lambda source, x, dtype=None, **_: _typed(draw, dtype or x.dtype, source, x.shape)


def _in_place(draw: Draw) -> Draw:
    return lambda source, x, *args, **_: x.copy_(_typed(draw, x.dtype, source, x.shape, *args))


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
    rate = -math.log1p(-p)
    # Float32 holds only the high bits of a long wait. The low ones are as good as uniform.
    spare = max(0, math.floor(-math.log2(rate)) - 14)
    high = _exponential(source, shape, rate * 2**spare).long() * 2**spare
    return (high + _bits(source, shape, spare) if spare else high) + 1


def _permutation(source: Source, count: Any, dtype: Any = None, **_: Any) -> Tensor:
    # Keys of 24 bits would often be equal, and leave their entries in order.
    return _bits(source, (count,), 48).argsort(stable=True).to(dtype or torch.int64)


def _randint_like(source: Source, x: Tensor, *bounds: int, dtype: Any = None, **_: Any) -> Tensor:
    return _randint(source, *bounds, x.shape, dtype=dtype or x.dtype)


_DRAWS: dict[str, Callable[..., Any]] = {
    "native_dropout.default": _dropout,
    "bernoulli.p": _flip,
    "bernoulli.default": lambda source, p, **_: _flip(source, p, p),
    "bernoulli_.float": lambda source, x, p=0.5, **_: x.copy_(_flip(source, x, p)),
    "bernoulli_.Tensor": lambda source, x, p, **_: x.copy_(_flip(source, x, p)),
    "rand.default": _new(_uniform),
    "randn.default": _new(_normal),
    "rand_like.default": _like(_uniform),
    "randn_like.default": _like(_normal),
    "uniform_.default": _in_place(_uniform),
    "normal_.default": _in_place(_normal),
    "exponential_.default": _in_place(_exponential),
    "normal.Tensor_float": _normal_around,
    "normal.float_Tensor": _normal_around,
    "normal.Tensor_Tensor": _normal_around,
    "randint.default": _randint,
    "randint.low": _randint,
    "normal.float_float": _new(_normal),
    "log_normal_.default": _in_place(_log_normal),
    "cauchy_.default": _in_place(_cauchy),
    "geometric_.default": _in_place(_geometric),
    "randint_like.default": _randint_like,
    "randint_like.low_dtype": _randint_like,
    "multinomial.default": _multinomial,
    "rrelu_with_noise.default": _rrelu,
    "rrelu_with_noise_.default": lambda source, x, *args: x.copy_(_rrelu(source, x, *args)),
    "randperm.default": _permutation,
}

# These operators take a generator in an overload of its own, and draw from the hash too.
_WITHOUT_GENERATOR = {
    "rand.generator": "rand.default",
    "randn.generator": "randn.default",
    "rand_like.generator": "rand_like.default",
    "randn_like.generator": "randn_like.default",
    "randint.generator": "randint.default",
    "randint.low_generator": "randint.low",
    "randint_like.generator": "randint_like.default",
    "randint_like.low_generator_dtype": "randint_like.low_dtype",
    "randperm.generator": "randperm.default",
}
_DRAWS |= {overload: _DRAWS[plain] for overload, plain in _WITHOUT_GENERATOR.items()}
DRAWS = compat.by_overload(_DRAWS)
