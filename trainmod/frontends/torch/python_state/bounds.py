"""What range a number stays in, so that a test that cannot go the other way is not made to."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np

# The least and the greatest value, both included.
Bounds = tuple[float, float]
ANY: Bounds = (-math.inf, math.inf)

_BELOW_ONE = math.nextafter(1.0, 0.0)
_ORDERS = (operator.lt, operator.le, operator.gt, operator.ge)
_SUMS = (operator.add, operator.sub, operator.iadd, operator.isub)
_PRODUCTS = (operator.mul, operator.imul)
_QUOTIENTS = (operator.truediv, operator.itruediv)
_FLOORS = (operator.floordiv, operator.ifloordiv)


def exactly(x: Any) -> Bounds:
    return (x, x) if isinstance(x, Real) and x == x else ANY  # type: ignore[return-value]


def of_result(function: Callable[..., Any], operands: Sequence[Bounds], result: Any) -> Bounds:
    """The range of `function`, which gave `result` for some values in those ranges."""
    if not isinstance(result, Real | np.bool_ | np.ndarray) or not operands:
        return ANY
    if function is float or (function is int and isinstance(result, int) and operands[0][0] >= 0):
        low, high = operands[0]
        return (math.floor(low), high) if function is int else (low, high)
    if len(operands) != 2:
        return ANY
    (low, high), (least, greatest) = operands
    if function in _ORDERS:
        answers = {bool(function(low, greatest)), bool(function(high, least))}
        return min(answers), max(answers)
    if function in (operator.eq, operator.ne):
        is_apart = high < least or greatest < low
        return exactly(function is operator.ne) if is_apart else (False, True)
    if function in (operator.mod, operator.imod) and least > 0:
        return 0, greatest - isinstance(result, int)
    if function in _PRODUCTS and (0, 0) in operands:
        return 0, 0
    if function in _FLOORS and least > 0:
        low, high = of_result(operator.truediv, operands, result)
        return math.floor(low) if math.isfinite(low) else low, high
    if function in _SUMS + _PRODUCTS or (function in _QUOTIENTS and least > 0):
        corners = [function(a, b) for a in (low, high) for b in (least, greatest)]
        return ANY if any(x != x for x in corners) else (min(corners), max(corners))
    return ANY


def of_draw(name: str, args: Sequence[Any], is_numpys: bool) -> Bounds:
    """The range of the draw `name(*args)`."""
    if not all(isinstance(x, Real) for x in args):
        return ANY
    if name in ("random", "rand", "random_sample", "ranf") or (name == "uniform" and not args):
        return 0.0, _BELOW_ONE
    if name == "uniform" and len(args) == 2:
        low, high = sorted(args)
        return low, math.nextafter(high, low)
    if name in ("randint", "randrange", "integers") and len(args) in (1, 2):
        low, high = (0, *args)[-2:]
        return low, high if name == "randint" and not is_numpys else high - 1
    if name == "binomial" and len(args) == 2:
        count, p = args
        return count * (p == 1), count * (p > 0)
    return ANY
