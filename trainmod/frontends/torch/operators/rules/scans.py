"""Running products and extremes, in a number of steps that is logarithmic in the length."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainmod.frontends.torch import compat
from trainmod.frontends.torch.operators.rules.registry import decomposition

State = tuple[Tensor, ...]

_LONGEST = 1 << 24


def scan(combine: Callable[[State, State], State], state: State, axis: int) -> State:
    """Each entry combined with all before it. `combine(earlier, later)` must be associative."""
    if state[0].ndim == 0:
        return tuple(x.clone() for x in state)
    size: Any = state[0].shape[axis]
    longest = size if isinstance(size, int) else _longest(size)
    place = torch.arange(size)
    shape = (-1,) + (1,) * (state[0].ndim - 1 - axis % state[0].ndim)
    for bit in range(max(longest - 1, 1).bit_length()):
        source = place - (1 << bit)
        earlier = tuple(x.index_select(axis, source.clamp_min(0)) for x in state)
        pairs = zip(combine(earlier, state), state, strict=True)
        state = tuple(torch.where((source >= 0).view(shape), new, old) for new, old in pairs)
    return state


def _longest(size: Any) -> int:
    bound = compat.upper_bound(size)
    # For a size with no bound, the comparison becomes a condition that every batch must meet.
    if bound > _LONGEST and size > _LONGEST:
        raise NotImplementedError(f"it runs over more than {_LONGEST} entries")
    return int(min(bound, _LONGEST))


def _running_extreme(name: str, wins: Callable[[Tensor, Tensor], Tensor]) -> None:
    def combine(earlier: State, later: State) -> State:
        is_later = wins(later[0], earlier[0]) | later[0].isnan()
        return tuple(torch.where(is_later, b, a) for a, b in zip(earlier, later, strict=True))

    @decomposition(name)
    def running(x: Tensor, dim: int) -> State:
        return scan(combine, (x, torch.ones_like(x, dtype=torch.int64).cumsum(dim) - 1), dim)


_running_extreme("cummax", torch.ge)
_running_extreme("cummin", torch.le)


@decomposition("logcumsumexp", "_logcumsumexp")
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    return scan(lambda a, b: (torch.logaddexp(a[0], b[0]),), (x,), dim)[0]
