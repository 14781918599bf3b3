"""Operators whose result's shape depends on values: fine where those values are constants."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trainmod.frontends.torch import compat
from trainmod.frontends.torch.compat import OpOverload, tree_leaves, tree_map_only

# The real contents of a traced tensor, or None if they change from step to step.
Contents = Callable[[Tensor], Tensor | None]

# Computes a call with fixed shapes. It is None where the shapes change from step to step.
Fixed = Callable[[], Any] | None


def _masked_select(contents: Contents, _: OpOverload, x: Tensor, mask: Tensor, **__: Any) -> Fixed:
    if contents(mask) is None:
        return None
    return lambda: torch.ops.aten.index(*_flat_selection(x, mask))


def _index(contents: Contents, op: OpOverload, x: Tensor, indices: Any, **_: Any) -> Fixed:
    masks = [index for index in indices if _is_mask(index)]
    if not masks or any(contents(mask) is None for mask in masks):
        return None
    return lambda: op(x, _as_positions(indices))


def _computed_now(contents: Contents, op: OpOverload, *args: Any, **kwargs: Any) -> Fixed:
    """An operator of constants alone, whose result is then a constant."""
    if kwargs.get("output_size") is not None:
        return None
    real = tree_map_only(Tensor, contents, args)
    if any(a is None and b is not None for a, b in zip(real, args, strict=True)):
        return None
    with compat.no_dispatch_modes():
        results = op(*real, **kwargs)
    return lambda: tree_map_only(Tensor, torch.clone, results)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _flat_selection(x: Tensor, mask: Tensor) -> tuple[Tensor, list[Tensor]]:
    x, mask = (t.flatten() for t in torch.broadcast_tensors(x, mask))
    return x, [mask]


def _as_positions(indices: Sequence[Any]) -> list[Tensor | None]:
    return tree_leaves([i.nonzero().unbind(1) if _is_mask(i) else i for i in indices])


SELECTIONS: dict[str, Callable[..., Fixed]] = {
    "aten::masked_select": _masked_select,
    "aten::index": _index,
    "aten::nonzero": _computed_now,
    "aten::repeat_interleave": _computed_now,
    "aten::bincount": _computed_now,
    "aten::_unique": _computed_now,
    "aten::_unique2": _computed_now,
    "aten::unique_consecutive": _computed_now,
}
