"""Element-wise arithmetic, comparisons and logic."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

from trainmod.exporter.ir import ops
from trainmod.exporter.ir import primitives as prims
from trainmod.exporter.ir.ops import Operand
from trainmod.exporter.ir.primitive import Primitive
from trainmod.exporter.ir.value import BOOL, FLOAT, INT, Value
from trainmod.exporter.rules.registry import Result, rule


def _log1p(x: Value) -> Value:
    # The rounding of 1 + x is taken back to first order, which keeps a tiny x exact.
    u = ops.add(x, 1.0)
    error = ops.div(ops.sub(ops.sub(u, 1.0), x), u)
    return ops.sub(ops.log(u), ops.where(ops.lt(ops.abs_(x), 0.5), error, 0.0))


def _expm1(x: Value) -> Value:
    t = ops.tanh(ops.mul(x, 0.5))
    near_zero = ops.div(ops.add(t, t), ops.sub(1.0, t))
    return ops.where(ops.lt(ops.abs_(x), 0.5), near_zero, ops.sub(ops.exp(x), 1.0))


def _sign(x: Value) -> Value:
    """PyTorch's is 0 for NaN."""
    return ops.sub(ops.cast(ops.lt(0, x), x.dtype), ops.cast(ops.lt(x, 0), x.dtype))


def trunc(x: Value) -> Value:
    return ops.mul(ops.unary(prims.SIGN, x), ops.floor(ops.abs_(x)))


def atan2(y: Operand, x: Operand) -> Value:
    y, x = ops.as_value(y, FLOAT), ops.as_value(x, FLOAT)
    # On a diagonal the quotient may be 0 / 0, or that of two infinities.
    diagonal = ops.mul(ops.unary(prims.SIGN, y), ops.unary(prims.SIGN, x))
    angle = ops.unary(
        prims.ATAN, ops.where(ops.eq(ops.abs_(y), ops.abs_(x)), diagonal, ops.div(y, x))
    )
    return ops.where(
        ops.lt(x, 0.0), ops.add(angle, ops.where(ops.lt(y, 0.0), -math.pi, math.pi)), angle
    )


def _halves(x: Value) -> tuple[Value, Value]:
    """Two floats of twelve bits each that add up to `x`, so that their products are exact."""
    high = rounded_to(x, 12)
    return high, ops.sub(x, high)


def _less_multiples(a: Value, b: Value) -> Value:
    """`a` less the nearest multiple of `b`, with the rounding of that product taken back."""
    times = ops.unary(prims.ROUND, ops.div(a, b))
    product = ops.mul(times, b)
    error = ops.neg(product)
    for pair in itertools.product(_halves(times), _halves(b)):
        error = ops.add(error, ops.mul(*pair))
    return ops.where(ops.eq(times, 0.0), a, ops.sub(ops.sub(a, product), error))


def _rest(a: Operand, b: Operand, rounding: str) -> Value:
    """What a division leaves: with the sign of `a` if it truncates, and else with that of `b`."""
    if ops.add(a, b).dtype != FLOAT:
        return ops.sub(a, ops.mul(_divide(a, b, rounding), b))
    a, b = ops.as_value(a, FLOAT), ops.as_value(b, FLOAT)
    # The second round is for quotients too large for float32 to hold whole.
    rest, sign = _less_multiples(_less_multiples(a, b), b), ops.unary(prims.SIGN, a)
    sign = sign if rounding == "trunc" else ops.unary(prims.SIGN, b)
    return ops.where(
        ops.lt(ops.mul(rest, sign), 0.0), ops.add(rest, ops.mul(ops.abs_(b), sign)), rest
    )


def _log2(x: Value) -> Value:
    # Whole at a power of two, because it is often floored.
    y = ops.div(ops.log(x), math.log(2))
    whole = ops.unary(prims.ROUND, y)
    return ops.where(ops.eq(ops.power(2.0, whole), x), whole, y)


def hypot(a: Value, b: Value) -> Value:
    # Scaled, so that the squares neither overflow nor vanish.
    scale = ops.clamp(ops.maximum(ops.abs_(a), ops.abs_(b)), 1e-30, 1e30)
    u, v = ops.div(a, scale), ops.div(b, scale)
    return ops.mul(ops.sqrt(ops.add(ops.mul(u, u), ops.mul(v, v))), scale)


def _hypot_of_any(a: Value, b: Value) -> Value:
    """An infinite side decides it, even if the other is NaN."""
    return ops.where(ops.or_(_is_infinite(a), _is_infinite(b)), math.inf, hypot(a, b))


def _is_infinite(x: Value) -> Value:
    return ops.eq(ops.abs_(ops.cast(x, FLOAT)), math.inf)


