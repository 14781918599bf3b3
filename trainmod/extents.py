"""Sizes that depend on a batch's shape, as plain data that a file can store."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import TypeAlias

# A fixed size, a symbol's name, or (operation, left, right).
Extent: TypeAlias = "int | str | tuple[str, Extent, Extent]"

ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "max": max,
    "min": min,
}

# These occur in a method's conditions only, never in a shape.
RELATIONS: dict[str, Callable[[int, int], int]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    "and": operator.and_,
    "or": operator.or_,
}

OPERATIONS = ARITHMETIC | RELATIONS


def resolve(extent: Extent, sizes: Mapping[str, int]) -> int:
    """The value of `extent` when its symbols have these sizes."""
    if isinstance(extent, int):
        return extent
    if isinstance(extent, str):
        return sizes[extent]
    operation, left, right = extent
    return OPERATIONS[operation](resolve(left, sizes), resolve(right, sizes))


def describe(extent: Extent) -> str:
    """`extent` as a formula, for a message."""
    if not isinstance(extent, tuple):
        return str(extent)
    operation, left, right = extent
    if operation in ("max", "min"):
        return f"{operation}({describe(left)}, {describe(right)})"
    return f"({describe(left)} {operation} {describe(right)})"


def symbols(extent: Extent) -> set[str]:
    """The symbols that `extent` depends on."""
    if isinstance(extent, tuple):
        return symbols(extent[1]) | symbols(extent[2])
    return {extent} if isinstance(extent, str) else set()
