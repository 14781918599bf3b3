"""Large frozen weights, which PyTorch reads where they are instead of from a copy.

A wider type, or the rounded values that the artifact holds, exist only while one operator runs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainmod.frontends.torch import compat
from trainmod.frontends.torch.compat import TorchDispatchMode
from trainmod.frontends.torch.verification.storage import Memory, end_of, memory_of

# A weight with fewer values is copied.
_LARGE = 1 << 16


@dataclass(eq=False)
class _Loan:
    weight: Tensor
    stored: Callable[[], Tensor] | None
    # Made by the first write, so that the user's memory is never written to.
    copy: Tensor | None = None

    def covers(self, x: Tensor) -> bool:
        starts_inside = x.storage_offset() >= self.weight.storage_offset()
        return starts_inside and end_of(x) <= end_of(self.weight)

    def overlaps(self, x: Tensor) -> bool:
        return x.storage_offset() < end_of(self.weight) and self.weight.storage_offset() < end_of(x)

    def values(self, dtype: torch.dtype) -> Tensor:
        """New memory with the weight's layout, and the values that the artifact holds."""
        weight = self.weight
        with compat.no_dispatch_modes():
            values = weight if self.stored is None else self.stored().reshape(weight.shape)
            if self.stored and values.stride() == weight.stride() and not values.storage_offset():
                return values.to(dtype)
            return torch.empty_strided(weight.shape, weight.stride(), dtype=dtype).copy_(values)

    def view(self, x: Tensor, values: Tensor) -> Tensor:
        offset = x.storage_offset() - self.weight.storage_offset()
        return values.as_strided(x.shape, x.stride(), offset)


class Loans(TorchDispatchMode):
    """The weights that are lent. As a mode, it gives each operator their values.

    Args:
        frozen: The model's tensors that the artifact holds as constants, by FQN.
        changing: Its other tensors. Memory that one of them shares is not lent.
        stored: For a weight that the artifact has rounded, what makes a new tensor of its values.
        dtypes: The type that each is computed in, where that is not its own.
    """

    def __init__(
        self,
        frozen: Mapping[str, Tensor],
        changing: Iterable[Tensor],
        stored: Mapping[str, Callable[[], Tensor]],
        dtypes: Mapping[torch.dtype, torch.dtype],
    ) -> None:
        super().__init__()
        self._dtypes = dtypes
        self._loans: dict[Memory | None, list[_Loan]] = defaultdict(list)
        others = defaultdict(list)
        for x in changing:
            others[memory_of(x)].append(x)
        for name in sorted(frozen, key=lambda name: name not in stored):
            x = frozen[name]
            if memory_of(x) is None or not x.is_cpu or self.holds(x):
                continue
            loan = _Loan(x.data, stored.get(name))
            is_worth_it = name in stored or (x.numel() >= _LARGE and x.is_contiguous())
            if is_worth_it and not any(map(loan.overlaps, others[memory_of(x)])):
                self._loans[memory_of(x)].append(loan)

    def __bool__(self) -> bool:
        return bool(self._loans)

    def holds(self, x: Tensor) -> bool:
        """Whether `x` is a lent weight, or a view of one."""
        return self._loan_of(x) is not None

    def has_changed(self, x: Tensor) -> bool:
        """Whether the model has written other values to the lent weight `x`."""
        loan = self._loan_of(x)
        if loan is None or loan.copy is None:
            return False
        return not loan.copy.allclose(loan.values(loan.copy.dtype), 0, 0, equal_nan=True)

    def _loan_of(self, x: Any) -> _Loan | None:
        return next((loan for loan in self._loans.get(memory_of(x), ()) if loan.covers(x)), None)

    def _operand(self, x: Any, is_written: bool) -> Any:
        if type(x) is list:
            return [self._operand(item, is_written) for item in x]
        loan = self._loan_of(x)
        if loan is None:
            return x
        dtype = self._dtypes.get(x.dtype, x.dtype)
        if is_written and loan.copy is None:
            loan.copy = loan.values(dtype)
        if loan.copy is not None:
            return loan.view(x, loan.copy)
        return x if loan.stored is None else loan.view(x, loan.values(dtype))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        arguments = compat.schema(func).arguments
        written = {a.name for a in arguments if a.alias_info and a.alias_info.is_write}
        args = [self._operand(x, a.name in written) for x, a in zip(args, arguments, strict=False)]
        return func(*args, **{key: self._operand(x, key in written) for key, x in kwargs.items()})
