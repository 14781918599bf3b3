"""Builders for the primitives. They infer shapes, take Python numbers, and skip no-ops."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import sympy

from trainmod.exporter.ir import dims
from trainmod.exporter.ir.dims import Dim, Shape
from trainmod.exporter.ir.value import BOOL, COMPARISONS, FLOAT, INT, UNARY, Value

Operand: TypeAlias = Any  # a Value, a Python number or a Dim
DType: TypeAlias = np.dtype[Any]

_FLOAT_OPERATIONS = {
    **{"Add": "add", "Mul": "mul", "Max": "maximum", "Min": "minimum"},
    **{"IntTrueDiv": "div", "FloatTrueDiv": "div", "Pow": "pow", "FloatPow": "pow"},
}


def constant(array: Any, dtype: DType | None = None, name: str | None = None) -> Value:
    with np.errstate(over="ignore"):
        array = np.asarray(array, dtype)
    return Value("constant", (), array.shape, array.dtype, array=array, name=name)


def as_value(x: Operand, dtype: DType) -> Value:
    if isinstance(x, Value):
        return cast(x, dtype)
    if isinstance(x, sympy.Basic):
        if x.free_symbols:
            return cast(_from_sizes(x), dtype)
        x = int(x) if x.is_Integer else float(x)
    with np.errstate(over="ignore", invalid="ignore"):
        return constant(np.asarray(x).astype(dtype))


def _from_sizes(x: Any) -> Value:
    """A number that Python code computed from dynamic sizes."""
    if x.is_integer:
        return Value("size", (), (), INT, extent=x)
    kind, operands = type(x).__name__, [as_value(operand, FLOAT) for operand in x.args]
    if kind == "ToFloat":
        return operands[0]
    if kind.startswith("OpaqueUnaryFn_") and kind.partition("_")[2] in UNARY:
        return unary(kind.partition("_")[2], operands[0])
    if kind not in _FLOAT_OPERATIONS:
        raise NotImplementedError(f"{x} cannot be computed from dynamic sizes")
    return functools.reduce(functools.partial(binary, _FLOAT_OPERATIONS[kind]), operands)


def scalar_of(x: Value) -> Any:
    """The one number that fills `x`, if it is plainly so; else None."""
    while x.op in ("expand", "reshape", "transpose"):
        x = x.inputs[0]
    # A named constant may be a buffer that turns out to be updated.
    is_plain = x.op == "constant" and x["array"].size == 1 and x["name"] is None
    return x["array"].item() if is_plain else None


def full(shape: Iterable[Dim], fill: Operand, dtype: DType = FLOAT) -> Value:
    return expand(as_value(fill, dtype), shape)


def arange(size: Dim) -> Value:
    size = dims.dim(size)
    if dims.is_static(size):
        return constant(np.arange(size, dtype=INT))
    return Value("arange", (), (size,), INT)


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        others = [size for size in sizes if size != 1]
        if len({size for size in others if dims.is_static(size)}) > 1:
            raise ValueError(f"shapes {shapes} do not broadcast")
        result.append(others[0] if others else 1)
    return tuple(result)


def cast(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else Value("cast", (x,), x.shape, dtype)


def widen(x: Value) -> Value:
    """`x` in one of the two types that arithmetic is done in."""
    return x if x.dtype == FLOAT else cast(x, INT)


def unary(op: str, x: Value) -> Value:
    if op == "not":
        return Value(op, (cast(x, BOOL),), x.shape, BOOL)
    if op in ("neg", "abs", "sign") and x.dtype != FLOAT:
        return cast(Value(op, (widen(x),), x.shape, INT), x.dtype)
    return Value(op, (cast(x, FLOAT),), x.shape, BOOL if op == "isnan" else FLOAT)


def _is_float(x: Operand) -> bool:
    return isinstance(x, float) or (isinstance(x, sympy.Basic) and not x.is_integer)


def _common_dtype(*operands: Operand) -> DType:
    dtypes = {x.dtype for x in operands if isinstance(x, Value)}
    if FLOAT in dtypes or any(map(_is_float, operands)):
        return FLOAT
    if dtypes == {BOOL} and all(isinstance(x, Value | bool) for x in operands):
        return BOOL
    return INT


def binary(op: str, a: Operand, b: Operand) -> Value:
    """Integers of any width give int64, and a float on either side gives float32."""
    dtype = FLOAT if op in ("div", "pow") else _common_dtype(a, b)
    if dtype == BOOL and op not in ("and", "or", "xor"):
        dtype = INT
    a, b = as_value(a, dtype), as_value(b, dtype)
    shape = broadcast_shapes(a.shape, b.shape)
    return Value(op, (a, b), shape, BOOL if op in COMPARISONS else dtype)


add, sub, mul, div, power, maximum, minimum, trunc_div, eq, lt, le, and_, or_, xor = (
    functools.partial(binary, op)
    for op in (
        *("add", "sub", "mul", "div", "pow", "maximum", "minimum", "trunc_div"),
        *("eq", "lt", "le", "and", "or", "xor"),
    )
)
neg, abs_, floor, exp, log, sqrt, sigmoid, tanh, not_ = (
    functools.partial(unary, op)
    for op in ("neg", "abs", "floor", "exp", "log", "sqrt", "sigmoid", "tanh", "not")
)


def gelu(x: Value, approximate: bool) -> Value:
    return Value("gelu", (x,), x.shape, FLOAT, approximate=approximate)


def normal_cdf(x: Value) -> Value:
    return add(mul(unary("erf", mul(x, math.sqrt(0.5))), 0.5), 0.5)


def clamp(x: Value, low: float = -math.inf, high: float = math.inf) -> Value:
    return Value("clamp", (x,), x.shape, FLOAT, low=float(low), high=float(high))


def is_relu(x: Value) -> bool:
    return x.op == "clamp" and (x["low"], x["high"]) == (0, math.inf)


def where(condition: Value, a: Operand, b: Operand) -> Value:
    dtype = _common_dtype(a, b)
    condition, a, b = cast(condition, BOOL), as_value(a, dtype), as_value(b, dtype)
    if dtype == BOOL:
        return or_(and_(condition, a), and_(not_(condition), b))
    shape = broadcast_shapes(condition.shape, a.shape, b.shape)
    return Value("where", (condition, a, b), shape, dtype)


def _with(shape: Shape, axis: int, size: Dim) -> Shape:
    return (*shape[:axis], dims.dim(size), *shape[axis + 1 :])


def reduce(op: str, x: Value, axes: Iterable[int]) -> Value:
    x = widen(x)
    kept = tuple(sorted({axis % x.rank for axis in axes if x.shape[axis] != 1}))
    if not kept:
        return x
    shape = tuple(1 if axis in kept else size for axis, size in enumerate(x.shape))
    return Value(op, (x,), shape, x.dtype, axes=kept)


def argmax(x: Value, axis: int) -> Value:
    axis %= x.rank
    return Value("argmax", (widen(x),), _with(x.shape, axis, 1), INT, axis=axis)


def topk(x: Value, k: Dim) -> Value:
    return Value("topk", (widen(x),), _with(x.shape, x.rank - 1, k), INT)


def cumsum(x: Value, axis: int) -> Value:
    x = widen(x)
    return Value("cumsum", (x,), x.shape, x.dtype, axis=axis % x.rank)


def softmax(x: Value, op: str = "softmax") -> Value:
    return Value(op, (x,), x.shape, FLOAT)


def reshape(x: Value, shape: Iterable[Dim]) -> Value:
    sizes = dims.shape_of(shape)
    if -1 in sizes:
        rest = dims.numel(size for size in sizes if size != -1)
        sizes = _with(sizes, sizes.index(-1), dims.floor_div(dims.numel(x.shape), rest))
    if dims.is_static(*sizes, *x.shape) and math.prod(sizes) != math.prod(x.shape):
        raise ValueError(f"cannot reshape {x.shape} to {sizes}")
    if x.op == "reshape":
        x = x.inputs[0]
    return x if sizes == x.shape else Value("reshape", (x,), sizes, x.dtype)


def with_rank(x: Value, rank: int) -> Value:
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def along(x: Value, axis: int, rank: int) -> Value:
    """A vector laid along `axis`, to broadcast against a tensor of that rank."""
    return reshape(x, _with((1,) * rank, axis % rank, dims.numel(x.shape)))


def expand(x: Value, shape: Iterable[Dim]) -> Value:
    sizes = dims.shape_of(shape)
    x = with_rank(x, len(sizes))
    return x if sizes == x.shape else Value("expand", (x,), sizes, x.dtype)


def transpose(x: Value, perm: Iterable[int]) -> Value:
    order = tuple(int(axis) % x.rank for axis in perm)
    if x.op == "transpose":
        x, order = x.inputs[0], tuple(x["perm"][axis] for axis in order)
    shape = tuple(x.shape[axis] for axis in order)
    moved = [axis for axis in order if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    return Value("transpose", (x,), shape, x.dtype, perm=order)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    order.insert(destination % x.rank, order.pop(source))
    return transpose(x, order)


def slice_(x: Value, axis: int, start: Dim, count: Dim, step: int = 1) -> Value:
    axis %= x.rank
    start, shape = dims.dim(start), _with(x.shape, axis, count)
    if start == 0 and shape == x.shape:
        return x
    return Value("slice", (x,), shape, x.dtype, axis=axis, start=start, step=step)


def concat(xs: Sequence[Value], axis: int) -> Value:
    axis %= xs[0].rank
    xs = [x for x in xs if x.shape[axis] != 0] or xs[:1]
    if len(xs) == 1:
        return xs[0]
    shape = _with(xs[0].shape, axis, sum(x.shape[axis] for x in xs))
    return Value("concat", xs, shape, xs[0].dtype, axis=axis)


def pad(x: Value, pads: Sequence[tuple[Dim, Dim]], value: float = 0) -> Value:
    """A fixed negative amount crops."""
    grow = []
    for axis, pair in enumerate(pads):
        cuts = [-min(size, 0) if dims.is_static(size) else 0 for size in dims.shape_of(pair)]
        x = slice_(x, axis, cuts[0], x.shape[axis] - sum(cuts))
        grow.append(dims.shape_of((pair[0] + cuts[0], pair[1] + cuts[1])))
    if all(pair == (0, 0) for pair in grow):
        return x
    shape = dims.shape_of(size + sum(pair) for size, pair in zip(x.shape, grow, strict=True))
    return Value("pad", (x,), shape, x.dtype, pads=tuple(grow), value=value)


def pad_axis(x: Value, axis: int, before: Dim, after: Dim, value: float = 0) -> Value:
    pads = [(before, after) if i == axis % x.rank else (0, 0) for i in range(x.rank)]
    return pad(x, pads, value)


def check(index: Value, size: Dim) -> Value:
    return Value("check", (cast(index, INT),), index.shape, INT, size=dims.dim(size))


def take(x: Value, index: Value, axis: int) -> Value:
    """The index may have any rank, as in `numpy.take`."""
    axis %= x.rank
    flat = reshape(index, (dims.numel(index.shape),))
    taken = Value("take", (x, flat), _with(x.shape, axis, flat.shape[0]), x.dtype, axis=axis)
    return reshape(taken, (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))


def gather(x: Value, index: Value, axis: int) -> Value:
    return Value("gather", (x, index), index.shape, x.dtype, axis=axis % x.rank)


def scatter(x: Value, index: Value, source: Value, axis: int, *, add: bool) -> Value:
    inputs = (widen(x), index, widen(cast(source, x.dtype)))
    result = Value("scatter", inputs, x.shape, inputs[0].dtype, axis=axis % x.rank, add=add)
    return cast(result, x.dtype)


def add_rows(x: Value, index: Value, source: Value) -> Value:
    return Value("add_rows", (x, index, source), x.shape, x.dtype)


def matmul(a: Value, b: Value, transpose_a: bool = False, transpose_b: bool = False) -> Value:
    shape = (*a.shape[:-2], a.shape[-1 if transpose_a else -2], b.shape[-2 if transpose_b else -1])
    return Value("matmul", (a, b), shape, FLOAT, transpose_a=transpose_a, transpose_b=transpose_b)
