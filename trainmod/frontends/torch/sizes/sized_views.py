"""The shapes of slices, reshapes and their like, as formulas that hold at every dynamic size.

Torch's own ask which case the traced sizes are in, and are right for that case alone. Each function
here returns the arguments for the operator's rule, and a fake result.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainmod.frontends.torch import compat
from trainmod.frontends.torch.compat import OpOverload, make_contiguous_strides_for, tree_leaves
from trainmod.frontends.torch.sizes.questions import Environment, Generality

aten = torch.ops.aten

Size = Any  # int | torch.SymInt
Traced = tuple[Sequence[Any], Any]

_THE_END = 1 << 62


def is_dynamic(args: Any) -> bool:
    """Whether there is a dynamic size among `args`, or in the layout of a tensor among them."""
    return any(
        compat.has_dynamic_layout(x)
        if isinstance(x, Tensor)
        else isinstance(x, torch.SymInt | torch.SymFloat)
        for x in tree_leaves(args)
    )


def _hint(size: Size) -> int | None:
    """The size as it is traced, or None if it depends on values."""
    hint = size if isinstance(size, int) else compat.hint(size)
    return None if hint is None else int(hint)


def _in_order(env: Environment, a: Size, b: Size) -> tuple[Size, Size] | None:
    """The two sizes, the smaller first, if it is the same one at all sizes."""
    m, n = _hint(a), _hint(b)
    if (m is None or n is None or m <= n) and env.decide(a <= b):
        return a, b
    return (b, a) if (m is None or n is None or n <= m) and env.decide(b <= a) else None


def _smaller(env: Environment, a: Size, b: Size) -> Size:
    pair = _in_order(env, a, b)
    return torch.sym_min(a, b) if pair is None else pair[0]


def _larger(env: Environment, a: Size, b: Size) -> Size:
    pair = _in_order(env, a, b)
    return torch.sym_max(a, b) if pair is None else pair[1]


def _from_front(env: Environment, index: Size, size: Size) -> Size:
    is_negative = env.decide(index < 0)
    if is_negative is None:
        return index + size * torch.sym_min(torch.sym_max(-index, 0), 1)
    return index + size if is_negative else index


def _simplest(env: Environment, size: Size, *candidates: Size) -> Size:
    """`size`, or a number or candidate that it always equals."""
    if _hint(size) is None:
        return size
    for candidate in (_hint(size), *candidates):
        is_equal = size == candidate
        if isinstance(is_equal, torch.SymBool) and env.always(compat.formula(is_equal)):
            compat.check(is_equal)
            return candidate
    return size


def _span(env: Environment, size: Size, start: Size, end: Size, step: Size) -> tuple[Size, Size]:
    """Where a Python slice starts, and how many entries it has."""

    def clamped(index: Size) -> Size:
        if isinstance(index, int) and index >= _THE_END:
            return size
        return _smaller(env, _larger(env, _from_front(env, index, size), 0), size)

    compat.check(step > 0, lambda: "slice step must be positive")
    first = 0 if start is None else clamped(start)
    length = _larger(env, (size if end is None else clamped(end)) - first, 0)
    count = (length + step - 1) // step
    is_single = isinstance(count, torch.SymInt) and _hint(count) == 1
    may_assume = env.generality is Generality.NONEMPTY
    if may_assume and is_single and env.always(compat.formula(count <= 1)):
        compat.check(count == 1)
    return first, _simplest(env, count)


def _strided(env: Environment, x: Tensor, shape: Any, strides: Any, skipped: Size = 0) -> Tensor:
    with env.suppress_guards():
        return x.as_strided(shape, strides, x.storage_offset() + skipped)


def _part(env: Environment, x: Tensor, axis: int, start: Size, count: Size, step: Size) -> Tensor:
    shape, strides = list(x.shape), list(x.stride())
    shape[axis], strides[axis] = count, strides[axis] * step
    return _strided(env, x, shape, strides, start * x.stride(axis))


def _slice(env: Environment, _: OpOverload, x: Tensor, axis: int, *bounds: Size) -> Traced:
    start, count = _span(env, x.shape[axis], *bounds)
    step = int(bounds[2])
    return (x, axis, start, None, step), _part(env, x, axis, start, count, step)


def _slice_backward(
    env: Environment, _: OpOverload, gradient: Tensor, shape: Any, axis: int, *bounds: Size
) -> Traced:
    start = _span(env, shape[axis], *bounds)[0]
    return (gradient, shape, axis, start, None, int(bounds[2])), gradient.new_empty(shape)


def _position(env: Environment, index: Size, size: Size) -> Size:
    for fits in (index >= -size, index < size):
        compat.check_index(fits, lambda: f"index {index} is out of range for a size of {size}")
    return _from_front(env, index, size)


def _select(env: Environment, _: OpOverload, x: Tensor, axis: int, index: Size) -> Traced:
    index = _position(env, index, x.shape[axis])
    shape, strides = list(x.shape), list(x.stride())
    del shape[axis], strides[axis]
    return (x, axis, index), _strided(env, x, shape, strides, index * x.stride(axis))


def _select_backward(
    env: Environment, _: OpOverload, gradient: Tensor, shape: Any, axis: int, index: Size
) -> Traced:
    return (gradient, shape, axis, _position(env, index, shape[axis])), gradient.new_empty(shape)


def pieces(x: Tensor, length: Size, axis: int) -> tuple[Tensor, ...]:
    """`split`. A smaller size gives fewer pieces; here it gives empty ones, often as good."""
    size = x.shape[axis]
    env = compat.symbol_table(size if isinstance(size, torch.SymInt) else length)
    compat.check(length > 0, lambda: f"split_size must be positive, but is {length}")
    number = _simplest(env, (size + length - 1) // length)
    number = int(number) if _hint(number) is None else number
    count = max(_hint(number) or 0, 1)
    compat.check(number <= count)
    env.doubt(number)
    env.depends_on_hints |= isinstance(number, torch.SymInt)
    return tuple(aten.slice(x, axis, i * length, (i + 1) * length) for i in range(count))


def _view(env: Environment, func: OpOverload, x: Tensor, sizes: Sequence[Size]) -> Traced:
    count, shape = x.numel(), list(sizes)
    free = [axis for axis, size in enumerate(shape) if isinstance(size, int) and size == -1]
    if len(free) == 1:
        rest = math.prod(shape[: free[0]] + shape[free[0] + 1 :])
        compat.check(rest != 0, lambda: f"the size -1 in {shape} could be any number")
        shape[free[0]] = _simplest(env, count // rest, *x.shape)
    compat.check(
        math.prod(shape) == count, lambda: f"shape {sizes} is invalid for input of size {count}"
    )
    for size in shape:
        compat.check(size >= 0, lambda: f"shape {sizes} is invalid")
    return (x, shape), _strided(env, x, shape, _view_strides(env, x, shape))


def _view_strides(env: Environment, x: Tensor, shape: Sequence[Size]) -> Sequence[Size]:
    """They only decide whether a later reshape copies, so they need no condition."""
    with env.suppress_guards():
        if x.numel() == 0 or x.is_contiguous():
            return make_contiguous_strides_for(list(shape))
        return aten.view.default(x, shape).stride()


def _squeeze(env: Environment, func: OpOverload, x: Tensor, axes: Any = None) -> Traced:
    """An axis that is 1 only at some sizes stays, and those sizes are in doubt."""
    chosen = range(x.ndim) if axes is None else tree_leaves(axes)
    dropped = set()
    for axis in chosen if x.ndim else ():
        is_one = env.decide(x.shape[axis] == 1)
        if _hint(x.shape[axis]) is None:
            is_one = env.branch(x.shape[axis] == 1)
        elif is_one is None and _hint(x.shape[axis]) == 1:
            is_one = env.depends_on_hints = True
            compat.check(x.shape[axis] == 1)
        elif is_one is None:
            env.doubt(x.shape[axis] != 1)
        if is_one:
            dropped.add(axis % x.ndim)
    kept = [axis for axis in range(x.ndim) if axis not in dropped]
    shape, strides = [x.shape[axis] for axis in kept], [x.stride(axis) for axis in kept]
    return (x,) if axes is None else (x, axes), _strided(env, x, shape, strides)


def _pad(env: Environment, _: OpOverload, x: Tensor, amounts: Sequence[Size], fill: Any) -> Traced:
    shape = list(x.shape)
    compat.check(len(amounts) in range(0, 2 * x.ndim + 1, 2), lambda: f"cannot pad by {amounts}")
    for i in range(len(amounts) // 2):
        size = shape[-1 - i] + amounts[2 * i] + amounts[2 * i + 1]
        compat.check(size >= 0, lambda: f"padding by {amounts} leaves a negative size")
        shape[-1 - i] = _simplest(env, size)
    return (x, amounts, fill), x.new_empty(shape)


def _copy(env: Environment, _: OpOverload, x: Tensor, source: Tensor, *rest: Any) -> Traced:
    source.expand(x.shape)
    return (x, source, *rest), torch.empty_like(x)


def convolution(env: Environment, op: OpOverload, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The fake result alone, of a convolution or of its backward pass."""
    # Torch compares the sizes with thresholds to pick a kernel, which is nothing to the graph.
    with env.suppress_guards():
        out = op(x, *args, **kwargs)
    if isinstance(out, Tensor):
        for size in (*x.shape[2:], *out.shape[2:]):
            compat.check(size > 0)
    return out


SHAPES = compat.by_overload(
    {
        "slice.Tensor": _slice,
        "slice_backward.default": _slice_backward,
        "select.int": _select,
        "select_backward.default": _select_backward,
        "view.default": _view,
        "_unsafe_view.default": _view,
        "squeeze.default": _squeeze,
        "squeeze.dim": _squeeze,
        "squeeze.dims": _squeeze,
        "copy.default": _copy,
        "constant_pad_nd.default": _pad,
    }
)
