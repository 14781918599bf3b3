"""What the rules share: the length of a padded axis, its true size, and masks and shifts of it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import sympy

from trainmod.ir import arithmetic, dims, ops
from trainmod.ir.counts import Count, Ranges, counts_in, is_nonnegative, range_of
from trainmod.ir.dims import Dim, Shape
from trainmod.ir.primitive import with_size
from trainmod.ir.value import BOOL, FLOAT, INT, Operand, Value


class UnboundedError(Exception):
    """A tensor's size rests on `count`, of which no greatest value is known."""

    def __init__(self, count: Count) -> None:
        self.count = count


class Axes:
    def __init__(
        self, ranges: Ranges, sources: Mapping[Count, Value], padded: Callable[[Value], Value]
    ) -> None:
        self._ranges, self._sources, self.padded = ranges, sources, padded
        self.capacity = functools.cache(self._capacity)
        self.number = functools.cache(self._number)

    def _capacity(self, size: Dim) -> Dim:
        """How long an axis of this true size is made. It is never empty."""
        if not (counts := sorted(counts_in(size), key=str)):
            return size
        if (high := range_of(size, self._ranges).high) is None:
            for count in counts:
                if self._ranges[count].high is None:
                    raise UnboundedError(count)
            raise NotImplementedError(f"no greatest value is known of the size {size}")
        return dims.larger(high, 1)

    def shape(self, true: Shape) -> Shape:
        return tuple(map(self.capacity, true))

    def _number(self, size: Any) -> Value:
        """The scalar that a formula, or a relation between formulas, comes to."""
        if isinstance(size, Count):
            return self.padded(self._sources[size])
        if isinstance(size, sympy.logic.boolalg.BooleanAtom):
            return ops.constant(bool(size), BOOL)
        if type(size) in _RELATIONS:
            return _RELATIONS[type(size)](*map(self.number, size.args))
        if not sympy.sympify(size).is_integer:
            return self.padded(ops.as_value(size, FLOAT))
        if not counts_in(size):
            return ops.as_value(size, INT)
        if size.is_Pow and size.exp.is_Integer and size.exp > 0:
            return functools.reduce(operator.mul, [self.number(size.base)] * int(size.exp))
        if type(size) not in _ARITHMETIC:
            raise NotImplementedError(f"{size} is not integer arithmetic on sizes")
        return functools.reduce(_ARITHMETIC[type(size)], map(self.number, size.args))

    def is_true(self, x: Value, true: Shape, axes: Iterable[int]) -> Value | None:
        """Which entries of the padded `x` are true ones, going by `axes`. None if all are."""
        masks = [
            places(x, axis) < self.number(true[axis]) for axis in axes if counts_in(true[axis])
        ]
        return functools.reduce(operator.and_, masks) if masks else None

    def filled(self, x: Value, true: Shape, axes: Iterable[int], fill: Operand) -> Value:
        """`x`, with `fill` in the padding of `axes`."""
        mask = self.is_true(x, true, axes)
        return x if mask is None else chosen(mask, x, fill)

    def window(self, x: Value, axis: int, start: Dim, length: Dim, step: int = 1) -> Value:
        """A slice of `x` that may reach outside it, where its entries are arbitrary."""
        if counts_in(start) or not is_nonnegative(start):
            return picked(x, ops.arange(length) * step + self.number(start), axis)
        return window(x, axis, start, length, step)


def window(x: Value, axis: int, start: Dim, length: Dim, step: int = 1) -> Value:
    """A slice from a known place in `x`, with arbitrary entries where it passes the end."""
    spare = dims.dim(x.shape[axis] - start - (length - 1) * step - 1)
    if is_nonnegative(spare):
        return ops.slice_(x, axis, start, length, step)
    if start == 0 and step == 1 and is_nonnegative(-spare):
        return ops.pad_axis(x, axis, 0, -spare)
    return picked(x, ops.arange(length) * step + start, axis)


def fitted(x: Value, shape: Shape) -> Value:
    """`x` with more or less padding. Sizes that are equal at run time may have other bounds."""
    for axis, length in enumerate(shape):
        if x.shape[axis] != length:
            x = window(x, axis, 0, length)
    return x


def picked(x: Value, index: Value, axis: int) -> Value:
    """`take`, with an arbitrary entry for an index that is outside the axis."""
    if x.shape[axis] == 0:
        return ops.full(with_size(x.shape, axis, index.shape[0]), 0, x.dtype)
    return ops.take(x, clamped(index, x.shape[axis]), axis)


def clamped(index: Value, length: Dim) -> Value:
    return ops.maximum(ops.minimum(index, length - 1), 0)


def places(x: Value, axis: int) -> Value:
    """Each entry's place along `axis`, to broadcast against `x`."""
    return ops.along(ops.arange(x.shape[axis]), axis, x.rank)


def chosen(condition: Value, x: Value, other: Operand) -> Value:
    """`where`, in the type of `x`."""
    return ops.cast(ops.where(condition, x, ops.as_value(other, x.dtype)), x.dtype)


def floor_divided(a: Value, b: Value) -> Value:
    """Python's `//`, with an arbitrary result where `b` is 0."""
    b = b if b.scalar else ops.where(ops.eq(b, 0), 1, b)
    quotient = ops.trunc_div(a, b)
    return quotient - ((a - quotient * b) * b < 0)


_ARITHMETIC: dict[type, Callable[[Value, Value], Value]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    arithmetic.Max: ops.maximum,
    arithmetic.Min: ops.minimum,
    arithmetic.FloorDiv: floor_divided,
    arithmetic.Mod: lambda a, b: a - floor_divided(a, b) * b,
}
_RELATIONS: dict[type, Callable[..., Value]] = {
    sympy.Equality: ops.eq,
    sympy.Unequality: lambda a, b: ~ops.eq(a, b),
    sympy.StrictLessThan: operator.lt,
    sympy.LessThan: operator.le,
    sympy.StrictGreaterThan: operator.gt,
    sympy.GreaterThan: operator.ge,
    sympy.Not: operator.invert,
    sympy.And: lambda *parts: functools.reduce(operator.and_, parts),
    sympy.Or: lambda *parts: functools.reduce(operator.or_, parts),
}
