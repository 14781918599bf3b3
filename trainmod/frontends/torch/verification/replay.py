"""Giving eager PyTorch the artifact's random numbers.

PyTorch runs each of its random operators, and the result is then overwritten with what the artifact
drew there. So all that is made of a draw, such as dropout's scaling, is PyTorch's own work.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from trainmod.arrays import Array
from trainmod.frontends.torch.compat import TorchDispatchMode
from trainmod.frontends.torch.verification.distributions import Distributions

aten = torch.ops.aten
_RRELU = (aten.rrelu_with_noise.default, aten.rrelu_with_noise_.default)


class Draw(Protocol):
    """What one of the artifact's random operators gives in one call."""

    # Equal for draws that start from the same position of the generator.
    stream: Hashable
    is_used: bool
    shape: tuple[int, ...]

    def values(self) -> Array: ...

    def resamples(self) -> Iterator[Array]:
        """More values from its formula, with the same operands."""


# From the inputs and the state by name, and the dynamic sizes.
DrawSource = Callable[[Mapping[str, Array], Mapping[str, Array], Mapping[str, int]], Sequence[Any]]


class Replay(TorchDispatchMode):
    """One call of the model, with the backward pass."""

    def __init__(self, draws: Sequence[Draw], distributions: Distributions | None) -> None:
        super().__init__()
        self._waiting = list(draws)
        self._distributions = distributions
        # By the generator's state before it. Checkpointing winds that back to draw the same again.
        self._taken: dict[int, Draw] = {}
        # The states from which a draw that matters began.
        self.positions: set[int] = set()
        self.implausible: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        if func is aten.native_dropout.default and args[2] is not False and 0 < args[1] < 1:
            with self:
                keep = torch.empty_like(args[0], dtype=torch.bool).bernoulli_(1 - args[1])
            return aten.native_dropout_backward(args[0], keep, 1 / (1 - args[1])), keep
        if func in _RRELU:
            return self._rrelu(func, *args, **kwargs)
        generator = kwargs.get("generator") or torch.default_generator
        position = _position(generator)
        result = func(*args, **kwargs)
        if func.overloadpacket is aten.randperm:
            torch.rand((), generator=generator)  # one of a single entry has not moved it
        if isinstance(result, Tensor) and _position(generator) != position:
            self._overwrite(result, position, func, args, kwargs)
        return result

    def _rrelu(
        self,
        func: Any,
        x: Tensor,
        noise: Tensor,
        low: float = 1 / 8,
        high: float = 1 / 3,
        training: bool = False,
        generator: torch.Generator | None = None,
    ) -> Any:
        if not training:
            return func(x, noise, low, high)
        position = _position(generator or torch.default_generator)
        torch.rand((), generator=generator)
        func(x.clone(), noise, low, high, True, generator)
        self._overwrite(noise, position, _slopes, (x, low, high), {})
        return x.mul_(noise) if func is aten.rrelu_with_noise_.default else x * noise

    def _overwrite(self, result: Tensor, position: int, func: Any, args: Any, kwargs: Any) -> None:
        draw = self._take(position, result.numel() * (2 if result.is_complex() else 1))
        # Without a counterpart PyTorch's own numbers stay, and show in any result that they reach.
        if draw is None or not draw.is_used:
            return
        self.positions.add(position)
        values = draw.values()
        if self._distributions and not self._distributions.fits(
            func, args, kwargs, values, draw.resamples()
        ):
            name = "rrelu" if func is _slopes else func
            self.implausible.append(f"the numbers drawn for {name} have another distribution")
        target = torch.view_as_real(result) if result.is_complex() else result
        target.copy_(torch.from_numpy(np.array(values)).reshape(target.shape))

    def _take(self, position: int, count: int) -> Draw | None:
        """The first draw of this size that has not been replayed."""
        earlier = self._taken.get(position)
        streams = {draw.stream for draw in self._taken.values()}
        for draw in self._waiting:
            is_next = draw.stream == earlier.stream if earlier else draw.stream not in streams
            if is_next and math.prod(draw.shape) == count:
                self._waiting.remove(draw)
                self._taken.setdefault(position, draw)
                if draw.is_used or earlier is None:
                    return draw
                break
        return earlier if earlier and math.prod(earlier.shape) == count else None


def _position(generator: torch.Generator) -> int:
    return hash(generator.get_state().numpy().tobytes())


def _slopes(x: Tensor, low: float, high: float) -> Tensor:
    noise = torch.empty_like(x)
    aten.rrelu_with_noise(x, noise, low, high, True)
    return noise
