"""Whether the artifact's draws could have come from PyTorch's operator with the same arguments."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainmod.arrays import Array

# Each number is ranked among this many that PyTorch draws for the same entry.
_RIVALS = 7
_ENOUGH = 4096
_MOST = 1 << 15
_MOST_RESAMPLES = 127
_FALSE_ALARM = 1e-9


class Distributions:
    """A rank test. It draws more numbers the first time that it meets an operator's arguments."""

    def __init__(self) -> None:
        self._met: set[Hashable] = set()
        self._ties = np.random.default_rng(0)
        self._state = torch.Generator().manual_seed(0).get_state()

    def fits(
        self, func: Any, args: Any, kwargs: Any, values: Array, resamples: Iterator[Array]
    ) -> bool:
        """Whether `values`, and `resamples` of them, are spread as the results of this call are."""
        # Not every overload takes a generator.
        state = torch.get_rng_state()
        torch.set_rng_state(self._state)
        try:
            return self._fits(func, args, kwargs, values, resamples)
        finally:
            self._state = torch.get_rng_state()
            torch.set_rng_state(state)

    def _fits(
        self, func: Any, args: Any, kwargs: Any, values: Array, resamples: Iterator[Array]
    ) -> bool:
        samples = [values]
        kind = (func, *(x for x in args if isinstance(x, int | float)))
        if kind not in self._met:
            self._met.add(kind)
            samples += itertools.islice(
                resamples, min(_ENOUGH // max(values.size, 1), _MOST_RESAMPLES)
            )
        if not all(np.isfinite(x).all() for x in samples):
            return bool(not np.isfinite(self._theirs(func, args, kwargs, values.size)).all())
        ranks = []
        for sample in samples:
            rivals = np.stack([self._theirs(func, args, kwargs, _MOST) for _ in range(_RIVALS)])
            ours = sample.reshape(-1)[:_MOST].astype(np.float32)
            # Where there is no spread, rounding in the operands would decide the rank.
            rivals = np.where(np.isclose(rivals, ours, 1e-4, 1e-6).all(0), ours, rivals)
            ties = self._ties.integers((rivals == ours).sum(0) + 1)
            ranks.append((rivals < ours).sum(0) + ties)
        # In halves too, or numbers in sorted order would pass for a shuffle.
        table = np.stack(ranks)
        return all(map(_is_uniform, (table, *np.array_split(table, 2, axis=1))))

    def _theirs(self, func: Any, args: Any, kwargs: Any, most: int) -> Array:
        """The first `most` of the numbers that PyTorch draws."""
        if _fills(func):
            is_alike = not any(isinstance(x, Tensor) for x in args[1:])
            shape = (min(args[0].numel(), most),) if is_alike else args[0].shape
            args = (args[0].new_empty(shape), *args[1:])
        kwargs = {name: None if name == "generator" else x for name, x in kwargs.items()}
        kwargs |= {"out": torch.empty_like(kwargs["out"])} if "out" in kwargs else {}
        result = func(*args, **kwargs)
        result = torch.view_as_real(result) if result.is_complex() else result
        return result.reshape(-1)[:most].float().numpy(force=True)


def _fills(func: Any) -> bool:
    """Whether the operator takes only a shape and a type from its first argument."""
    name = func.__name__.partition(".")[0]
    return bool(name.endswith(("_", "_like")))


def _is_uniform(ranks: Array) -> bool:
    """By the Dvoretzky-Kiefer-Wolfowitz inequality."""
    if not ranks.size:
        return True
    shares = np.bincount(ranks.reshape(-1), minlength=_RIVALS + 1).cumsum() / ranks.size
    distance = np.abs(shares - np.arange(1, _RIVALS + 2) / (_RIVALS + 1)).max()
    return bool(distance <= math.sqrt(math.log(2 / _FALSE_ALARM) / (2 * ranks.size)))
