"""What an operator's schema says about a call of it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trainmod.frontends.torch.compat import OpOverload, schema


def in_schema_order(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Every argument of a call by position, the defaults included."""
    rest = schema(op).arguments[len(args) :]
    return [*args, *(kwargs.get(a.name, a.default_value) for a in rest)]


def by_name(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    names = [a.name for a in schema(op).arguments]
    return dict(zip(names, in_schema_order(op, args, kwargs), strict=True))


def out_names(op: OpOverload) -> list[str]:
    """The names of the arguments, such as `out`, that receive the results."""
    return [a.name for a in schema(op).arguments if a.is_out]


def written_arguments(op: OpOverload, args: Sequence[Any]) -> list[Any]:
    pairs = zip(args, schema(op).arguments, strict=False)
    return [x for x, a in pairs if a.alias_info and a.alias_info.is_write]


def overloads(name: str, namespace: str = "aten") -> list[OpOverload]:
    """All the overloads of an operator, and none if there is no such operator."""
    packet: Any = getattr(getattr(torch.ops, namespace), name, None)
    if not hasattr(packet, "overloads"):
        return []
    return [getattr(packet, overload) for overload in packet.overloads()]


@functools.cache
def plain_form(op: OpOverload) -> OpOverload | None:
    """The overload that returns what `op` writes in place or to `out`."""
    name = schema(op).name.partition("::")[2]
    # From `__iand__` to `__and__`, or from `add_` to `add`.
    name = name.replace("__i", "__", 1) if name.startswith("__i") else name.removesuffix("_")
    for candidate in overloads(name, op.namespace):
        if not schema(candidate).is_mutable and _input_types(candidate) == _input_types(op):
            return candidate
    return None


def _input_types(op: OpOverload) -> list[str]:
    return [str(a.type) for a in schema(op).arguments if not a.is_out]
