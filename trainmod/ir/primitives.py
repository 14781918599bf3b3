"""The table of primitives: each one's operands, attributes, shape rule and meaning in NumPy.

Axes are never negative. Integers are exact and wrap around. NaN passes through every maximum,
minimum and clamp. An index is int64 and already in range.

A new primitive is a row here, a builder in `ops`, and a case in each runtime's lowering.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence, Set
from typing import Any

import numpy as np

from trainmod.arrays import Array
from trainmod.ir import dims, kernels
from trainmod.ir.dims import Dim, Shape
from trainmod.ir.primitive import (
    ANY,
    BITS,
    BOOLS,
    FLOAT,
    FLOATS,
    INT,
    INTS,
    NUMBERS,
    ONE_OR_MORE,
    OPTIONAL,
    DType,
    Primitive,
    TensorType,
    Typed,
    broadcast,
    broadcast_shapes,
    broadcast_to_bool,
    common_dtype,
    declared,
    like_first,
    may_be_equal,
    require,
    with_size,
)

TABLE: dict[str, Primitive] = {}


def _row(
    name: str,
    operands: Sequence[Set[DType]],
    attributes: Sequence[str],
    infer: Callable[..., TensorType],
    evaluate: Callable[..., Any] | None,
    last_repeats: range = range(1, 2),
) -> Primitive:
    TABLE[name] = Primitive(name, operands, attributes, infer, evaluate, last_repeats)
    return TABLE[name]


# Leaves

# A tensor of the batch, and a trained weight or updated buffer.
INPUT = _row("input", [], ["name", "shape", "dtype"], declared, None)
STATE = _row("state", [], ["name", "shape", "dtype"], declared, None)
CONSTANT = _row(
    "constant",
    [],
    # `name` is a frozen weight's FQN, or None. `is_weight` marks what was folded from one.
    ["array", "name", "is_weight"],
    lambda array, **_: TensorType(array.shape, array.dtype),
    lambda array, **_: array,
)
# Rows of a `StoredMatrix`. It takes no memory: a lowering expands it anew at each use.
STORED = _row(
    "stored",
    [],
    ["matrix", "start", "count"],
    lambda matrix, start, count: TensorType((count, matrix.shape[1]), FLOAT),
    lambda matrix, start, count: matrix.values(start, count),
)
SIZE = _row("size", [], ["extent"], lambda extent: TensorType((), INT), lambda extent: extent)
ARANGE = _row(
    "arange", [], ["size"], lambda size: TensorType((size,), INT), lambda size: np.arange(size)
)


# Element-wise. Operands have one type, and broadcast as in NumPy.


def _unary(name: str, evaluate: Callable[..., Any], types: Set[DType] = FLOATS) -> Primitive:
    return _row(name, [types], [], like_first, evaluate)


def _binary(name: str, evaluate: Callable[..., Any], types: Set[DType] = NUMBERS) -> Primitive:
    return _row(name, [types, types], [], broadcast, evaluate)


def _comparison(name: str, evaluate: Callable[..., Any]) -> Primitive:
    return _row(name, [NUMBERS, NUMBERS], [], broadcast_to_bool, evaluate)


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _where(condition: Typed, a: Typed, b: Typed) -> TensorType:
    return TensorType(broadcast_shapes(condition.shape, a.shape, b.shape), common_dtype(a, b))


UNARY = frozenset(
    {
        NEG := _unary("neg", np.negative, NUMBERS),
        ABS := _unary("abs", np.abs, NUMBERS),
        SIGN := _unary("sign", np.sign, NUMBERS),
        FLOOR := _unary("floor", np.floor),
        CEIL := _unary("ceil", np.ceil),
        ROUND := _unary("round", np.rint),
        EXP := _unary("exp", np.exp),
        LOG := _unary("log", np.log),
        SQRT := _unary("sqrt", np.sqrt),
        SIGMOID := _unary("sigmoid", _sigmoid),
        ERF := _unary("erf", kernels.erf),
        SIN := _unary("sin", np.sin),
        COS := _unary("cos", np.cos),
        TAN := _unary("tan", np.tan),
        ASIN := _unary("asin", np.arcsin),
        ACOS := _unary("acos", np.arccos),
        ATAN := _unary("atan", np.arctan),
        SINH := _unary("sinh", np.sinh),
        COSH := _unary("cosh", np.cosh),
        TANH := _unary("tanh", np.tanh),
        ASINH := _unary("asinh", np.arcsinh),
        ACOSH := _unary("acosh", np.arccosh),
        ATANH := _unary("atanh", np.arctanh),
        NOT := _unary("not", np.logical_not, BOOLS),
        ISNAN := _row("isnan", [FLOATS], [], broadcast_to_bool, np.isnan),
    }
)
BINARY = frozenset(
    {
        ADD := _binary("add", np.add),
        SUB := _binary("sub", np.subtract),
        MUL := _binary("mul", np.multiply),
        DIV := _binary("div", np.divide, FLOATS),
        POW := _binary("pow", np.power, FLOATS),
        MAXIMUM := _binary("maximum", np.maximum),
        MINIMUM := _binary("minimum", np.minimum),
        TRUNC_DIV := _binary("trunc_div", lambda a, b: (a - np.fmod(a, b)) // b, INTS),
        AND := _binary("and", np.bitwise_and, BITS),
        OR := _binary("or", np.bitwise_or, BITS),
        XOR := _binary("xor", np.bitwise_xor, BITS),
    }
)
COMPARISONS = frozenset(
    {
        EQ := _comparison("eq", np.equal),
        LT := _comparison("lt", np.less),
        LE := _comparison("le", np.less_equal),
    }
)
# `approximate` is whether it is the tanh form.
GELU = _row("gelu", [FLOATS], ["approximate"], like_first, kernels.gelu)
# A sigmoid whose error may be absolute, as is enough for a factor. It may be 0 from -18 down.
GATE = _unary("gate", _sigmoid)
# The bounds are floats, perhaps infinite.
CLAMP = _row("clamp", [FLOATS], ["low", "high"], like_first, lambda x, low, high: x.clip(low, high))
WHERE = _row("where", [BOOLS, NUMBERS, NUMBERS], [], _where, np.where)
CAST = _row(
    "cast",
    [ANY],
    ["dtype"],
    lambda x, dtype: TensorType(x.shape, dtype),
    lambda x, dtype: x.astype(dtype),
)
ELEMENTWISE = UNARY | BINARY | COMPARISONS | {GELU, GATE, CLAMP, WHERE, CAST}


# Along axes. An axis that is reduced is kept, with size 1.


def _reduction(name: str, function: Callable[..., Any], types: Set[DType] = NUMBERS) -> Primitive:
    def infer(x: Typed, axes: tuple[int, ...]) -> TensorType:
        require(list(axes) == sorted(set(axes)), "axes {} are not in order", axes)
        shape = x.shape
        for axis in axes:
            shape = with_size(shape, axis, 1)
        return TensorType(shape, x.dtype)

    return _row(name, [types], ["axes"], infer, lambda x, axes: function(x, axes, keepdims=True))


def _cumsum(x: Typed, axis: int) -> TensorType:
    require(0 <= axis < len(x.shape), "shape {} has no axis {}", x.shape, axis)
    return like_first(x)


REDUCTIONS = frozenset(
    {
        SUM := _reduction("sum", np.sum),
        MEAN := _reduction("mean", np.mean, FLOATS),
        AMAX := _reduction("amax", np.amax),
        AMIN := _reduction("amin", np.amin),
        PROD := _reduction("prod", np.prod),
    }
)
# The first of equal entries, or the first NaN.
ARGMAX = _row(
    "argmax",
    [NUMBERS],
    ["axis"],
    lambda x, axis: TensorType(with_size(x.shape, axis, 1), INT),
    lambda x, axis: np.argmax(x, axis, keepdims=True),
)
# The indices of the largest along the last axis, largest first. There is no NaN among them, and
# ties come in any order.
TOPK = _row(
    "topk",
    [NUMBERS],
    ["count"],
    lambda x, count: TensorType(with_size(x.shape, len(x.shape) - 1, count), INT),
    lambda x, count: np.argsort(-x, kind="stable")[..., :count],
)
CUMSUM = _row("cumsum", [NUMBERS], ["axis"], _cumsum, np.cumsum)
# Along the last axis.
SOFTMAX = _row("softmax", [FLOATS], [], like_first, lambda x: np.exp(kernels.log_softmax(x)))
LOG_SOFTMAX = _row("log_softmax", [FLOATS], [], like_first, kernels.log_softmax)


# Moving data


def _reshape(x: Typed, shape: Shape) -> TensorType:
    if dims.is_static(*x.shape, *shape):
        require(math.prod(x.shape) == math.prod(shape), "cannot reshape {} to {}", x.shape, shape)
    return TensorType(shape, x.dtype)


def _expand(x: Typed, shape: Shape) -> TensorType:
    fits = len(x.shape) == len(shape) and may_be_equal(broadcast_shapes(shape, x.shape), shape)
    require(fits, "cannot expand {} to {}", x.shape, shape)
    return TensorType(shape, x.dtype)


def _transpose(x: Typed, perm: tuple[int, ...]) -> TensorType:
    require(sorted(perm) == list(range(len(x.shape))), "{} does not permute {}", perm, x.shape)
    return TensorType(tuple(x.shape[axis] for axis in perm), x.dtype)


def _slice(x: Typed, axis: int, start: Dim, count: Dim, step: int) -> TensorType:
    shape = with_size(x.shape, axis, count)
    require(step > 0, "the step of a slice is {}", step)
    if dims.is_static(start, count, x.shape[axis]) and count != 0:
        last = start + (count - 1) * step
        require(0 <= start <= last < x.shape[axis], "{} to {} is outside {}", start, last, x.shape)
    return TensorType(shape, x.dtype)


def _concat(*xs: Typed, axis: int) -> TensorType:
    others = [with_size(x.shape, axis, 1) for x in xs]
    agree = all(may_be_equal(shape, others[0]) for shape in others)
    require(agree, "cannot join {} along axis {}", [x.shape for x in xs], axis)
    total = sum(x.shape[axis] for x in xs)
    return TensorType(with_size(xs[0].shape, axis, total), common_dtype(*xs))


def _pad(x: Typed, pads: Sequence[tuple[Dim, Dim]], value: float) -> TensorType:
    crops = any(dims.is_static(size) and size < 0 for pair in pads for size in pair)
    require(len(pads) == len(x.shape) and not crops, "cannot pad {} by {}", x.shape, pads)
    sizes = (size + before + after for size, (before, after) in zip(x.shape, pads, strict=True))
    return TensorType(dims.shape_of(sizes), x.dtype)


RESHAPE = _row("reshape", [ANY], ["shape"], _reshape, lambda x, shape: x.reshape(shape))
# It keeps the rank.
EXPAND = _row("expand", [ANY], ["shape"], _expand, lambda x, shape: np.broadcast_to(x, shape))
TRANSPOSE = _row("transpose", [ANY], ["perm"], _transpose, lambda x, perm: x.transpose(perm))
SLICE = _row(
    "slice",
    [ANY],
    ["axis", "start", "count", "step"],
    _slice,
    lambda x, axis, start, count, step: x.take(start + step * np.arange(count), axis),
)
CONCAT = _row(
    "concat", [ANY], ["axis"], _concat, lambda *xs, axis: np.concatenate(xs, axis), ONE_OR_MORE
)
# `pads` has a (before, after) pair for each axis.
PAD = _row(
    "pad",
    [ANY],
    ["pads", "value"],
    _pad,
    lambda x, pads, value: np.pad(x, pads, constant_values=value),
)
# The first entries along `axis`, as many as the scalar says. Its shape is the most that it can be,
# so it is only ever a result, or the operand of another `trim`.
TRIM = _row(
    "trim",
    [ANY, INTS],
    ["axis"],
    like_first,
    lambda x, count, axis: x.take(np.arange(min(count, x.shape[axis])), axis),
)


# Indexing


def _checked(index: Array, size: int) -> Array:
    if ((index < 0) | (index >= size)).any():
        raise IndexError(f"an index is outside [0, {size})")
    return index


def _take(x: Typed, index: Typed, axis: int) -> TensorType:
    require(len(index.shape) == 1, "the index has shape {}", index.shape)
    return TensorType(with_size(x.shape, axis, index.shape[0]), x.dtype)


def _gather(x: Typed, index: Typed, axis: int) -> TensorType:
    agree = may_be_equal(with_size(x.shape, axis, 1), with_size(index.shape, axis, 1))
    require(agree, "an index of shape {} does not fit {}", index.shape, x.shape)
    return TensorType(index.shape, x.dtype)


def _scatter(x: Typed, index: Typed, source: Typed, axis: int, add: bool) -> TensorType:
    fits = may_be_equal(_gather(x, index, axis).shape, source.shape)
    require(fits, "an index of shape {} has a source of shape {}", index.shape, source.shape)
    return TensorType(x.shape, common_dtype(x, source))


def _add_rows(x: Typed, index: Typed, source: Typed) -> TensorType:
    fits = len(x.shape) == 2 and may_be_equal(_take(x, index, 0).shape, source.shape)
    require(fits, "cannot add rows {} to {}", source.shape, x.shape)
    return TensorType(x.shape, common_dtype(x, source))


# The index itself. The run fails unless all of it is in [0, size).
CHECK = _row("check", [INTS], ["size"], like_first, _checked)
TAKE = _row("take", [ANY, INTS], ["axis"], _take, np.take)
GATHER = _row("gather", [ANY, INTS], ["axis"], _gather, np.take_along_axis)
SCATTER = _row("scatter", [NUMBERS, INTS, NUMBERS], ["axis", "add"], _scatter, kernels.scatter)
# x[index[i]] += source[i]
ADD_ROWS = _row("add_rows", [NUMBERS, INTS, NUMBERS], [], _add_rows, kernels.add_rows)


# Products and windows


def _matmul(a: Typed, b: Typed, transpose_a: bool, transpose_b: bool) -> TensorType:
    rows, inner = (a.shape[-1], a.shape[-2]) if transpose_a else a.shape[-2:]
    depth, columns = (b.shape[-1], b.shape[-2]) if transpose_b else b.shape[-2:]
    fits = may_be_equal((*a.shape[:-2], inner), (*b.shape[:-2], depth))
    require(fits, "cannot multiply {} by {}", a.shape, b.shape)
    return TensorType((*a.shape[:-2], rows, columns), FLOAT)


def _image(x: Typed, channels: Dim | None, places: Shape, channels_last: bool) -> TensorType:
    require(len(x.shape) == 4 and len(places) == 2, "{} is not a batch of images", x.shape)
    if channels_last:
        return TensorType((x.shape[0], *places, channels or x.shape[3]), FLOAT)
    return TensorType((x.shape[0], channels or x.shape[1], *places), FLOAT)


def _conv(
    x: Typed, weight: Typed, *_bias: Typed, places: Shape, channels_last: bool, **window: Any
) -> TensorType:
    axis = 3 if channels_last else 1
    fits = may_be_equal((x.shape[axis],), (weight.shape[axis] * window["groups"],))
    require(fits, "a weight of shape {} does not fit {}", weight.shape, x.shape)
    return _image(x, weight.shape[0], places, channels_last)


def _max_pool(x: Typed, places: Shape, channels_last: bool, **_: Any) -> TensorType:
    return _image(x, None, places, channels_last)


# Both 2-D, or of one rank with equal batch axes.
MATMUL = _row("matmul", [FLOATS, FLOATS], ["transpose_a", "transpose_b"], _matmul, kernels.matmul)
# The next two are 2-D. `places` is the result's height and width, and `padding` has a (before,
# after) pair for each. A weight is [out, in / groups, h, w], or with channels_last
# [out, h, w, in / groups]; a bias may follow it.
_WINDOW = ["places", "stride", "padding", "dilation", "channels_last"]
CONV = _row("conv", [FLOATS] * 3, [*_WINDOW, "groups"], _conv, kernels.conv, OPTIONAL)
MAX_POOL = _row("max_pool", [FLOATS], [*_WINDOW, "kernel"], _max_pool, kernels.max_pool)


# What only a front end makes. Passes replace these, so no lowering has them.

PLACEHOLDERS = frozenset(
    {
        # Draws from [0, 1), hashed from the random state and `key`. Coarse ones suit only flips.
        UNIFORM := _row(
            "uniform",
            [FLOATS],
            ["shape", "key", "coarse"],
            functools.partial(declared, dtype=FLOAT),
            kernels.uniform,
        ),
        # (gradient, x), in any number of dimensions. `padding` is the amount before each axis.
        MAX_POOL_GRADIENT := _row(
            "max_pool_gradient",
            [FLOATS, FLOATS],
            ["kernel", "stride", "padding", "dilation"],
            lambda gradient, x, **_: like_first(x),
            kernels.max_pool_gradient,
        ),
        # An integer 0, if the scalar is true. If not, the run fails, and `message` says why.
        REQUIRE := _row(
            "require",
            [BOOLS],
            ["message"],
            lambda holds, message: TensorType((), INT),
            lambda holds, message: _checked(np.asarray(not holds, INT), 1),
        ),
        # The result of an operator that cannot be exported: an error only if something needs it.
        REFUSED := _row("refused", [], ["shape", "dtype", "why"], declared, None),
    }
)
