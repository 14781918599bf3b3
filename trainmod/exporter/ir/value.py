"""A graph's one node type, and the walk and the rewrite that every pass is built on.

The primitives, with their inputs and then their attributes. Axes are never negative. Arithmetic and
comparisons see float32 or int64 alone; other types are only cast and moved. Integers are exact and
wrap around. NaN passes through every maximum, minimum and clamp.

Leaves
    input, state        name: a user input; a trained weight or updated buffer
    constant            array, name: a frozen weight's FQN, else None
    size                extent: that Dim as an int64 scalar
    arange              0 .. shape[0] - 1, as int64
Element-wise; operands have one dtype and broadcast as in NumPy
    UNARY (x)           float only, but for neg, abs and sign; `not` and `isnan` give bool
    gelu (x)            approximate: whether it is the tanh form
    clamp (x)           low, high: floats, perhaps infinite; float only
    BINARY (a, b)       div and pow: float only; trunc_div: int64 only; and, or, xor: bool or int64
    COMPARISONS (a, b)
    where (condition, a, b)
    cast (x)
Along axes
    REDUCTIONS (x)      axes: kept, with size 1; mean is float only
    argmax (x)          axis: kept; the first of equal entries, or the first NaN
    topk (x)            the indices of the shape[-1] largest along the last axis, largest first;
                        x has no NaN, and ties come in any order
    cumsum (x)          axis
    softmax, log_softmax (x)    along the last axis
Moving data
    reshape, expand (x) to `shape`; expand keeps the rank
    transpose (x)       perm
    slice (x)           axis, start, step: shape[axis] entries, all in range; step > 0
    concat (*xs)        axis
    pad (x)             pads: a (before, after) pair of Dims >= 0 for each axis; value
Indexing; an index is int64 and already in range
    check (index)       size, `index` itself; the run fails unless all of it is in [0, size)
    take (x, index)     axis: numpy.take with a 1-D index
    gather (x, index)   axis: torch.gather; the other axes are equal
    scatter (x, index, source)      axis, add: torch.scatter or scatter_add; likewise
    add_rows (x, index, source)     x[index[i]] += source[i], for a 2-D x and a 1-D index
Products and windows
    matmul (a, b)       transpose_a, transpose_b; both 2-D, or of one rank with equal batch axes
    conv (x, weight[, bias])        stride, padding, dilation, groups, channels_last
    max_pool (x)        kernel, stride, padding, dilation, channels_last

The last two are 2-D, with a (before, after) pair of padding for each axis. A weight is
[out, in / groups, h, w], or with channels_last [out, h, w, in / groups].

Some kinds never reach a lowering. Passes expand `uniform` and `max_pool_gradient`, and `refused`
stands for the result of an operator that cannot be exported.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from trainmod.exporter.ir.dims import Shape

FLOAT = np.dtype(np.float32)
INT = np.dtype(np.int64)
BOOL = np.dtype(np.bool_)

UNARY = frozenset(
    {
        *("neg", "abs", "sign", "floor", "ceil", "round", "not", "isnan"),
        *("exp", "log", "sqrt", "sigmoid", "erf", "sin", "cos", "tan", "asin", "acos", "atan"),
        *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    }
)
BINARY = frozenset(
    {"add", "sub", "mul", "div", "pow", "maximum", "minimum", "trunc_div", "and", "or", "xor"}
)
COMPARISONS = frozenset({"eq", "lt", "le"})
ELEMENTWISE = UNARY | BINARY | COMPARISONS | {"gelu", "clamp", "where", "cast"}
REDUCTIONS = frozenset({"sum", "mean", "amax", "amin", "prod"})

_serials = itertools.count()


class Value:
    """One tensor and how it is computed. It never changes, and is equal only to itself."""

    __slots__ = ("attrs", "dtype", "inputs", "op", "serial", "shape")

    def __init__(
        self, op: str, inputs: Sequence[Value], shape: Shape, dtype: np.dtype[Any], /, **attrs: Any
    ) -> None:
        self.op = op
        self.inputs = tuple(inputs)
        self.shape = shape
        self.dtype = dtype
        self.attrs = attrs
        self.serial = next(_serials)

    def __getitem__(self, attribute: str) -> Any:
        return self.attrs[attribute]

    def __repr__(self) -> str:
        attrs = {key: value for key, value in self.attrs.items() if key != "array"}
        inputs = ", ".join(f"%{x.serial}" for x in self.inputs)
        return f"%{self.serial}: {self.dtype}{list(self.shape)} = {self.op}({inputs}) {attrs or ''}"

    @property
    def rank(self) -> int:
        return len(self.shape)

    def with_inputs(self, inputs: Sequence[Value]) -> Value:
        return Value(self.op, inputs, self.shape, self.dtype, **self.attrs)


def walk(roots: Iterable[Value]) -> list[Value]:
    """All that `roots` are computed from, in the order it was made, which is an order to run in."""
    seen = set(roots)
    pending = list(seen)
    while pending:
        for x in pending.pop().inputs:
            if x not in seen:
                seen.add(x)
                pending.append(x)
    return sorted(seen, key=lambda value: value.serial)


def count_uses(roots: Sequence[Value]) -> Counter[Value]:
    uses = Counter(roots)
    for value in walk(roots):
        uses.update(value.inputs)
    return uses


def rewrite(roots: Sequence[Value], rule: Callable[[Value, Value], Value | None]) -> list[Value]:
    """Rebuild a graph in order, putting `rule(new, old)` in each value's place unless it is None.

    `new` is `old` on rewritten inputs. Leaves are passed as they are, so they keep their identity.
    """
    done: dict[Value, Value] = {}
    for old in walk(roots):
        new = old.with_inputs([done[x] for x in old.inputs]) if old.inputs else old
        replacement = rule(new, old)
        done[old] = new if replacement is None else replacement
    return [done[root] for root in roots]
