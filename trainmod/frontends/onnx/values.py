"""What a name in a running graph stands for, besides a tensor, a list of them, or None."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainmod.arrays import Array
from trainmod.frontends.torch import compat
from trainmod.frontends.torch.snapshot import untraced

# The most entries that a tensor may have to be kept as a `Known`.
MOST_KNOWN = 64
# An int, or while `export` traces dynamic shapes, a `torch.SymInt`.
Size = Any


@dataclass(frozen=True, eq=False)
class Known:
    """A small tensor made only of constants and sizes, whose entries are Python numbers.

    A shape or an axis can be taken from it without reading a tensor, and a dynamic size among its
    entries stays a formula.
    """

    entries: Array
    dtype: torch.dtype

    @classmethod
    def of(cls, items: Sequence[Any], shape: Sequence[int], dtype: torch.dtype) -> Known:
        entries = np.empty(len(items), object)
        for i, item in enumerate(items):
            entries[i] = item
        return cls(entries.reshape(shape), dtype)

    @classmethod
    def read(cls, x: Tensor) -> Known:
        return cls.of(x.reshape(-1).tolist(), x.shape, x.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.entries.shape

    @property
    def is_static(self) -> bool:
        return not any(isinstance(x, torch.SymInt | torch.SymFloat) for x in self.entries.flat)

    def tolist(self) -> Any:
        return self.entries.tolist()

    def cast(self, dtype: torch.dtype) -> Known:
        with untraced():
            return Known.read(self.tensor().to(dtype))

    def tensor(self) -> Tensor:
        if self.is_static:
            return torch.tensor(list(self.entries.flat), dtype=self.dtype).reshape(self.shape)
        wide = torch.float32 if self.dtype.is_floating_point else torch.int64
        parts = [torch.scalar_tensor(x, dtype=wide) for x in self.entries.flat]
        return torch.stack(parts).reshape(self.shape).to(self.dtype)


@dataclass(frozen=True, eq=False)
class Levels:
    """A quantised tensor's integers held as floats, so that a gradient can pass through them."""

    floats: Tensor
    dtype: torch.dtype

    @property
    def shape(self) -> torch.Size:
        return self.floats.shape

    def tolist(self) -> Any:
        return self.tensor().tolist()

    def tensor(self) -> Tensor:
        return self.floats.to(self.dtype)


def as_tensor(value: Any) -> Any:
    """`value` as a tensor, a list of tensors, or None."""
    if isinstance(value, list):
        return [as_tensor(item) for item in value]
    return value.tensor() if isinstance(value, Known | Levels) else value


def single(numbers: Any) -> Any:
    """The one number of a tensor that may have any rank."""
    while isinstance(numbers, list):
        (numbers,) = numbers
    return numbers


def listed(numbers: Any) -> list[Any]:
    return numbers if isinstance(numbers, list) else [numbers]


def always(fact: Any) -> bool:
    """Whether a comparison of sizes holds whatever the dynamic sizes are."""
    return bool(compat.statically_known_true(fact))


def branch(fact: Any) -> bool:
    """Whether a comparison of sizes holds. An export then takes only the sizes that agree."""
    if isinstance(fact, torch.SymBool) and compat.hint(fact) is not None:
        return bool(compat.symbol_table(fact).branch(fact))
    return bool(fact)


def is_traced(x: Any) -> bool:
    """Whether `x` is a tensor that `export` is tracing, so that its value may not be there."""
    return isinstance(x, Tensor) and isinstance(x.detach(), compat.FakeTensor)
