"""A mask, and how it lies on a tensor through reshapes, transposes and broadcasting."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import sympy

from trainmod.ir import dims, ops
from trainmod.ir.dims import Dim, Shape
from trainmod.ir.value import Value
from trainmod.passes.tiling.splits import quotient

# For each axis of one tensor, the axis of another that has the same index, if any.
Axes: TypeAlias = tuple[int | None, ...]


class Digit(NamedTuple):
    """The number `position // stride % size`, of an entry's position in row-major order."""

    stride: Dim
    size: Dim


class Mask(NamedTuple):
    """Some entries of a tensor: those whose `digits`, read as one number, pick a true flag."""

    flags: Value
    digits: tuple[Digit, ...]


# The entries that are in any of these masks.
Cover: TypeAlias = frozenset[Mask]


class _Piece(NamedTuple):
    """A digit of the index along one axis."""

    axis: int
    stride: Dim
    size: Dim


def laid(flags: Value, own: Shape, shape: Shape) -> Mask:
    """The mask of `flags`, which have the shape `own` and are broadcast to `shape`."""
    first = len(shape) - len(own)
    pieces = [_Piece(first + axis, 1, size) for axis, size in enumerate(own) if size != 1]
    return Mask(flags, _digits(pieces, shape))


def moved(cover: Cover, old: Shape, new: Shape, axes: Axes) -> Cover | None:
    """`cover` on a tensor of shape `new`, unless it varies along an axis that is not there."""
    masks = []
    for flags, digits in cover:
        if (found := _moved_digits(digits, old, new, axes)) is None:
            return None
        masks.append(Mask(flags, found))
    return frozenset(masks)


def counts_along(mask: Mask, shape: Shape, axis: int) -> bool:
    """Whether the flags are in runs that each go along all of `axis`."""
    pieces = _pieces(mask.digits, shape)
    return pieces is not None and pieces[-1:] == [_Piece(axis, 1, shape[axis])]


def spread(mask: Mask, shape: Shape) -> Value | None:
    """The flags as a tensor that broadcasts to `shape`, if its axes line up with the digits."""
    pieces = _pieces(mask.digits, shape)
    if pieces is None:
        return None
    order = sorted(pieces, key=lambda piece: (piece.axis, -dims.example_of(piece.stride)))
    flags = ops.reshape(mask.flags, [piece.size for piece in pieces])
    flags = ops.transpose(flags, map(pieces.index, order))
    # Each axis that has a piece is a run of factors. The flags repeat along those between pieces.
    own, whole = [], []
    for axis in sorted({piece.axis for piece in pieces}):
        rest = shape[axis]
        for piece in (piece for piece in order if piece.axis == axis):
            own += [1, piece.size]
            whole += [quotient(rest, _times(piece.stride, piece.size)), piece.size]
            rest = piece.stride
        own.append(1)
        whole.append(rest)
    if None in whole:
        return None
    long = [factor for factor, size in enumerate(whole) if size != 1]
    flags = ops.expand(ops.reshape(flags, [own[i] for i in long]), [whole[i] for i in long])
    varying = {piece.axis for piece in pieces}
    return ops.reshape(flags, [size if axis in varying else 1 for axis, size in enumerate(shape)])


def _times(*sizes: Dim) -> Dim:
    product = dims.numel(sizes)
    return product if dims.is_static(product) else dims.dim(sympy.expand(product))


@functools.lru_cache(4096)
def _moved_digits(
    digits: tuple[Digit, ...], old: Shape, new: Shape, axes: Axes
) -> tuple[Digit, ...] | None:
    pieces = _pieces(digits, old)
    if pieces is None:
        return None
    placed = []
    for piece in pieces:
        axis = axes[piece.axis]
        if axis is None or new[axis] != old[piece.axis]:
            return None
        placed.append(piece._replace(axis=axis))
    return _digits(placed, new)


def _digits(pieces: Sequence[_Piece], shape: Shape) -> tuple[Digit, ...]:
    """The fewest digits that say what `pieces` do, so that equal masks compare equal."""
    digits: list[Digit] = []
    for axis, inner, size in pieces:
        stride = _times(inner, *shape[axis + 1 :])
        is_next = digits and digits[-1].stride == _times(stride, size)
        digits.append(Digit(stride, _times(size, digits.pop().size if is_next else 1)))
    return tuple(digits)


def _pieces(digits: Sequence[Digit], shape: Shape) -> list[_Piece] | None:
    """`digits` cut where the axes of `shape` meet, unless one ends within a step of an axis."""
    pieces = []
    for stride, size in digits:
        span = _times(stride, size)
        for axis in (axis for axis, length in enumerate(shape) if length != 1):
            step, end = _times(*shape[axis + 1 :]), _times(*shape[axis:])
            if _divides(span, step) or _divides(end, stride):
                continue
            low = stride if _divides(step, stride) else step
            high = span if _divides(span, end) else end
            inner, count = quotient(low, step), quotient(high, low)
            if count is None or not (_divides(stride, low) and _divides(high, span)):
                return None
            pieces.append(_Piece(axis, inner, count))
    return pieces


def _divides(a: Dim, b: Dim) -> bool:
    return quotient(b, a) is not None
