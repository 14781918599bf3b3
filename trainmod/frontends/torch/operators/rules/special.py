"""Special functions, which no runtime has, as series and as polynomials fitted to PyTorch's."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from trainmod.frontends.torch import compat
from trainmod.frontends.torch.operators.rules.registry import Result, rule
from trainmod.ir import ops
from trainmod.ir import primitives as prims
from trainmod.ir.value import FLOAT, Value

# The Bernoulli numbers B2, B4, ..., which every asymptotic series here is made of.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730)
# From here on those series are exact in float32.
_LARGE = 8


class _Fit:
    """A smooth function on an interval, as a Chebyshev series that is exact in float32."""

    def __init__(self, function: Callable[[Tensor], Tensor], low: float, high: float) -> None:
        self._function, self._middle, self._radius = function, (low + high) / 2, (high - low) / 2

    @functools.cached_property
    def _coefficients(self) -> list[float]:
        points = np.polynomial.chebyshev.chebpts1(48)
        with compat.no_dispatch_modes():
            values = self._function(torch.tensor(points * self._radius + self._middle)).numpy()
        series = np.polynomial.chebyshev.chebfit(points, values, len(points) - 1)
        return list(map(float, np.polynomial.chebyshev.chebtrim(series, 3e-8 * abs(series[0]))))

    def __call__(self, x: Value) -> Value:
        t = ops.clamp((x - self._middle) / self._radius, -1, 1)
        twice, near, far = t + t, ops.constant(0.0, FLOAT), ops.constant(0.0, FLOAT)
        for coefficient in self._coefficients[:0:-1]:
            near, far = twice * near + (coefficient - far), near
        return t * near + (self._coefficients[0] - far)


def _on_half_line(function: Callable[[Tensor], Tensor]) -> Callable[[Value], Value]:
    """For a function of x >= 0 that has a limit at infinity."""
    fit = _Fit(lambda u: function(4 / u - 4), 0, 1)
    return lambda x: fit(4.0 / (x + 4.0))


def _polynomial(x: Value, coefficients: Iterable[float]) -> Value:
    highest, *rest = reversed(list(coefficients))
    total = ops.as_value(highest, FLOAT)
    for coefficient in rest:
        total = total * x + float(coefficient)
    return total


def _if_negative(x: Value, then: ops.Operand, otherwise: ops.Operand) -> Value:
    return ops.where(x < 0.0, then, otherwise)


_scaled_erfcx = _on_half_line(lambda x: torch.special.erfcx(x) * (1 + x))
_scaled_i0e = _on_half_line(lambda x: torch.special.i0e(x) * (1 + x) ** 0.5)
_scaled_i1e = _on_half_line(lambda x: torch.special.i1e(x) * (1 + x) ** 1.5 / x)


def _erfcx_of_abs(x: Value) -> Value:
    return _scaled_erfcx(abs(x)) / (abs(x) + 1.0)


def _erfcx(x: Value) -> Value:
    right = _erfcx_of_abs(x)
    return _if_negative(x, ops.exp(x * x) * 2.0 - right, right)


def _erfc(x: Value) -> Value:
    tail = ops.exp(-(x * x)) * _erfcx_of_abs(x)
    return _if_negative(x, 2.0 - tail, tail)


def _erfinv_ratio(w: Tensor) -> Tensor:
    """erfinv(x) / x, where w = -log(1 - x * x)."""
    x = (-torch.expm1(-w)).sqrt()
    ratio: Tensor = -torch.special.ndtri(torch.exp(-w) / (2 + 2 * x)) / (math.sqrt(2) * x)
    return ratio


_erfinv_centre = _Fit(_erfinv_ratio, 0, 4)
_erfinv_tail = _Fit(lambda root: _erfinv_ratio(root * root), 2, 10.2)


def _erfinv(x: Value, one_minus_square: Value) -> Value:
    w = -ops.log(one_minus_square)
    ratio = ops.where(w < 4.0, _erfinv_centre(w), _erfinv_tail(ops.sqrt(w)))
    at_the_edge = _if_negative(one_minus_square, math.nan, math.inf)
    return x * ops.where(one_minus_square <= 0.0, at_the_edge, ratio)


def _ndtri(p: Value) -> Value:
    x, product = p + p - 1.0, p * 4.0 * (1.0 - p)
    return _erfinv(x, product) * math.sqrt(2)


def _i0e(x: Value) -> Value:
    return _scaled_i0e(abs(x)) / ops.sqrt(abs(x) + 1.0)


def _i1e(x: Value) -> Value:
    more = abs(x) + 1.0
    return _scaled_i1e(abs(x)) * (x / more) / ops.sqrt(more)


def _angle(x: Value) -> Value:
    """Pi times x, less whole half turns, so that it is exact near the poles."""
    return (x - ops.unary(prims.ROUND, x)) * math.pi


def _reflected(x: Value) -> Value:
    return _if_negative(x, 1.0 - x, x)


_lgamma_between_zeros = _Fit(lambda x: torch.lgamma(x) / ((x - 1) * (x - 2)), 1, _LARGE)


def _lgamma(x: Value) -> Value:
    z = _reflected(x)
    is_small = z < 1.0
    first = ops.where(is_small, z, z - 1.0)
    near = first * (first - 1.0) * _lgamma_between_zeros(first + 1.0)
    near = near - ops.log(ops.minimum(z, 1.0))
    terms = (b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI[:3], 1))
    far = _polynomial(1.0 / (z * z), terms) / z
    far = (z - 0.5) * (ops.log(z) - 1.0) + far
    right = ops.where(z < _LARGE, near, far + (math.log(2 * math.pi) - 1) / 2)
    sine = ops.log(abs(ops.unary(prims.SIN, _angle(x))))
    return _if_negative(x, math.log(math.pi) - sine - right, right)


def _powers_of_steps(x: Value, exponent: ops.Operand) -> tuple[Value, Value]:
    """The sum of (x + k) ** -exponent over the first few k, and the x + k that comes next."""
    terms = [(x + k) ** -exponent for k in range(_LARGE)]
    return functools.reduce(operator.add, terms[::-1]), x + _LARGE


def _zeta(s: ops.Operand, x: Value) -> Value:
    """Hurwitz's, for x > 0, by the Euler-Maclaurin formula."""
    total, z = _powers_of_steps(x, s)
    series, term = z / (s - 1.0) + 0.5, s / z
    for k, b in enumerate(_BERNOULLI, 1):
        series = series + term * (b / math.factorial(2 * k))
        rising = (s + (2.0 * k - 1)) * (s + 2.0 * k)
        term = term * rising / (z * z)
    return total + series * z**-s


