"""Reading and writing by a mask. A write needs no selection, nor does its gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainmod.frontends.torch import compat


def select(x: Tensor, mask: Tensor) -> Tensor:
    """`masked_select`, whose own gradient takes no dynamic size."""
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten()[mask.flatten()]


def put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Any:
    """NotImplemented, unless the one index is a mask."""
    if not _is_one_mask(indices):
        return NotImplemented
    axis, mask = next((i, index.bool()) for i, index in enumerate(indices) if index is not None)
    before, after = x.shape[:axis], x.shape[axis + mask.ndim :]
    for size, wanted in zip(mask.shape, x.shape[axis : axis + mask.ndim], strict=True):
        compat.check_index(size == wanted, lambda: f"a mask does not fit shape {x.shape}")
    rank = axis + 1 + len(after)
    values = values.reshape((*(1,) * rank, *values.shape)[-rank:])
    if not isinstance(values.shape[axis], int) or values.shape[axis] != 1:
        if compat.running_node_number() is None:
            fits = mask.sum() == values.shape[axis]
            compat.check_tensor(fits, "the mask must select one place for each value")
        # The nth selected place takes the nth value.
        nth = torch.where(mask.flatten(), mask.flatten().cumsum(0), 0)
        values = torch.constant_pad_nd(values, (0, 0) * len(after) + (1, 0)).index_select(axis, nth)
    flat = x.reshape(*before, math.prod(mask.shape), *after)
    chosen = mask.reshape(-1, *(1,) * len(after))
    return torch.where(chosen, flat + values if accumulate else values, flat).view(x.shape)


def put_in_place(x: Tensor, indices: Sequence[Tensor | None], *rest: Any) -> Any:
    return x.copy_(put(x.clone(), indices, *rest)) if _is_one_mask(indices) else NotImplemented


def _is_one_mask(indices: Sequence[Tensor | None]) -> bool:
    return [i.dtype for i in indices if i is not None] in ([torch.bool], [torch.uint8])
