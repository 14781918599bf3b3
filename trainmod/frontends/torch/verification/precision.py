"""Running a model in another floating-point type than its code names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trainmod.frontends.torch import compat
from trainmod.frontends.torch.compat import TorchDispatchMode

aten = torch.ops.aten


class Converted(TorchDispatchMode):
    """Convert operands and casts by `dtypes`, so that `x.float()` keeps the chosen precision."""

    def __init__(self, dtypes: Mapping[torch.dtype, torch.dtype]) -> None:
        super().__init__()
        self._dtypes = dict(dtypes)
        self._is_double = torch.float64 in dtypes.values()
        if self._is_double:
            self._dtypes[torch.complex64] = torch.complex128

    def _convert(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            return x.to(self._dtypes[x.dtype]) if x.dtype in self._dtypes else x
        if type(x) is list:
            return [self._convert(item) for item in x]
        return self._dtypes.get(x, x) if isinstance(x, torch.dtype) else x

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_double and func is aten.fake_quantize_per_channel_affine_cachemask.default:
            result, mask = func(args[0].float(), args[1].float(), *args[2:])  # it has no float64
            return result.double(), mask
        if not func.is_view:
            kept = int(compat.schema(func).is_mutable)
            args = (*args[:kept], *map(self._convert, args[kept:]))
            kwargs = {key: x if key == "out" else self._convert(x) for key, x in kwargs.items()}
        if self._is_double and func is aten._grouped_mm.default:
            return _grouped_mm(*args)
        return func(*args, **kwargs)


def _grouped_mm(a: Tensor, b: Tensor, ends: Tensor, *_: Any) -> Tensor:
    """PyTorch has no float64 kernel. The groups divide rows, or the axis that is summed over."""
    cuts = ends.tolist()
    if b.ndim == 3:
        *groups, rest = a.tensor_split(cuts)
        return torch.cat([*map(torch.mm, groups, b), rest @ torch.zeros_like(b[0])])
    if a.ndim == 3:
        return _grouped_mm(b.mT, a.mT, ends).mT
    return torch.stack(list(map(torch.mm, a.tensor_split(cuts, 1), b.tensor_split(cuts)))[:-1])