def _polygamma(n: int, x: Value) -> Value:
    if n == 0:
        total, z = _powers_of_steps(_reflected(x), 1.0)
        terms = (0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI[:3], 1)))
        series = _polynomial(1.0 / (z * z), terms) + 0.5 / z
        right = ops.log(z) - series - total
    else:
        right = _zeta(n + 1.0, _reflected(x)) * ((-1.0) ** (n + 1) * math.factorial(n))
    # The reflection formula takes a derivative of the cotangent, which is a polynomial in it.
    derivative = np.polynomial.Polynomial([0, math.pi])
    for _ in range(n):
        derivative = derivative.deriv() * np.polynomial.Polynomial([-math.pi, 0, -math.pi])
    angle = _angle(x)
    poles = _polynomial(1.0 / ops.unary(prims.TAN, angle), derivative.coef)
    left = right * (-1.0) ** n - poles
    at_a_pole = math.nan if n == 0 else math.inf * (-1) ** (n + 1)
    return _if_negative(x, ops.where(ops.eq(angle, 0.0), at_a_pole, left), right)


_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "erfc": _erfc,
    "special_erfcx": _erfcx,
    "erfinv": lambda x: _erfinv(x, (1.0 - x) * (1.0 + x)),
    "special_ndtri": _ndtri,
    "special_i0e": _i0e,
    "special_i1e": _i1e,
    "i0": lambda x: _i0e(x) * ops.exp(abs(x)),
    "special_i1": lambda x: _i1e(x) * ops.exp(abs(x)),
    "lgamma": _lgamma,
    "digamma": functools.partial(_polygamma, 0),
}
for _name, _function in _FUNCTIONS.items():
    rule(_name)(lambda out, x, function=_function: function(ops.cast(x, FLOAT)))


@rule("polygamma")
def polygamma(out: Result, n: int, x: Value) -> Value:
    return _polygamma(n, ops.cast(x, FLOAT))
