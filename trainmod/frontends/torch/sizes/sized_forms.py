"""Our own forms of torch functions that fix a dynamic size. Each may return NotImplemented."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import SymInt, Tensor

from trainmod.frontends.torch import compat
from trainmod.frontends.torch.compat import statically_known_true, tree_leaves
from trainmod.frontends.torch.operators.composites import pooling
from trainmod.frontends.torch.sizes import sized_views


def _linspace(
    start: Any, end: Any, steps: Any, *, dtype: Any = None, requires_grad: bool = False, **_: Any
) -> Tensor:
    """From the nearer end, as PyTorch does, so that both ends are exact."""
    place = torch.arange(steps)
    first, last = (x if isinstance(x, Tensor) else torch.scalar_tensor(x) for x in (start, end))
    step = (last - first) / torch.scalar_tensor(steps - 1).clamp_min(1)
    is_early = place < torch.sym_max(steps // 2, 1)
    points = torch.where(is_early, first + step * place, last - step * (steps - 1 - place))
    return points.to(dtype or points.dtype).detach().requires_grad_(requires_grad)


def _logspace(
    start: Any, end: Any, steps: Any, base: float = 10.0, *, dtype: Any = None, **_: Any
) -> Tensor:
    points: Tensor = base ** _linspace(start, end, steps)
    return points.to(dtype or points.dtype)


def _cosine_window(*weights: float) -> Callable[..., Tensor]:
    def window(window_length: Any, periodic: bool = True, *more: Any, **options: Any) -> Any:
        if more or options.keys() - {"dtype", "device"}:
            return NotImplemented
        period = torch.scalar_tensor(window_length if periodic else window_length - 1)
        angle = torch.arange(window_length) * (2 * math.pi / period.clamp_min(1))
        total = sum(weight * (i * angle).cos() for i, weight in enumerate(weights))
        return torch.where(torch.scalar_tensor(window_length) > 1, total, 1.0)

    return window


def _whole_pool(reduce: Callable[[Tensor], Tensor], rank: int) -> Callable[..., Any]:
    """Pooling whose one window is the whole of the last `rank` axes."""

    def pool(input: Tensor, kernel_size: Any, stride: Any = None, *more: Any, **rest: Any) -> Any:
        kernel = kernel_size if isinstance(kernel_size, Sequence) else (kernel_size,) * rank
        pairs = zip(kernel, input.shape[-rank:], strict=False)
        is_whole = len(kernel) == rank and all(statically_known_true(a == b) for a, b in pairs)
        is_whole = is_whole and any(isinstance(size, SymInt) for size in kernel)
        is_plain = not more and rest.pop("dilation", 1) == 1 and not any(rest.values())
        if not (is_whole and is_plain):
            return NotImplemented
        return reduce(input.flatten(-rank)).view(*input.shape[:-rank], *(1,) * rank)

    return pool


def _adaptive_avg_pool1d(input: Tensor, output_size: Any) -> Any:
    if not sized_views.is_dynamic([output_size]):
        return NotImplemented
    (length,) = tree_leaves(output_size)
    return F.adaptive_avg_pool2d(input.unsqueeze(-2), (1, length)).squeeze(-2)


def _adaptive_max_pool1d(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
    if return_indices or not sized_views.is_dynamic([output_size]):
        return NotImplemented
    return pooling.adaptive_max_pool(input, tree_leaves(output_size))[0]


def _interpolate(input: Tensor, size: Any = None, *_: Any, **options: Any) -> Any:
    is_area = options.get("mode") == "area" and input.ndim == 3
    return _adaptive_avg_pool1d(input, size) if is_area else NotImplemented


def _unfold(x: Tensor, dimension: int, size: Any, step: Any) -> Any:
    if not sized_views.is_dynamic([size, step]):
        return NotImplemented
    axis = dimension % x.ndim
    compat.check(size <= x.shape[axis], lambda: f"a window of {size} does not fit")
    starts = torch.arange((x.shape[axis] - size) // step + 1) * step
    return x[(slice(None),) * axis + (starts[:, None] + torch.arange(size),)].movedim(axis + 1, -1)


def _take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return input.flatten().gather(0, indices.flatten())
    x, index = input.movedim(dim, -1), indices.movedim(dim, -1)
    outer = torch.broadcast_shapes(x.shape[:-1], index.shape[:-1])
    index = torch.where(index < 0, index + x.shape[-1], index)
    return x.expand(*outer, -1).gather(-1, index.expand(*outer, -1)).movedim(-1, dim)


def _one_hot(tensor: Tensor, num_classes: Any = -1) -> Any:
    if not isinstance(num_classes, SymInt):
        return NotImplemented
    return F.embedding(tensor, torch.eye(num_classes)).long()


def _split(x: Tensor, split_size: Any, dim: int = 0) -> Any:
    is_regular = isinstance(split_size, int | SymInt)
    if not (is_regular and sized_views.is_dynamic([x.shape[dim], split_size])):
        return NotImplemented
    return sized_views.pieces(x, split_size, dim)


def _chunk(input: Tensor, chunks: int, dim: int = 0) -> Any:
    return _split(input, (input.shape[dim] + chunks - 1) // chunks, dim)


def _tensor_split(input: Tensor, sections: Any = None, dim: int = 0, **others: Any) -> Any:
    size = input.shape[dim]
    if others or not (isinstance(sections, int) and sections > 0 and isinstance(size, SymInt)):
        return NotImplemented
    edges = [i * (size // sections) + torch.sym_min(i, size % sections) for i in range(sections)]
    return tuple(torch.ops.aten.slice(input, dim, *ends) for ends in pairwise([*edges, None]))


def _unbind(input: Tensor, dim: int = 0) -> Any:
    """Of a selection, whose every length is then traced."""
    size = input.shape[dim]
    if not _is_count(size):
        return NotImplemented
    return tuple(input.select(dim, i) for i in range(size))


def _combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Any:
    if r != 2 or not _is_count(input.shape[0]):
        return NotImplemented
    place = torch.arange(input.shape[0])
    is_pair = place[:, None] <= place if with_replacement else place[:, None] < place
    return input[is_pair.nonzero()]


def _isin(elements: Any, test_elements: Any, *, invert: bool = False, **_: Any) -> Any:
    """Torch's form looks at the first of `test_elements`, and a selection may have none."""
    if not (isinstance(elements, Tensor) and isinstance(test_elements, Tensor)):
        return NotImplemented
    if not _is_count(test_elements.numel()):
        return NotImplemented
    return (elements[..., None] == test_elements.flatten()).any(-1) != invert


