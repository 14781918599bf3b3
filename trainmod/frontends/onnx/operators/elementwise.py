"""Arithmetic, comparisons, logic and casts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainmod.frontends.onnx import dtypes
from trainmod.frontends.onnx.operators.registry import Call, operator
from trainmod.frontends.onnx.values import (
    Known,
    Levels,
    as_tensor,
)

_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": torch.abs,
    "Acos": torch.acos,
    "Acosh": torch.acosh,
    "Asin": torch.asin,
    "Asinh": torch.asinh,
    "Atan": torch.atan,
    "Atanh": torch.atanh,
    "BitwiseNot": torch.bitwise_not,
    "Ceil": torch.ceil,
    "Cos": torch.cos,
    "Cosh": torch.cosh,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Expm1": torch.expm1,
    "Floor": torch.floor,
    "IsNaN": torch.isnan,
    "Log": torch.log,
    "Log1p": torch.log1p,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Reciprocal": torch.reciprocal,
    "Round": torch.round,
    "Sin": torch.sin,
    "Sinh": torch.sinh,
    "Sqrt": torch.sqrt,
    "Tan": torch.tan,
}
_ARITHMETIC: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Xor": torch.logical_xor,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
}
_COMPARISONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
}
_VARIADIC: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Sum": torch.add,
    "Max": torch.maximum,
    "Min": torch.minimum,
}


@operator(*_UNARY)
def unary(x: Tensor, *, call: Call) -> Tensor:
    return _UNARY[call.node.op](x)


@operator(*_ARITHMETIC)
def arithmetic(a: Tensor, b: Tensor, *, call: Call) -> Tensor:
    return _ARITHMETIC[call.node.op](a, b)


@operator(*_COMPARISONS)
def compare(a: Tensor, b: Tensor, *, call: Call) -> Tensor:
    return _COMPARISONS[call.node.op](a, b)


@operator(*_VARIADIC)
def variadic(*xs: Tensor, call: Call) -> Tensor:
    return functools.reduce(_VARIADIC[call.node.op], xs)


@operator("Mean")
def mean(*xs: Tensor) -> Tensor:
    return functools.reduce(torch.add, xs) / len(xs)


@operator("Sign")
def sign(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), x, x.sign()) if x.is_floating_point() else x.sign()


@operator("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


@operator("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return torch.fmod(a, b) if fmod else torch.remainder(a, b)


@operator("Pow", settings=["exponent"])
def power(x: Tensor, exponent: Tensor | float) -> Tensor:
    if isinstance(exponent, Tensor) and x.is_floating_point():
        exponent = exponent.to(x.dtype)
    return torch.pow(x, exponent).to(x.dtype)


@operator("BitShift")
def bit_shift(x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    return x << count if direction == "LEFT" else x >> count


@operator("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    is_negative, is_positive = x == -math.inf, x == math.inf
    return (is_negative & bool(detect_negative)) | (is_positive & bool(detect_positive))


@operator("Clip", settings=["min", "max"])
def clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = x if min is None else x.clamp(min=min)
    return x if max is None else x.clamp(max=max)


@operator("Where")
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(condition, a, b)


def _converted(x: Any, dtype: torch.dtype) -> Tensor:
    keeps_gradient = isinstance(x, Levels) and dtype.is_floating_point
    tensor: Tensor = x.floats if keeps_gradient else as_tensor(x)
    return tensor.to(dtype)


@operator("Cast", raw=["x"])
def cast(x: Any, *, to: int, call: Call) -> Tensor:
    return _converted(x, call.dtype(to))


@operator("CastLike", raw=["x", "like"])
def cast_like(x: Any, like: Any) -> Any:
    if isinstance(x, Known) and x.is_static:
        return x.cast(like.dtype)
    return _converted(x, like.dtype)


@operator("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    return x.view(dtypes.dtype_of(to))
