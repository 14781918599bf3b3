"""Transformers' key-value caches as named tensors. Transformers is used only if the user has."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.export import Dim

from trainmod.errors import ExportError
from trainmod.frontends.torch import compat
from trainmod.frontends.torch.containers import children

# Keys and values are [batch, heads, length, head size].
_LENGTH = 2
_CROSS = "cross_"
_SIDES = {"self_": "self_attention_cache", _CROSS: "cross_attention_cache"}


def _library() -> Any:
    return sys.modules.get("transformers.cache_utils")


def is_cache(x: object) -> bool:
    return _library() is not None and isinstance(x, _library().Cache)


def _sides(cache: Any) -> dict[str, Any]:
    """The caches that hold the layers, by what their tensors' names start with."""
    if isinstance(cache, _library().EncoderDecoderCache):
        return {prefix: getattr(cache, field) for prefix, field in _SIDES.items()}
    return {"": cache}


def _layers(cache: Any) -> Iterator[tuple[str, Any]]:
    for prefix, side in _sides(cache).items():
        for number, layer in enumerate(side.layers):
            yield f"{prefix}{number}", layer


def _is_filled(layer: Any) -> bool:
    return layer.keys is not None and layer.keys.ndim > _LENGTH


def tensors(cache: Any) -> dict[str, Tensor]:
    """The keys and values of each layer that has any: `0_key`, `0_value`, `1_key` and so on."""
    found: dict[str, Tensor] = {}
    for name, layer in _layers(cache):
        if type(layer) not in (_library().DynamicLayer, _library().DynamicSlidingWindowLayer):
            raise ExportError(
                f"a {type(cache).__name__} with a {type(layer).__name__} has more state than keys "
                "and values, and cannot be flattened. Use a DynamicCache, or take and return the "
                "state as plain tensors."
            )
        if not _is_filled(layer):
            continue
        if layer.is_sliding and layer.get_seq_length() != layer.keys.shape[_LENGTH]:
            raise ExportError(
                f"layer {name} of a cache has dropped the keys outside its sliding window, so its "
                "tensors no longer tell the position. Pass DynamicCache() to the model, which "
                "keeps them all."
            )
        found |= {f"{name}_key": layer.keys, f"{name}_value": layer.values}
    return found


def holding(cache: Any, parts: Mapping[str, Tensor]) -> Any:
    """A new cache like `cache`, with `parts` as its `tensors`.

    Every layer keeps all its keys. The model's mask still limits a sliding window.
    """
    new = copy.copy(cache)
    for prefix, side in _sides(cache).items():
        filled = copy.copy(side) if prefix else new
        filled.layers = [_library().DynamicLayer() for _ in side.layers]
        for number, layer in enumerate(filled.layers):
            if (keys := parts.get(f"{prefix}{number}_key")) is not None:
                layer.keys, layer.values = keys, parts[f"{prefix}{number}_value"]
                layer.dtype, layer.device, layer.is_initialized = keys.dtype, keys.device, True
        if prefix:
            setattr(new, _SIDES[prefix], filled)
        if prefix == _CROSS:
            new.is_updated = {n: _is_filled(layer) for n, layer in enumerate(filled.layers)}
    return new


def detached(cache: Any) -> Any:
    """A copy for a call to change. An empty cross-attention cache is one that the call fills."""
    parts = {
        name: x.detach()
        for name, x in tensors(cache).items()
        if x.shape[_LENGTH] or not name.startswith(_CROSS)
    }
    return holding(cache, parts)


def is_unshaped(cache: Any) -> bool:
    """Whether `cache` is new, so that only a call can show what shapes it will hold."""
    return all(name.startswith(_CROSS) for name in tensors(cache))


def emptied(used: Any, before: Any) -> Any:
    """The new cache `before`, with tensors of length 0 where a call has made it into `used`."""
    grown = {name: x for name, x in tensors(used).items() if not name.startswith(_CROSS)}
    empty = {name: x.narrow(_LENGTH, 0, 0).clone() for name, x in grown.items()}
    return holding(used, empty | tensors(before))


def length_name(cache_name: str) -> str:
    """The dynamic dimension of a cache that `dynamic_shapes` says nothing of."""
    return f"{cache_name}_length"


def shapes(cache: Any, name: str, given: Any, batch: Any) -> dict[str, Any]:
    """Each tensor's entry of `dynamic_shapes`, from `given`, which is the whole cache's.

    With none given, the length is dynamic, and the first dimension is `batch`.
    """
    given = {0: batch, _LENGTH: Dim.DYNAMIC} if given is None else given
    entries = _by_tensor(list(tensors(cache)), name, given)
    return {
        part: entry if part.startswith(_CROSS) else _with_one_length(entry, name)
        for part, entry in entries.items()
    }


def _with_one_length(entry: Any, name: str) -> Any:
    """`entry`, with one Dim for all the layers where `Dim.DYNAMIC` would give each its own."""
    axes = _axes(entry)
    length = axes.get(_LENGTH)
    if not isinstance(length, compat.DimHint) or length.type == compat.DimHintType.STATIC:
        return entry
    return axes | {_LENGTH: Dim(length_name(name), min=length.min, max=length.max)}


def _axes(entry: Any) -> dict[Any, Any]:
    return {_LENGTH if axis == -2 else axis: dim for axis, dim in (children(entry) or {}).items()}


def _by_tensor(names: list[str], name: str, given: Any) -> dict[str, Any]:
    if isinstance(given, Mapping) and given.keys() <= set(names):
        return {part: given.get(part) for part in names}
    entries = list(_entries(given))
    if len(entries) == 1:
        # Cross-attention's keys are the encoder's, and do not grow.
        crossed = _axes(entries[0]) | {_LENGTH: None}
        return {part: crossed if part.startswith(_CROSS) else entries[0] for part in names}
    if 2 * len(entries) == len(names):
        entries = [entry for entry in entries for _ in ("key", "value")]
    if len(entries) != len(names):
        raise ExportError(
            f"dynamic_shapes has {len(entries)} entries for the cache {name!r}, which has "
            f"{len(names)} tensors. Give one for them all, such as {{2: Dim('past', max=512)}}."
        )
    return dict(zip(names, entries, strict=True))


def _entries(given: Any) -> Iterator[Any]:
    """The entries for single tensors, in lists that may be nested."""
    if isinstance(given, list | tuple) and any(
        isinstance(x, Mapping | list | tuple) for x in given
    ):
        for part in given:
            yield from _entries(part)
    else:
        yield given
