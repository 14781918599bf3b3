"""Complex tensors inside a model, as in rotary embeddings and spectrograms.

The graph holds one as floats with a last axis of two, and a rule sees it as its two parts. A
Fourier transform is a matrix product, which suits the few hundred points of a frame of audio.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainmod.frontends.torch.operators.rules.pointwise import atan2, hypot
from trainmod.frontends.torch.operators.rules.pooling import along_axes
from trainmod.frontends.torch.operators.rules.products import product
from trainmod.frontends.torch.operators.rules.registry import RULES, Result
from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.dims import Dim
from trainmod.ir.primitive import Primitive
from trainmod.ir.value import FLOAT, Value

_LONGEST_TRANSFORM = 4096
_UNSCALED, _BY_ROOT_N, _BY_N = range(3)
# These change only how the same floats are read.
_VIEWS = ("view_as_real", "view_as_complex")


@dataclass(frozen=True)
class Pair:
    real: Value
    imaginary: Value


def _split(x: Value) -> Pair:
    return Pair(*(ops.reshape(ops.slice_(x, -1, i, 1), x.shape[:-1]) for i in range(2)))


def _joined(z: Pair) -> Value:
    shape = ops.broadcast_shapes(z.real.shape, z.imaginary.shape)
    parts = (ops.reshape(ops.expand(x, shape), (*shape, 1)) for x in (z.real, z.imaginary))
    return ops.concat(list(parts), -1)


def _pair(x: Any) -> Pair:
    if isinstance(x, Pair):
        return x
    if isinstance(x, complex):
        return Pair(ops.as_value(x.real, FLOAT), ops.as_value(x.imag, FLOAT))
    real = ops.as_value(x, FLOAT)
    return Pair(real, ops.full(real.shape, 0.0))


def _times(a: Any, b: Any, multiply: Callable[[Any, Any], Value] = operator.mul) -> Pair:
    if not isinstance(b, Pair | complex):
        return Pair(multiply(_pair(a).real, b), multiply(_pair(a).imaginary, b))
    if not isinstance(a, Pair | complex):
        return Pair(multiply(a, _pair(b).real), multiply(a, _pair(b).imaginary))
    a, b = _pair(a), _pair(b)
    return Pair(
        multiply(a.real, b.real) - multiply(a.imaginary, b.imaginary),
        multiply(a.real, b.imaginary) + multiply(a.imaginary, b.real),
    )


def _conjugate(z: Pair) -> Pair:
    if z.real.dtype != FLOAT:  # the tracer is asking where a view's entries lie
        raise NotImplementedError("writing to a conjugated view is not supported")
    return Pair(z.real, -z.imaginary)


def _abs(z: Pair) -> Value:
    return hypot(z.real, z.imaginary)


def _divide(a: Any, b: Any, *_: object) -> Pair:
    if not isinstance(b, Pair | complex):
        return _times(a, b, operator.truediv)
    size = _abs(_pair(b))
    return _divide(_times(a, _divide(_conjugate(_pair(b)), size)), size)


def _polar(size: Any, angle: Value) -> Pair:
    return _times(Pair(ops.unary(prims.COS, angle), ops.unary(prims.SIN, angle)), size)


def _power(z: Any, n: Any) -> Any:
    if not isinstance(n, int | float) or n % 1 or not 0 < abs(n) <= 16:
        raise NotImplementedError("a complex power must be a small whole number")
    result = functools.reduce(_times, [z] * abs(int(n)))
    return result if n > 0 else _divide(1.0, result)


def _equal(a: Any, b: Any) -> Value:
    a, b = _pair(a), _pair(b)
    return ops.eq(a.real, b.real) & ops.eq(a.imaginary, b.imaginary)


def _sum(op: Primitive, a: Any, b: Any, alpha: Any = 1) -> Pair:
    a, b = _pair(a), _times(b, alpha)
    return Pair(ops.binary(op, a.real, b.real), ops.binary(op, a.imaginary, b.imaginary))


def _dft_matrix(inputs: Dim, outputs: Dim, points: Dim, scaling: int, is_forward: bool) -> Pair:
    """[inputs, outputs] of the matrix of a transform over so many points."""
    if dims.example_of(points) > _LONGEST_TRANSFORM:
        raise NotImplementedError(f"it transforms more than {_LONGEST_TRANSFORM} points at once")
    turns = ops.along(ops.arange(inputs), 0, 2) * ops.arange(outputs)
    turns = turns - ops.trunc_div(turns, points) * points
    count = ops.as_value(points, FLOAT)
    angle = turns / count * (-2 * math.pi if is_forward else 2 * math.pi)
    divisor = ops.as_value(1.0, FLOAT) if scaling == _UNSCALED else count
    waves = _polar(1.0 / (ops.sqrt(divisor) if scaling == _BY_ROOT_N else divisor), angle)
    # Exactly zero at a half turn, or the phase of a real bin would be pi or minus pi by chance.
    return Pair(waves.real, ops.where(ops.eq(turns * 2, points), 0.0, waves.imaginary))


def _multiply_axis(axis: int, x: Value, matrix: Value) -> Value:
    return ops.move_axis(along_axes(ops.move_axis(x, axis, -1), [matrix]), -1, axis)


def _transform(out: Result, z: Any, axes: Sequence[int], scaling: int, is_forward: bool) -> Any:
    for axis in reversed(axes):
        size = _pair(z).real.shape[axis]
        waves = _dft_matrix(size, out.shape[axis], size, scaling, is_forward)
        z = _times(z, waves, functools.partial(_multiply_axis, axis))
    return z


def _to_real(out: Result, z: Pair, axes: Sequence[int], scaling: int, points: Dim) -> Value:
    z, axis = _transform(out, z, axes[:-1], scaling, False), axes[-1]
    bins = ops.along(ops.arange(z.real.shape[axis]), 0, 2)
    # A bin stands for its mirror image too, unless it is its own.
    counts = (bins * 2 < points) + (bins * 2 <= points)
    counts = ops.cast(counts - ops.eq(bins, 0), FLOAT)
    waves = _times(_dft_matrix(bins.shape[0], points, points, scaling, False), counts)
    return _times(z, waves, functools.partial(_multiply_axis, axis)).real


def _product(out: Result, a: Any, b: Any) -> Pair:
    return _times(a, b, functools.partial(product, out))


def _as_rule(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda out, *args: function(*args)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "complex": Pair,
    "polar": _polar,
    "_conj": _conjugate,
    "_conj_physical": _conjugate,
    "conj_physical": _conjugate,
    "add": functools.partial(_sum, prims.ADD),
    "sub": functools.partial(_sum, prims.SUB),
    "mul": _times,
    "div": _divide,
    "reciprocal": functools.partial(_divide, 1.0),
    "pow": _power,
    "abs": _abs,
    "angle": lambda z: atan2(z.imaginary, z.real),
    "sgn": lambda z: _divide(z, ops.where(_equal(z, 0.0), 1.0, _abs(z))),
    "exp": lambda z: _polar(ops.exp(z.real), z.imaginary),
    "log": lambda z: Pair(ops.log(_abs(z)), atan2(z.imaginary, z.real)),
    "eq": _equal,
    "ne": lambda a, b: ~_equal(a, b),
}
_RULES: dict[str, Callable[..., Any]] = {
    "mm": _product,
    "bmm": _product,
    "_fft_c2c": _transform,
    "_fft_r2c": lambda out, x, axes, scaling, _: _transform(out, x, axes, scaling, True),
    "_fft_c2r": _to_real,
}
_RULES |= {name: _as_rule(function) for name, function in _FUNCTIONS.items()}

# What does the same to each part, by the positions of the arguments that have parts.
_PARTWISE_BY_POSITIONS = {
    (): """
        zeros zeros_like new_zeros zero
        empty empty_like new_empty empty_strided new_empty_strided
    """,
    (0,): """
        alias detach clone lift_fresh _to_copy neg scalar_tensor
        view _unsafe_view _reshape_alias squeeze unsqueeze
        expand repeat permute transpose t flip unfold
        slice select slice_backward select_backward split split_with_sizes unbind
        cat stack index index_select gather sum mean cumsum
    """,
    (1,): "copy fill full full_like",
    (0, 2): "index_put masked_fill constant_pad_nd",
    (0, 3): "index_add scatter_add",
    (1, 2): "where",
}
_PARTWISE = {
    name: positions for positions, names in _PARTWISE_BY_POSITIONS.items() for name in names.split()
}


def _part(x: Any, name: str) -> Any:
    if isinstance(x, list):
        return [_part(item, name) for item in x]
    if isinstance(x, Pair | Value):
        return getattr(_pair(x), name)
    return x.real if name == "real" else x.imag


def _partwise(name: str, out: Any, *args: Any) -> Any:
    real, imaginary = (
        RULES[f"aten::{name}"](
            out, *(_part(x, part) if i in _PARTWISE[name] else x for i, x in enumerate(args))
        )
        for part in ("real", "imaginary")
    )
    return list(map(Pair, real, imaginary)) if isinstance(out, list) else Pair(real, imaginary)


def involves(*items: Any) -> bool:
    return any(
        x.is_complex() if isinstance(x, Tensor) else isinstance(x, list | tuple) and involves(*x)
        for x in items
    )


def has_rule(operator: str) -> bool:
    """Whether an operator, such as `aten::mul`, takes complex tensors."""
    name = operator.removeprefix("aten::")
    return name in _VIEWS or name in _PARTWISE or name in _RULES


def rule_for(operator: str, arguments: Sequence[Any], results: Any) -> Callable[..., Any] | None:
    """A rule for a call on these tensors, some of which are complex."""
    name = operator.removeprefix("aten::")
    if name in _VIEWS:
        return lambda out, x: x
    inner = functools.partial(_partwise, name) if name in _PARTWISE else _RULES.get(name)
    reinterprets = name == "view" and isinstance(arguments[1], torch.dtype)
    if inner is None or reinterprets:
        return None

    def parted(given: Any, operand: Any) -> Any:
        if isinstance(given, list | tuple):
            return list(map(parted, given, operand))
        return _split(operand) if involves(given) else operand

    def of_a_part(tensor: Tensor, out: Result) -> Result:
        return Result(out.shape[:-1], FLOAT) if tensor.is_complex() else out

    def stored(tensor: Tensor, z: Any) -> Any:
        if not isinstance(z, Pair):
            return z
        if tensor.dtype == torch.bool:
            return ~_equal(z, 0.0)
        return _joined(z) if tensor.is_complex() else z.real

    def rule(out: Any, *operands: Any) -> Any:
        parts = parted(arguments, operands)
        if isinstance(out, list):
            return list(map(stored, results, inner(list(map(of_a_part, results, out)), *parts)))
        return stored(results, inner(of_a_part(results, out), *parts))

    return rule
