"""ONNX's arithmetic on dynamic sizes, done on their formulas.

A truth value is the integer 0 or 1, made with `min` and `max`, so that no comparison of sizes
has to be answered.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
import torch

from trainmod.frontends.onnx import dtypes
from trainmod.frontends.onnx.graph import Node
from trainmod.frontends.onnx.values import Known, Size, always, listed

_FLOATS = (float, torch.SymFloat)


def _less(a: Size, b: Size) -> Size:
    if always(a < b) or always(a >= b):
        return int(always(a < b))
    return torch.sym_min(torch.sym_max(b - a, 0), 1)


def _equal(a: Size, b: Size) -> Size:
    if always(a == b) or always(a != b):
        return int(always(a == b))
    return 1 - _less(a, b) - _less(b, a)


def _where(condition: Size, a: Size, b: Size) -> Size:
    if isinstance(condition, int):
        return a if condition else b
    return b + condition * (a - b)


def _divide(a: Size, b: Size) -> Size:
    """Integers are divided towards zero."""
    if isinstance(a, _FLOATS):
        return a / b
    signs = [_where(_less(x, 0), -1, 1) for x in (a, b)]
    return (a * signs[0]) // (b * signs[1]) * signs[0] * signs[1]


def _minimum(a: Size, b: Size) -> Size:
    return a if always(a <= b) else b if always(b <= a) else torch.sym_min(a, b)


def _maximum(a: Size, b: Size) -> Size:
    return a if always(a >= b) else b if always(b >= a) else torch.sym_max(a, b)


_ON_INTEGERS: dict[str, Callable[..., Size]] = {
    "Abs": lambda a: _maximum(a, -a),
    "Where": _where,
    "Not": lambda a: 1 - a,
    "And": operator.mul,
    "Or": _maximum,
    "Xor": lambda a, b: 1 - _equal(a, b),
}
_COMPARISONS: dict[str, Callable[..., Size]] = {
    "Equal": _equal,
    "Less": _less,
    "Greater": lambda a, b: _less(b, a),
    "LessOrEqual": lambda a, b: 1 - _less(b, a),
    "GreaterOrEqual": lambda a, b: 1 - _less(a, b),
}
_ON_NUMBERS: dict[str, Callable[..., Size]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Neg": operator.neg,
    "Floor": lambda a: torch.sym_float(math.floor(a)),
    "Ceil": lambda a: torch.sym_float(math.ceil(a)),
    "Min": lambda *sizes: functools.reduce(_minimum, sizes),
    "Max": lambda *sizes: functools.reduce(_maximum, sizes),
}
_REDUCTIONS = {"ReduceProd": "Mul", "ReduceSum": "Add", "ReduceMin": "Min", "ReduceMax": "Max"}


def compute(node: Node, inputs: Sequence[Known]) -> Known | None:
    """The node's result, or None if it is not of the arithmetic that formulas can hold."""
    dtype = inputs[-1].dtype
    if node.op in ("Cast", "CastLike"):
        to = dtypes.dtype_of(node.attributes["to"]) if node.op == "Cast" else dtype
        return _cast(inputs[0], to)
    if node.op in _REDUCTIONS:
        return _reduce(node, *inputs)
    if node.op in _ON_NUMBERS:
        return _map(_ON_NUMBERS[node.op], inputs, dtype)
    if dtype.is_floating_point:
        return None
    if node.op == "Mod" and node.attributes.get("fmod"):
        return _map(lambda a, b: a - _divide(a, b) * b, inputs, dtype)
    if node.op == "Mod":
        return _map(operator.mod, inputs, dtype)
    if node.op in _COMPARISONS:
        return _map(_COMPARISONS[node.op], inputs, torch.bool)
    return _map(_ON_INTEGERS[node.op], inputs, dtype) if node.op in _ON_INTEGERS else None


def _map(function: Callable[..., Size], inputs: Sequence[Known], dtype: torch.dtype) -> Known:
    arrays = np.broadcast_arrays(*(x.entries for x in inputs))
    rows = zip(*(array.flat for array in arrays), strict=True)
    return Known.of([function(*map(_as_meant, row)) for row in rows], arrays[0].shape, dtype)


def _as_meant(number: Size) -> Size:
    """A float32 as the decimal that it was written as, so that 10 * 0.7 rounds down to 7."""
    if isinstance(number, float):
        return float(str(np.float32(number)))
    return int(number) if isinstance(number, bool) else number


def _cast(x: Known, dtype: torch.dtype) -> Known | None:
    if dtype.is_floating_point:
        return _map(torch.sym_float, [x], dtype)
    if dtype is torch.bool:
        return None if x.dtype.is_floating_point else _map(lambda a: 1 - _equal(a, 0), [x], dtype)
    return _map(torch.sym_int, [x], dtype) if dtype.itemsize >= 4 else None


def _reduce(node: Node, x: Known, axes: Known | None = None) -> Known | None:
    given = node.attributes.get("axes", []) if axes is None else listed(axes.tolist())
    if len(x.shape) != 1 or (not given and node.attributes.get("noop_with_empty_axes")):
        return None
    total = functools.reduce(_ON_NUMBERS[_REDUCTIONS[node.op]], x.entries)
    return Known.of([total], [1] if node.attributes.get("keepdims", 1) else [], x.dtype)
