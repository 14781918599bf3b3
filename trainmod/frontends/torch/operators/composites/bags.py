"""`embedding_bag`, whose bags may differ in length from step to step."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from trainmod.frontends.torch.operators.rules.scattering import scatter_extreme

_SUM, _MEAN, _MAX = range(3)


def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor, ...]:
    if scale_grad_by_freq:
        raise NotImplementedError("embedding_bag with scale_grad_by_freq is not supported")
    count, offsets = indices.shape[0], offsets.long()
    bags = offsets.shape[0] - 1 if include_last_offset else offsets.shape[0]
    rows = F.embedding(indices, weight)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[:, None]
    # A first offset that is not 0 gives a bag of -1, which fails the run.
    starts = offsets.new_zeros(count + 1).scatter_add(0, offsets, torch.ones_like(offsets))
    bag = starts[:count].cumsum(0) - 1
    # One spare bag takes the padding, and whatever follows the last offset.
    bag = bag.clamp_max(bags)
    if padding_idx is not None:
        bag = torch.where(indices == padding_idx % weight.shape[0], bags, bag)
    empty = rows.new_zeros(bags + 1, weight.shape[1])
    if mode == _MAX:
        result = _maxima(rows, bag, empty)
    else:
        result = empty.index_add(0, bag, rows)
        if mode == _MEAN:
            sizes = rows.new_zeros(bags + 1).scatter_add(0, bag, rows.new_ones(count))
            result = result / sizes.clamp_min(1)[:, None]
    return result[:bags].clone(), *(offsets.new_zeros(0) for _ in range(3))


def _maxima(rows: Tensor, bag: Tensor, empty: Tensor) -> Tensor:
    """Of equal entries, the first gets the gradient."""
    count, bag = rows.shape[0], bag[:, None].expand(rows.shape)
    best = scatter_extreme(empty, 0, bag, rows.detach(), largest=True)
    is_best = (rows == best.gather(0, bag)) | rows.isnan()
    places = torch.where(is_best, torch.arange(count)[:, None], count)
    no_row = torch.full_like(empty, count, dtype=torch.int64)
    argmax = scatter_extreme(no_row, 0, bag, places, largest=False)
    return F.pad(rows, (0, 0, 0, 1)).gather(0, argmax)