def rounded_to(x: Value, bits: int) -> Value:
    """The nearest number with so many significant bits, as a narrower float would hold it."""
    spread = ops.mul(x, 2.0 ** (24 - bits) + 1)
    return ops.where(ops.lt(ops.abs_(x), 1e30), ops.sub(spread, ops.sub(spread, x)), x)


def _unless_nan(op: Primitive) -> Callable[[Value, Value], Value]:
    return lambda a, b: ops.binary(
        op, ops.where(ops.unary(prims.ISNAN, a), b, a), ops.where(ops.unary(prims.ISNAN, b), a, b)
    )


def _divide(a: Operand, b: Operand, rounding: str | None) -> Value:
    if rounding is None:
        return ops.div(a, b)
    if ops.add(a, b).dtype == FLOAT:
        if rounding == "trunc":
            return trunc(ops.div(a, b))
        # 1 // 0.1 is 9, though the quotient rounds to 10.
        quotient = ops.div(a, b)
        whole = ops.floor(quotient)
        rest = _less_multiples(ops.as_value(a, FLOAT), ops.as_value(b, FLOAT))
        is_short = ops.lt(ops.mul(rest, ops.unary(prims.SIGN, ops.as_value(b, FLOAT))), 0.0)
        return ops.sub(whole, ops.and_(ops.eq(whole, quotient), is_short))
    b = ops.as_value(b, INT)
    if not b.scalar:
        # Dividing by zero kills a process on some runtimes, so the run fails before that.
        b = ops.add(b, ops.check(ops.eq(b, 0), 1))
    quotient = ops.trunc_div(a, b)
    if rounding == "trunc":
        return quotient
    rest = ops.sub(a, ops.mul(quotient, b))
    return ops.sub(
        quotient, ops.lt(ops.mul(ops.unary(prims.SIGN, rest), ops.unary(prims.SIGN, b)), 0)
    )


def _two_to(n: Operand) -> Operand:
    if isinstance(n, int):
        return 1 << n
    return ops.take(ops.constant([1 << i for i in range(63)], INT), ops.check(n, 63), 0)


def _logical(op: Primitive) -> Callable[[Value, Value], Value]:
    return lambda a, b: ops.binary(op, ops.cast(a, BOOL), ops.cast(b, BOOL))


_BITWISE = (prims.AND, prims.OR, prims.XOR)
_ONE_OPERAND: dict[str, Callable[[Value], Value]] = {
    **{
        op.name: functools.partial(ops.unary, op)
        for op in prims.UNARY - {prims.NOT, prims.ROUND, prims.FLOOR, prims.CEIL}
    },
    **dict.fromkeys(("sign", "sgn"), _sign),
    "logical_not": ops.not_,
    "bitwise_not": lambda x: ops.not_(x) if x.dtype == BOOL else ops.sub(-1, x),
    "reciprocal": lambda x: ops.div(1.0, x),
    "rsqrt": lambda x: ops.div(1.0, ops.sqrt(x)),
    "exp2": lambda x: ops.power(2.0, x),
    "log2": _log2,
    "log10": lambda x: ops.div(ops.log(x), math.log(10)),
    "angle": lambda x: ops.where(ops.lt(x, 0), math.pi, ops.mul(ops.unary(prims.SIGN, x), 0.0)),
    "log1p": _log1p,
    "expm1": _expm1,
    "isinf": _is_infinite,
    "signbit": lambda x: ops.or_(ops.lt(x, 0), ops.lt(ops.div(1.0, x), 0.0)),
    "floor": lambda x: ops.floor(x) if x.dtype == FLOAT else x,
    "ceil": lambda x: ops.unary(prims.CEIL, x) if x.dtype == FLOAT else x,
    "trunc": lambda x: trunc(x) if x.dtype == FLOAT else x,
}
_TWO_OPERANDS: dict[str, Callable[[Operand, Operand], Value]] = {
    **{
        op.name: functools.partial(ops.binary, op)
        for op in (prims.MUL, prims.MAXIMUM, prims.MINIMUM, *prims.COMPARISONS)
    },
    **{f"bitwise_{op}": functools.partial(ops.binary, op) for op in _BITWISE},
    **{f"logical_{op}": _logical(op) for op in _BITWISE},
    "ne": lambda a, b: ops.not_(ops.eq(a, b)),
    "gt": lambda a, b: ops.lt(b, a),
    "ge": lambda a, b: ops.le(b, a),
    "atan2": atan2,
    "hypot": _hypot_of_any,
    "fmax": _unless_nan(prims.MAXIMUM),
    "fmin": _unless_nan(prims.MINIMUM),
    "fmod": lambda a, b: _rest(a, b, "trunc"),
    "remainder": lambda a, b: _rest(a, b, "floor"),
    "floor_divide": lambda a, b: _divide(a, b, "floor"),
    **dict.fromkeys(("__lshift__", "bitwise_left_shift"), lambda a, n: ops.mul(a, _two_to(n))),
    **dict.fromkeys(
        ("__rshift__", "bitwise_right_shift"), lambda a, n: _divide(a, _two_to(n), "floor")
    ),
}
for _name, _function in (_ONE_OPERAND | _TWO_OPERANDS).items():
    rule(_name)(lambda out, *operands, function=_function: function(*operands))


