"""The least and the greatest that a size can be, from the ranges of its symbols."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import sympy

from trainmod.ir.arithmetic import FloorDiv, Max, Min, Mod


class Interval(NamedTuple):
    """Both ends are inside it. Each is an int, or infinite."""

    low: float
    high: float


_EVERYTHING = Interval(-math.inf, math.inf)


def interval_of(size: Any, symbols: Mapping[str, Interval]) -> Interval:
    """Bound `size`, loosely if a symbol occurs twice. One not in `symbols` has no maximum."""
    if isinstance(size, int) or size.is_Integer:
        return Interval(int(size), int(size))
    if size.is_Symbol:
        least = 1 if size.is_positive else 0 if size.is_nonnegative else -math.inf
        return symbols.get(size.name, Interval(least, math.inf))
    parts = [interval_of(x, symbols) for x in size.args]
    match size:
        case sympy.Add():
            return Interval(*map(sum, zip(*parts, strict=True)))
        case Max():
            return Interval(*map(max, zip(*parts, strict=True)))
        case Min():
            return Interval(*map(min, zip(*parts, strict=True)))
        case sympy.Mul():
            return functools.reduce(_product, parts)
        case sympy.Pow() if size.exp.is_Integer and size.exp > 0:
            return functools.reduce(_product, [parts[0]] * int(size.exp))
        case FloorDiv() if parts[1].low >= 0:
            return _quotient(*parts)
        case Mod() if parts[1].low >= 0:
            dividend, divisor = parts
            greatest = dividend.high if dividend.low >= 0 else math.inf
            return Interval(0, min(divisor.high - 1, greatest))
    return _EVERYTHING


def _product(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x, y in itertools.product(a, b)]
    return Interval(min(corners), max(corners))


def _quotient(dividend: Interval, divisor: Interval) -> Interval:
    """No run divides by zero, so the divisor is at least 1."""
    corners = [
        x if math.isinf(x) else x // max(y, 1) for x, y in itertools.product(dividend, divisor)
    ]
    return Interval(min(corners), max(corners))
