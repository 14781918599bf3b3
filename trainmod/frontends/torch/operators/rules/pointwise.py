"""Element-wise arithmetic, comparisons and logic."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

from trainmod.frontends.torch.operators.rules.registry import Result, rule
from trainmod.ir import ops
from trainmod.ir import primitives as prims
from trainmod.ir.ops import Operand
from trainmod.ir.primitive import Primitive
from trainmod.ir.value import BOOL, FLOAT, INT, Value, promoted


def _log1p(x: Value) -> Value:
    # The rounding of 1 + x is taken back to first order, which keeps a tiny x exact.
    u = x + 1.0
    error = (u - 1.0 - x) / u
    return ops.log(u) - ops.where(abs(x) < 0.5, error, 0.0)


def _expm1(x: Value) -> Value:
    t = ops.tanh(x * 0.5)
    near_zero = (t + t) / (1.0 - t)
    return ops.where(abs(x) < 0.5, near_zero, ops.exp(x) - 1.0)


def _sign(x: Value) -> Value:
    """PyTorch's is 0 for NaN."""
    return ops.cast(x > 0, x.dtype) - ops.cast(x < 0, x.dtype)


def trunc(x: Value) -> Value:
    return ops.unary(prims.SIGN, x) * ops.floor(abs(x))


def atan2(y: Operand, x: Operand) -> Value:
    y, x = ops.as_value(y, FLOAT), ops.as_value(x, FLOAT)
    # On a diagonal the quotient may be 0 / 0, or that of two infinities.
    diagonal = ops.unary(prims.SIGN, y) * ops.unary(prims.SIGN, x)
    angle = ops.unary(prims.ATAN, ops.where(ops.eq(abs(y), abs(x)), diagonal, y / x))
    return ops.where(x < 0.0, angle + ops.where(y < 0.0, -math.pi, math.pi), angle)


def _split_bits(x: Value) -> tuple[Value, Value]:
    """Two floats of twelve bits each that add up to `x`, so that their products are exact."""
    high = rounded_to(x, 12)
    return high, x - high


def _less_multiples(a: Value, b: Value) -> Value:
    """`a` less the nearest multiple of `b`, with the rounding of that product taken back."""
    times = ops.unary(prims.ROUND, a / b)
    product = times * b
    error = -product
    for left, right in itertools.product(_split_bits(times), _split_bits(b)):
        error = error + left * right
    return ops.where(ops.eq(times, 0.0), a, a - product - error)


def _remainder(a: Operand, b: Operand, rounding: str) -> Value:
    """What a division leaves: with the sign of `a` if it truncates, and else with that of `b`."""
    if promoted(a, b) != FLOAT:
        return a - _divide(a, b, rounding) * b
    a, b = ops.as_value(a, FLOAT), ops.as_value(b, FLOAT)
    # The second round is for quotients too large for float32 to hold whole.
    rest, sign = _less_multiples(_less_multiples(a, b), b), ops.unary(prims.SIGN, a)
    sign = sign if rounding == "trunc" else ops.unary(prims.SIGN, b)
    return ops.where(rest * sign < 0.0, rest + abs(b) * sign, rest)


def _log2(x: Value) -> Value:
    # Whole at a power of two, because it is often floored.
    y = ops.log(x) / math.log(2)
    whole = ops.unary(prims.ROUND, y)
    return ops.where(ops.eq(2.0**whole, x), whole, y)


def hypot(a: Value, b: Value) -> Value:
    # Scaled, so that the squares neither overflow nor vanish.
    scale = ops.clamp(ops.maximum(abs(a), abs(b)), 1e-30, 1e30)
    u, v = a / scale, b / scale
    return ops.sqrt(u * u + v * v) * scale


def _hypot_of_any(a: Value, b: Value) -> Value:
    """An infinite side decides it, even if the other is NaN."""
    return ops.where(_is_infinite(a) | _is_infinite(b), math.inf, hypot(a, b))


def _is_infinite(x: Value) -> Value:
    return ops.eq(abs(ops.cast(x, FLOAT)), math.inf)