def _scaled(x: Operand, alpha: Operand) -> Operand:
    return x if alpha == 1 else ops.mul(x, alpha)


@rule("add")
def add(out: Result, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    return ops.add(a, _scaled(b, alpha))


@rule("sub")
def sub(out: Result, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    return ops.sub(a, _scaled(b, alpha))


@rule("rsub")
def rsub(out: Result, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    return ops.sub(b, _scaled(a, alpha))


@rule("div")
def div(out: Result, a: Operand, b: Operand, rounding: str | None = None) -> Value:
    return _divide(a, b, rounding)


@rule("round")
def round_(out: Result, x: Value, decimals: int = 0) -> Value:
    if x.dtype != FLOAT:
        return x
    scale = 10.0 ** abs(decimals)
    there, back = (ops.mul, ops.div) if decimals >= 0 else (ops.div, ops.mul)
    return back(ops.unary(prims.ROUND, there(x, scale)), scale)


def _integer_power(x: Value, exponent: Operand) -> Value:
    """By squaring, which is exact, and wraps around as PyTorch's does."""
    result, square = ops.constant(1, INT), x
    if isinstance(exponent, int) and exponent >= 0:
        for bit in range(exponent.bit_length()):
            result = ops.mul(result, square) if exponent >> bit & 1 else result
            square = ops.mul(square, square)
        return result
    bits = exponent.dtype.itemsize * 8 if isinstance(exponent, Value) else 64
    exponent = ops.as_value(exponent, INT)
    for bit in range(min(bits, 63)):
        is_clear = ops.eq(ops.and_(exponent, 1 << bit), 0)
        result = ops.mul(result, ops.where(is_clear, 1, square))
        square = ops.mul(square, square)
    is_unit = ops.eq(ops.abs_(x), 1)
    return ops.where(ops.or_(ops.le(0, exponent), is_unit), result, 0)


@rule("pow")
def power(out: Result, x: Operand, exponent: Operand) -> Value:
    if out.dtype != FLOAT:
        return ops.expand(_integer_power(ops.as_value(x, INT), exponent), out.shape)
    if not isinstance(exponent, int | float):
        return ops.power(x, exponent)
    x = ops.as_value(x, FLOAT)
    size = abs(exponent)
    if size == 0:
        return ops.full(out.shape, 1, out.dtype)
    # A general power is many times slower than these on every runtime.
    if size == 0.5:
        result = ops.sqrt(x)
    elif size in (1, 2, 3, 4):
        result = functools.reduce(ops.mul, [x] * int(size))
    else:
        return ops.power(x, float(exponent))
    return ops.div(1.0, result) if exponent < 0 else result


@rule("clamp", "hardtanh")
def clamp(out: Result, x: Value, low: Operand = None, high: Operand = None) -> Value:
    limits = (-math.inf if low is None else low, math.inf if high is None else high)
    if (
        out.dtype == FLOAT
        and all(isinstance(v, int | float) for v in limits)
        and limits[0] < limits[1]
    ):
        return ops.clamp(ops.cast(x, FLOAT), *limits)
    x = x if low is None else ops.maximum(x, low)
    return x if high is None else ops.minimum(x, high)


@rule("clamp_min")
def clamp_min(out: Result, x: Value, low: Operand) -> Value:
    return clamp(out, x, low, None)


@rule("clamp_max")
def clamp_max(out: Result, x: Value, high: Operand) -> Value:
    return clamp(out, x, None, high)


@rule("where")
def where(out: Result, condition: Value, *branches: Operand) -> Any:
    return ops.where(condition, *branches) if branches else NotImplemented


@rule("masked_fill")
def masked_fill(out: Result, x: Value, mask: Value, fill: Operand) -> Value:
    return ops.where(mask, ops.as_value(fill, x.dtype), x)


@rule("frexp")
def frexp(outs: list[Result], x: Value) -> list[Value]:
    size = ops.abs_(x)
    is_ordinary = ops.and_(ops.lt(0.0, size), ops.lt(size, math.inf))
    exponent = ops.where(is_ordinary, ops.unary(prims.ROUND, _log2(size)), 0.0)
    half = ops.floor(ops.mul(exponent, 0.5))  # the whole power could overflow
    scaled = ops.div(ops.div(x, ops.power(2.0, half)), ops.power(2.0, ops.sub(exponent, half)))
    is_over = ops.and_(is_ordinary, ops.le(1.0, ops.abs_(scaled)))
    return [ops.where(is_over, ops.mul(scaled, 0.5), scaled), ops.add(exponent, is_over)]