def _is_count(size: Any) -> bool:
    return isinstance(size, SymInt) and compat.hint(size) is None


def _selected(x: Tensor, index: Any) -> tuple[Tensor, tuple[Any, ...]] | None:
    """`x` with the dynamic integers of `index` applied, and what is left of the index."""
    parts = index if isinstance(index, tuple) else (index,)
    if not any(isinstance(part, SymInt) for part in parts):
        return None
    widths = [_axes_taken(part) for part in parts]
    widths = [x.ndim - sum(widths) if p is ... else n for p, n in zip(parts, widths, strict=True)]
    for i in reversed(range(len(parts))):
        if isinstance(parts[i], SymInt):
            x = x.select(sum(widths[:i]), parts[i])
    return x, tuple(part for part in parts if not isinstance(part, SymInt)) or (...,)


def _axes_taken(part: Any) -> int:
    if isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8):
        return part.ndim
    return 0 if part is None or part is ... or isinstance(part, bool) else 1


def _get_item(x: Tensor, index: Any) -> Any:
    found = _selected(x, index)
    return NotImplemented if found is None else found[0][found[1]]


def _set_item(x: Tensor, index: Any, value: Any) -> Any:
    found = _selected(x, index)
    return NotImplemented if found is None else found[0].__setitem__(found[1], value)


FORMS: dict[Any, Callable[..., Any]] = {
    Tensor.__getitem__: _get_item,
    Tensor.__setitem__: _set_item,
    **dict.fromkeys((torch.split, Tensor.split), _split),
    **dict.fromkeys((torch.chunk, Tensor.chunk), _chunk),
    **dict.fromkeys((torch.tensor_split, Tensor.tensor_split), _tensor_split),
    **dict.fromkeys((torch.unbind, Tensor.unbind), _unbind),
    torch.combinations: _combinations,
    torch.isin: _isin,
    torch.linspace: _linspace,
    torch.logspace: _logspace,
    torch.hann_window: _cosine_window(0.5, -0.5),
    torch.hamming_window: _cosine_window(0.54, -0.46),
    torch.blackman_window: _cosine_window(0.42, -0.5, 0.08),
    F.max_pool1d: _whole_pool(lambda x: x.max(-1).values, 1),
    F.max_pool2d: _whole_pool(lambda x: x.max(-1).values, 2),
    F.avg_pool1d: _whole_pool(lambda x: x.mean(-1), 1),
    F.avg_pool2d: _whole_pool(lambda x: x.mean(-1), 2),
    F.adaptive_avg_pool1d: _adaptive_avg_pool1d,
    F.adaptive_max_pool1d: _adaptive_max_pool1d,
    F.interpolate: _interpolate,
    Tensor.unfold: _unfold,
    **dict.fromkeys((torch.take_along_dim, Tensor.take_along_dim), _take_along_dim),
    F.one_hot: _one_hot,
}
