"""Which real tensors share memory, and how to take one of them as a view of another."""

from __future__ import annotations

import itertools
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


class Memory:
    """Where a set of named tensors lie. Ask it outside a trace."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._names = list(tensors)
        self._tensors = list(tensors.values())
        self._spans = np.array([_span(x) for x in self._tensors], np.uint64).reshape(-1, 2)

    def shared_with(self, x: Tensor) -> list[str]:
        """The names of those that have an element in common with `x`."""
        start, end = _span(x)
        near = np.flatnonzero((self._spans[:, 0] < end) & (self._spans[:, 1] > start))
        return [self._names[i] for i in near if _overlap(self._tensors[i], x)]

    def under(self, array: Any) -> list[str]:
        """The names of those that a NumPy array starts in."""
        start = array.ctypes.data
        found = np.flatnonzero((self._spans[:, 0] <= start) & (start < self._spans[:, 1]))
        return [self._names[i] for i in found]


def _span(x: Tensor) -> tuple[int, int]:
    if x.layout != torch.strided or x.is_nested or not x.numel() or not x.data_ptr():
        return 0, 0
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size()


def _overlap(a: Tensor, b: Tensor) -> bool:
    return a is b or (a.device == b.device and np.shares_memory(_addresses(a), _addresses(b)))


def _addresses(x: Tensor) -> Any:
    """An array that lies where `x` does, on whichever device. It must never be read."""
    interface = {
        "version": 3,
        "data": (x.data_ptr(), True),
        "typestr": f"|V{x.element_size()}",
        "shape": tuple(x.shape),
        "strides": tuple(stride * x.element_size() for stride in x.stride()),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def dense_strides(x: Tensor) -> tuple[int, ...]:
    """The strides of `x`, or if it has gaps or repeats, those of a copy."""
    if x.is_contiguous():
        return torch.empty(x.shape, device="meta").stride()
    return torch.empty_like(x, device="meta").stride()


def offset_in(whole: Tensor, part: Tensor) -> int | None:
    """At which element of `whole` its view `part` starts; None if it is no view of it."""
    (start, end), (first, last) = _span(whole), _span(part)
    is_dense = whole.is_contiguous() or whole.stride() == dense_strides(whole)
    is_alike = part.dtype == whole.dtype and not (part.is_complex() or part.is_neg())
    offset, rest = divmod(first - start, whole.element_size())
    return offset if is_dense and is_alike and start <= first and last <= end and not rest else None


def view_of(whole: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Tensor:
    """`as_strided` of a dense tensor, by slices and transposes if they can: those cost less."""
    axes = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    axes.sort(key=lambda axis: -strides[axis])
    steps = [whole.numel(), *(strides[axis] for axis in axes), 1]
    if any(outer % inner for outer, inner in itertools.pairwise(steps)):
        return whole.as_strided(shape, strides, offset)
    grid = [outer // inner for outer, inner in itertools.pairwise(steps)]
    starts = [int(start) for start in np.unravel_index(offset, grid)]
    ends = [start + shape[axis] for start, axis in zip(starts, axes, strict=False)]
    if any(end > size for end, size in zip(ends, grid, strict=False)):
        return whole.as_strided(shape, strides, offset)
    stored = whole.permute(sorted(range(whole.ndim), key=lambda axis: -whole.stride()[axis]))
    index: Any = (*map(slice, starts, ends), starts[-1])
    part = stored.view(grid)[index]
    part = part.permute(np.argsort(axes).tolist())
    return part.view([size if axis in axes else 1 for axis, size in enumerate(shape)]).expand(shape)
