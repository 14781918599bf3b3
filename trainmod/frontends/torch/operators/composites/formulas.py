"""Short formulas for operators whose own backward is opaque, slow or reads values."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from trainmod.frontends.torch import compat
from trainmod.frontends.torch.operators.rules.scans import scan

_NONE, _MEAN, _SUM = range(3)


def bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    half = (b @ weight.flatten(0, 1).t()).unflatten(-1, weight.shape[:2])
    result: Tensor = (half * a.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


def cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    x = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))
    return scan(lambda a, b: (a[0] * b[0],), (x,), dim)[0]


def _distance(difference: Tensor, p: float) -> Tensor:
    if p == 0 or difference.shape[-1] == 0:
        return ((difference != 0) + difference * 0).sum(-1)
    if p != math.inf:
        norm: Tensor = torch.linalg.vector_norm(difference, p, -1)
        return norm
    # Unlike a norm, a distance gives each of several equal maxima the whole gradient.
    size = difference.abs()
    top = size.detach().amax(-1, keepdim=True)
    return top[..., 0] + ((size - size.detach()) * (size == top)).sum(-1)


def cdist(a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> Tensor:
    return _distance(a.unsqueeze(-2) - b.unsqueeze(-3), p)


def pdist(x: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(x.shape[0], x.shape[0], 1)
    return _distance(x.index_select(0, first) - x.index_select(0, second), p)


def index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    size, trailing = (x.shape[dim], x.ndim - 1 - dim % x.ndim) if x.ndim else (1, 0)
    chosen = torch.zeros(size).index_put((index.reshape(-1),), torch.ones(())) > 0
    return x.masked_fill(chosen.view((size,) + (1,) * trailing if x.ndim else ()), value)


def weight_norm(direction: Tensor, length: Tensor, axis: int = 0) -> Tensor:
    return direction * (length / torch.norm_except_dim(direction, 2, axis))


def multilabel_margin(x: Tensor, targets: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    """An example's labels are those before its first -1."""
    scores, labels = (t.reshape(-1, t.shape[-1] if t.ndim else 1) for t in (x, targets))
    counts = (labels < 0).cumsum(1) == 0
    labels = torch.where(counts, labels, 0)
    is_label = torch.zeros_like(labels).scatter_add(1, labels, counts.long()) > 0
    margins = (1 - scores.gather(1, labels)[:, :, None] + scores[:, None]).relu()
    losses = torch.where(counts[:, :, None] & ~is_label[:, None], margins, 0.0).sum(1).mean(1)
    if reduction == _NONE:
        loss = losses.reshape(x.shape[:-1])
    else:
        loss = losses.mean() if reduction == _MEAN else losses.sum()
    return loss, is_label.to(x.dtype).reshape(targets.shape)


def grouped_mm(x: Tensor, weights: Tensor, offs: Any = None, bias: Any = None, *_: Any) -> Tensor:
    """A mixture of experts' product. To keep shapes fixed, every expert sees every row."""
    if x.ndim != 2 or weights.ndim != 3 or bias is not None:
        raise NotImplementedError("_grouped_mm must multiply rows by a stack of matrices")
    row = torch.arange(x.shape[0])
    group = (offs[:-1] <= row[:, None]).sum(1)
    every = torch.bmm(x.expand(weights.shape[0], *x.shape), weights).flatten(0, 1)
    return every.index_select(0, group * x.shape[0] + row) * (row < offs[-1])[:, None]


SUBSTITUTES = compat.by_overload(
    {
        "_weight_norm.default": weight_norm,
        "bilinear.default": bilinear,
        "embedding_sparse_backward.default": torch.ops.aten.embedding_dense_backward.default,
        "multilabel_margin_loss_forward.default": multilabel_margin,
        "_grouped_mm.default": grouped_mm,
        "cumprod.default": cumprod,
        "_cdist_forward.default": cdist,
        "_pdist_forward.default": pdist,
        "index_fill.int_Scalar": index_fill,
        "index_fill.int_Tensor": index_fill,
    }
)
