"""Operators whose result's shape depends on values.

Each is written with fixed shapes, up to a slice whose length is read from a tensor. Where the
values are constants, that length is a plain number.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from trainmod.frontends.torch import compat
from trainmod.frontends.torch.compat import OpOverload, tree_leaves, tree_map_only

# The entries to leave room for in a result that nothing bounds, and how many for each repeated one.
_USUAL_LENGTH = 1024
_USUAL_REPEATS = 8


class Values(Protocol):
    def contents(self, tensor: Tensor) -> Tensor | None:
        """`tensor` as a real one, unless it changes from step to step."""

    def size(self, tensor: Tensor, usual: Any = None) -> Any:
        """The number in `tensor` as a size, with `usual` for its bound if it has no other."""


# Computes a call with other operators. It is None for a call that selects nothing.
Form = Callable[[], Any] | None
Selection = Callable[..., Form]


def _index(_: Values, op: OpOverload, x: Tensor, indices: Any, *rest: Any, **out: Any) -> Form:
    if out or not any(map(_is_mask, indices)):
        return None
    return lambda: op(x, _as_positions(x, indices), *rest)


def _index_put(values: Values, op: OpOverload, x: Tensor, indices: Any, *rest: Any) -> Form:
    """One mask and one value for all that it selects need no positions."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype == torch.bool:
        axis, mask = given[0]
        rows = rest[0].shape[: max(rest[0].ndim - (x.ndim - axis - mask.ndim), 0)]
        if all(isinstance(size, int) and size == 1 for size in rows):
            return None
    return _index(values, op, x, indices, *rest)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _as_positions(x: Tensor, indices: Sequence[Any]) -> list[Tensor | None]:
    positions: list[Tensor | None] = []
    for index in indices:
        if not _is_mask(index):
            positions.append(index)
            continue
        for size, wanted in zip(index.shape, x.shape[len(positions) :], strict=False):
            compat.check_index(size == wanted, lambda: f"a mask does not fit shape {x.shape}")
        positions += index.nonzero().unbind(1)
    return positions


def _nonzero(values: Values, x: Tensor) -> Tensor:
    place = _true_places(values, x.bool().flatten())
    columns: list[Tensor] = []
    for size in reversed(x.shape[1:]):
        divisor = torch.sym_max(size, 1)
        outer = place.div(divisor, rounding_mode="trunc")
        place, columns = outer, [place - outer * divisor, *columns]
    return torch.stack([place, *columns], 1)[:, : x.ndim]


def _true_places(values: Values, mask: Tensor) -> Tensor:
    """Where the vector `mask` is true. Every other place is written to entry 0, and cut off."""
    slots, size = torch.where(mask, mask.cumsum(0), 0), mask.shape[0]
    places = slots.new_zeros(size + 1).scatter(0, slots, torch.arange(size))
    return places[1 : 1 + values.size(mask.sum())].clone()


def _runs(values: Values, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of the runs of equal rows: where each starts, each row's run, and their lengths."""
    place = torch.arange(rows.shape[0])
    is_first = (rows != rows.index_select(0, (place - 1).clamp_min(0))).any(1) | (place == 0)
    starts, run = _true_places(values, is_first), is_first.cumsum(0) - 1
    return starts, run, torch.zeros_like(starts).scatter_add(0, run, torch.ones_like(run))


def _distinct(
    values: Values, x: Tensor, axis: int | None, *, sort: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct entries, or slices along `axis`; each one's place among them; their counts."""
    source, along = (x.flatten(), 0) if axis is None else (x, axis)
    rows = source.movedim(along, 0).unsqueeze(-1).flatten(1)
    order = torch.arange(rows.shape[0])
    for column in reversed(rows.unbind(1)) if sort else ():
        order = order[column[order].sort(stable=True).indices]
    starts, run, lengths = _runs(values, rows[order])
    inverse = torch.zeros_like(run).scatter(0, order, run)
    distinct = source.index_select(along, order[starts])
    return distinct, inverse.view(x.shape) if axis is None else inverse, lengths


def _unique(values: Values, x: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return _distinct(values, x, None, sort=True)


def _unique_consecutive(
    values: Values, x: Tensor, _inverse: Any = None, _counts: Any = None, axis: int | None = None
) -> tuple[Tensor, ...]:
    return _distinct(values, x, axis, sort=False)


def _repeat_interleave(values: Values, repeats: Tensor) -> Tensor:
    """Which entry each place of the result repeats: how many runs have ended before it."""
    compat.check_tensor((repeats >= 0).all(), "repeats cannot be negative")
    usual = torch.sym_max(_USUAL_LENGTH, _USUAL_REPEATS * repeats.shape[0])
    size = values.size(repeats.sum(), usual)
    ends = repeats.cumsum(0).clamp(0, size)
    ended = ends.new_zeros(size + 1).scatter_add(0, ends, torch.ones_like(ends))
    return ended[:size].cumsum(0).to(repeats.dtype)


def _bincount(values: Values, x: Tensor, weights: Tensor | None = None, least: Any = 0) -> Tensor:
    x = x.long()
    length = torch.constant_pad_nd(x + 1, (1, 0)).amax().clamp_min(least)
    size = values.size(length, torch.sym_max(_USUAL_LENGTH, least))
    added = torch.ones_like(x) if weights is None else weights.float()
    return added.new_zeros(size).scatter_add(0, x, added)


def _by_values(form: Callable[..., Any]) -> Selection:
    """`form` of the call. Of constants alone, the result is a constant."""

    @functools.wraps(form)
    def selection(values: Values, op: OpOverload, *args: Any, **kwargs: Any) -> Form:
        if any(x is not None for x in kwargs.values()):  # an `output_size`, or an `out`
            return None
        real = tree_map_only(Tensor, values.contents, args)
        if any(a is None and b is not None for a, b in zip(real, args, strict=True)):
            return lambda: form(values, *args)
        with compat.no_dispatch_modes():
            results = op(*real)
        return lambda: tree_map_only(Tensor, torch.clone, results)

    return selection


SELECTIONS: dict[str, Selection] = {
    "aten::index": _index,
    "aten::index_put": _index_put,
    "aten::_index_put_impl": _index_put,
    "aten::nonzero": _by_values(_nonzero),
    "aten::repeat_interleave": _by_values(_repeat_interleave),
    "aten::bincount": _by_values(_bincount),
    "aten::_unique": _by_values(lambda *args: _unique(*args)[:2]),
    "aten::_unique2": _by_values(_unique),
    "aten::unique_dim": _by_values(lambda v, x, axis, *_: _distinct(v, x, axis, sort=True)),
    "aten::unique_consecutive": _by_values(_unique_consecutive),
}

# These fail in PyTorch on an axis with no entries.
NEED_ENTRIES = {
    f"aten::{name}"
    for name in ("amax", "amin", "aminmax", "argmax", "argmin", "max", "min", "mode")
}


def check_entries(op: OpOverload, arguments: Mapping[str, Any]) -> None:
    """Fail a run in which the reduction `op` is of an empty selection."""
    x, axes = arguments["self"], [i for i in tree_leaves(arguments.get("dim")) if i is not None]
    if "other" in arguments or not x.ndim:
        return
    for size in [x.shape[axis] for axis in axes] or x.shape:
        if isinstance(size, torch.SymInt) and compat.hint(size) is None:
            compat.check(size > 0, lambda: f"{op.overloadpacket.__name__} of an empty selection")
