"""The tensors in a call's nested arguments and results."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

IsLeaf = Callable[[Any], bool]


class Leaf(NamedTuple):
    name: str
    value: Any
    # Its part of a parallel structure, such as `dynamic_shapes`.
    spec: Any


def is_tensor(x: Any) -> bool:
    return isinstance(x, Tensor | np.ndarray)


def children(x: Any) -> dict[Any, Any] | None:
    """The parts of a container, by key, field or position; None for anything else."""
    if isinstance(x, Mapping):
        return dict(x)
    if isinstance(x, tuple) and hasattr(x, "_fields"):
        return dict(zip(x._fields, x, strict=True))
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        return {field.name: getattr(x, field.name) for field in dataclasses.fields(x)}
    return dict(enumerate(x)) if isinstance(x, tuple | list) else None


def leaves(x: Any, name: str, spec: Any = None, is_leaf: IsLeaf = is_tensor) -> Iterator[Leaf]:
    """The leaves of `x`, depth first, each named by the path to it."""
    if is_leaf(x):
        yield Leaf(name, x, spec)
        return
    specs = children(spec) or {}
    for position, (key, child) in enumerate((children(x) or {}).items()):
        yield from leaves(child, f"{name}_{key}", specs.get(key, specs.get(position)), is_leaf)


def mapped(function: Callable[[Any], Any], x: Any, is_leaf: IsLeaf = is_tensor) -> Any:
    """`x` in new containers, with `function` of each leaf in that leaf's place."""
    if is_leaf(x):
        return function(x)
    found = children(x)
    if found is None:
        return x
    parts = {key: mapped(function, child, is_leaf) for key, child in found.items()}
    if dataclasses.is_dataclass(x) or hasattr(x, "_fields"):
        return type(x)(**parts)
    return parts if isinstance(x, Mapping) else type(x)(parts.values())
