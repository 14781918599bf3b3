"""Operators whose result's shape depends on values: fine where those values are constants."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

# The real contents of a traced tensor, or None if they change from step to step.
Contents = Callable[[Tensor], Tensor | None]

_OF_VALUES_ALONE = {
    *("aten::nonzero", "aten::repeat_interleave", "aten::bincount"),
    *("aten::_unique", "aten::_unique2", "aten::unique_consecutive"),
}


def resolve(func: OpOverload, args: Sequence[Any], kwargs: Any, contents: Contents) -> Any:
    """A function that computes the call with fixed shapes when it is traced, or else None."""
    name = func._schema.name
    if name == "aten::masked_select":
        x, mask = args
        if contents(mask) is None:
            return None
        return lambda: torch.ops.aten.index(*_flat_selection(x, mask))
    if name == "aten::index":
        masks = [index for index in args[1] if _is_mask(index)]
        if not masks or any(contents(mask) is None for mask in masks):
            return None
        return lambda: func(args[0], _as_positions(args[1]))
    if name not in _OF_VALUES_ALONE or kwargs.get("output_size") is not None:
        return None
    real = tree_map_only(Tensor, contents, args)
    if any(a is None and b is not None for a, b in zip(real, args, strict=True)):
        return None
    with _disable_current_modes():
        results = func(*real, **kwargs)
    return lambda: tree_map_only(Tensor, torch.clone, results)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _flat_selection(x: Tensor, mask: Tensor) -> tuple[Tensor, list[Tensor]]:
    x, mask = (t.flatten() for t in torch.broadcast_tensors(x, mask))
    return x, [mask]


def _as_positions(indices: Sequence[Any]) -> list[Tensor | None]:
    return tree_leaves([i.nonzero().unbind(1) if _is_mask(i) else i for i in indices])
