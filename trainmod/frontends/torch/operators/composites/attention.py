"""Attention as two products and a softmax, with all work on the mask done at the mask's size."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def scaled_dot_product(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = (query * scale) @ key.transpose(-2, -1)
    if is_causal:
        rows, columns = (torch.arange(size) for size in scores.shape[-2:])
        scores = scores + torch.where(columns <= rows[:, None], 0.0, -math.inf)
    sees_nothing = None
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, -math.inf)
        # PyTorch gives zeros, not NaN, to a query that may attend to no key.
        sees_nothing = (attn_mask == -math.inf).all(-1, keepdim=True)
        # Such a query sees the first key instead, so the keys that a causal mask hides stay hidden.
        first_key = torch.where(torch.arange(attn_mask.shape[-1]) == 0, 0.0, -math.inf)
        scores = scores + torch.where(sees_nothing, first_key.to(attn_mask.dtype), attn_mask)
    weights = scores.softmax(-1)
    if dropout_p > 0:
        weights = torch.dropout(weights, dropout_p, True)
    result = weights @ value
    return result if sees_nothing is None else result * ~sees_nothing