def rounded_to(x: Value, bits: int) -> Value:
    """The nearest number with so many significant bits, as a narrower float would hold it."""
    spread = x * (2.0 ** (24 - bits) + 1)
    return ops.where(abs(x) < 1e30, spread - (spread - x), x)


def _unless_nan(op: Primitive) -> Callable[[Value, Value], Value]:
    return lambda a, b: ops.binary(
        op, ops.where(ops.unary(prims.ISNAN, a), b, a), ops.where(ops.unary(prims.ISNAN, b), a, b)
    )


def _divide(a: Operand, b: Operand, rounding: str | None) -> Value:
    if rounding is None:
        return ops.binary(prims.DIV, a, b)
    if promoted(a, b) == FLOAT:
        a, b = ops.as_value(a, FLOAT), ops.as_value(b, FLOAT)
        quotient = a / b
        if rounding == "trunc":
            return trunc(quotient)
        # 1 // 0.1 is 9, though the quotient rounds to 10.
        whole = ops.floor(quotient)
        is_short = _less_multiples(a, b) * ops.unary(prims.SIGN, b) < 0.0
        return whole - (ops.eq(whole, quotient) & is_short)
    b = ops.as_value(b, INT)
    if not b.scalar:
        # Dividing by zero kills a process on some runtimes, so the run fails before that.
        b = b + ops.check(ops.eq(b, 0), 1)
    quotient = ops.trunc_div(a, b)
    if rounding == "trunc":
        return quotient
    rest = a - quotient * b
    return quotient - (ops.unary(prims.SIGN, rest) * ops.unary(prims.SIGN, b) < 0)


def _two_to(n: Operand) -> Operand:
    if isinstance(n, int):
        return 1 << n
    return ops.take(ops.constant([1 << i for i in range(63)], INT), ops.check(n, 63), 0)


def _logical(op: Primitive) -> Callable[[Value, Value], Value]:
    return lambda a, b: ops.binary(op, ops.cast(a, BOOL), ops.cast(b, BOOL))


def _shift_left(x: Value, n: Operand) -> Value:
    return x * _two_to(n)


def _shift_right(x: Value, n: Operand) -> Value:
    return _divide(x, _two_to(n), "floor")


_ONE_OPERAND: dict[str, Callable[[Value], Value]] = {
    "sign": _sign,
    "sgn": _sign,
    "logical_not": operator.invert,
    "bitwise_not": lambda x: ~x if x.dtype == BOOL else -1 - x,
    "reciprocal": lambda x: 1.0 / x,
    "rsqrt": lambda x: 1.0 / ops.sqrt(x),
    "exp2": lambda x: 2.0**x,
    "log2": _log2,
    "log10": lambda x: ops.log(x) / math.log(10),
    "angle": lambda x: ops.where(x < 0, math.pi, ops.unary(prims.SIGN, x) * 0.0),
    "log1p": _log1p,
    "expm1": _expm1,
    "isinf": _is_infinite,
    "signbit": lambda x: (x < 0) | (1.0 / x < 0.0),
    "floor": lambda x: ops.floor(x) if x.dtype == FLOAT else x,
    "ceil": lambda x: ops.unary(prims.CEIL, x) if x.dtype == FLOAT else x,
    "trunc": lambda x: trunc(x) if x.dtype == FLOAT else x,
}
_TWO_OPERANDS: dict[str, Callable[[Operand, Operand], Value]] = {
    "ne": lambda a, b: ~ops.eq(a, b),
    "gt": lambda a, b: ops.binary(prims.LT, b, a),
    "ge": lambda a, b: ops.binary(prims.LE, b, a),
    "atan2": atan2,
    "hypot": _hypot_of_any,
    "fmax": _unless_nan(prims.MAXIMUM),
    "fmin": _unless_nan(prims.MINIMUM),
    "fmod": lambda a, b: _remainder(a, b, "trunc"),
    "remainder": lambda a, b: _remainder(a, b, "floor"),
    "floor_divide": lambda a, b: _divide(a, b, "floor"),
    "__lshift__": _shift_left,
    "bitwise_left_shift": _shift_left,
    "__rshift__": _shift_right,
    "bitwise_right_shift": _shift_right,
}
# The operators that are just the primitive of the same name.
for _op in prims.UNARY - {prims.NOT, prims.SIGN, prims.ROUND, prims.FLOOR, prims.CEIL}:
    _ONE_OPERAND[_op.name] = functools.partial(ops.unary, _op)
for _op in (prims.MUL, prims.MAXIMUM, prims.MINIMUM, *prims.COMPARISONS):
    _TWO_OPERANDS[_op.name] = functools.partial(ops.binary, _op)
for _op in (prims.AND, prims.OR, prims.XOR):
    _TWO_OPERANDS[f"bitwise_{_op}"] = functools.partial(ops.binary, _op)
    _TWO_OPERANDS[f"logical_{_op}"] = _logical(_op)
for _name, _function in (_ONE_OPERAND | _TWO_OPERANDS).items():
    rule(_name)(lambda out, *operands, function=_function: function(*operands))


def _scaled(x: Operand, alpha: Operand) -> Operand:
    return x if alpha == 1 else ops.binary(prims.MUL, x, alpha)


@rule("add")
def add(out: Result, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    return ops.binary(prims.ADD, a, _scaled(b, alpha))


@rule("sub")
def sub(out: Result, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    return ops.binary(prims.SUB, a, _scaled(b, alpha))


@rule("rsub")
def rsub(out: Result, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    return ops.binary(prims.SUB, b, _scaled(a, alpha))


@rule("div")
def div(out: Result, a: Operand, b: Operand, rounding: str | None = None) -> Value:
    return _divide(a, b, rounding)


@rule("round")
def round_(out: Result, x: Value, decimals: int = 0) -> Value:
    if x.dtype != FLOAT:
        return x
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return ops.unary(prims.ROUND, x / scale) * scale
    return ops.unary(prims.ROUND, x * scale) / scale


def _integer_power(x: Value, exponent: Operand) -> Value:
    """By squaring, which is exact, and wraps around as PyTorch's does."""
    result, square = ops.constant(1, INT), x
    if isinstance(exponent, int) and exponent >= 0:
        for bit in range(exponent.bit_length()):
            result = result * square if exponent >> bit & 1 else result
            square = square * square
        return result
    bits = exponent.dtype.itemsize * 8 if isinstance(exponent, Value) else 64
    exponent = ops.as_value(exponent, INT)
    for bit in range(min(bits, 63)):
        is_clear = ops.eq(exponent & (1 << bit), 0)
        result = result * ops.where(is_clear, 1, square)
        square = square * square
    is_unit = ops.eq(abs(x), 1)
    return ops.where((exponent >= 0) | is_unit, result, 0)


@rule("pow")
def power(out: Result, x: Operand, exponent: Operand) -> Value:
    if out.dtype != FLOAT:
        return ops.expand(_integer_power(ops.as_value(x, INT), exponent), out.shape)
    if not isinstance(exponent, int | float):
        return ops.binary(prims.POW, x, exponent)
    x = ops.as_value(x, FLOAT)
    size = abs(exponent)
    if size == 0:
        return ops.full(out.shape, 1, out.dtype)
    # A general power is many times slower than these on every runtime.
    if size == 0.5:
        result = ops.sqrt(x)
    elif size in (1, 2, 3, 4):
        result = functools.reduce(operator.mul, [x] * int(size))
    else:
        return x ** float(exponent)
    return 1.0 / result if exponent < 0 else result


@rule("clamp", "hardtanh")
def clamp(out: Result, x: Value, low: Operand = None, high: Operand = None) -> Value:
    limits = (-math.inf if low is None else low, math.inf if high is None else high)
    are_numbers = all(isinstance(limit, int | float) for limit in limits)
    if out.dtype == FLOAT and are_numbers and limits[0] < limits[1]:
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
    size = abs(x)
    is_ordinary = (size > 0.0) & (size < math.inf)
    exponent = ops.where(is_ordinary, ops.unary(prims.ROUND, _log2(size)), 0.0)
    half = ops.floor(exponent * 0.5)  # the whole power could overflow
    scaled = x / 2.0**half / 2.0 ** (exponent - half)
    is_over = is_ordinary & (abs(scaled) >= 1.0)
    return [ops.where(is_over, scaled * 0.5, scaled), exponent + is_over]
