"""Sizes that are read from values, such as the length of a selection, and their ranges.

Only a traced graph has them: `ir/padding.py` replaces each by its bound before any pass runs.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import sympy

from trainmod.ir import arithmetic, dims
from trainmod.ir import primitives as prims
from trainmod.ir.dims import Dim
from trainmod.ir.intervals import interval_of
from trainmod.ir.value import BOOL, Value

# How many steps back a value's range is looked for.
_DEEPEST = 24
_KEEP_RANGE = {
    *(prims.RESHAPE, prims.EXPAND, prims.TRANSPOSE, prims.SLICE, prims.TAKE, prims.GATHER),
    *(prims.AMAX, prims.AMIN, prims.CAST, prims.FLOOR, prims.CEIL, prims.ROUND),
}


class Count(dims.Symbol):
    """A whole number that is known only when the graph runs."""

    from_values = True


class Range(NamedTuple):
    """Both ends are inside it, and are in the sizes of the inputs. None is no limit."""

    low: Dim | None
    high: Dim | None


Ranges = Mapping[Count, Range]
_ANY = Range(None, None)


def count(name: str, example: int, *, signed: bool) -> Count:
    sign = {} if signed else {"nonnegative": True}
    new: Count = Count.__xnew__(Count, name, integer=True, **sign)
    new.example = example
    return new


def counts_in(size: Any) -> set[Count]:
    """The counts in a formula, or in all the formulas in nested tuples."""
    if isinstance(size, tuple):
        return set().union(*map(counts_in, size))
    symbols = size.free_symbols if isinstance(size, sympy.Basic) else ()
    return {symbol for symbol in symbols if isinstance(symbol, Count)}


def is_nonnegative(size: Dim | None) -> bool:
    """Whether `size`, which has no counts, is known never to be negative."""
    if size is None:
        return False
    return interval_of(size, {}).low >= 0 or bool(sympy.sympify(size).is_nonnegative)


def range_of(size: Any, ranges: Ranges) -> Range:
    """Bound a formula, loosely if a count occurs twice."""
    if not counts_in(size):
        return Range(dims.dim(size), dims.dim(size)) if sympy.sympify(size).is_integer else _ANY
    if isinstance(size, Count):
        return ranges[size]
    parts = [range_of(x, ranges) for x in size.args]
    match size:
        case sympy.Add():
            return functools.reduce(_sum, parts)
        case sympy.Mul():
            return functools.reduce(_product, parts)
        case sympy.Pow() if size.exp.is_Integer and size.exp > 0:
            return functools.reduce(_product, [parts[0]] * int(size.exp))
        case arithmetic.Max():
            return functools.reduce(_maximum, parts)
        case arithmetic.Min():
            return functools.reduce(_minimum, parts)
        case arithmetic.FloorDiv() if is_nonnegative(parts[1].low):
            return _quotient(*parts)
        case arithmetic.Mod() if is_nonnegative(parts[1].low):
            return Range(0, _sum(parts[1], Range(-1, -1)).high)
    return _ANY


def decide(fact: Any, ranges: Ranges) -> bool | None:
    """Whether a relation between sizes holds, if the ranges settle that."""
    match fact:
        case sympy.logic.boolalg.BooleanAtom():
            return bool(fact)
        case sympy.And() | sympy.Or():
            settling = isinstance(fact, sympy.Or)
            answers = {decide(part, ranges) for part in fact.args}
            return settling if settling in answers else None if None in answers else not settling
        case sympy.Unequality() | sympy.Not():
            answer = decide(sympy.Not(fact), ranges)
            return None if answer is None else not answer
        case sympy.Equality():
            return decide(sympy.And(fact.lhs <= fact.rhs, fact.lhs >= fact.rhs), ranges)
    slack = range_of(_slack(fact), ranges)
    if is_nonnegative(slack.low):
        return True
    return False if slack.high is not None and is_nonnegative(-1 - slack.high) else None


def narrowed(ranges: Ranges, fact: Any) -> Ranges:
    """`ranges`, where `fact` is known to hold."""
    match fact:
        case sympy.And():
            return functools.reduce(narrowed, fact.args, ranges)
        case sympy.Equality():
            return narrowed(narrowed(ranges, fact.lhs <= fact.rhs), fact.lhs >= fact.rhs)
        case sympy.Unequality() if decide(fact.lhs >= fact.rhs, ranges):
            return narrowed(ranges, fact.lhs > fact.rhs)
        case sympy.Unequality() | sympy.Or() | sympy.Not() | sympy.logic.boolalg.BooleanAtom():
            return ranges
    slack = sympy.expand(_slack(fact))
    for symbol in sorted(counts_in(slack), key=str):
        factor = slack.coeff(symbol)
        rest = slack - factor * symbol
        if not factor.is_Integer or factor == 0 or symbol in counts_in(rest):
            continue
        if (room := range_of(rest, ranges).high) is not None:
            limit = dims.floor_div(room, abs(int(factor)))
            new = Range(-limit, None) if factor > 0 else Range(None, limit)
            ranges = {**ranges, symbol: _intersection(ranges[symbol], new)}
    return ranges


def range_of_value(root: Value, ranges: Ranges) -> Range:
    """Bound the entries of `root` by how they are computed."""

    @functools.cache
    def of(value: Value, depth: int) -> Range:
        if value.dtype == BOOL:
            return Range(0, 1)
        return _value_range(value, lambda x: of(x, depth + 1), ranges) if depth < _DEEPEST else _ANY

    return of(root, 0)


def _value_range(value: Value, of: Callable[[Value], Range], ranges: Ranges) -> Range:
    def up_to(sizes: Iterable[Dim]) -> Range:
        return Range(0, range_of(dims.numel(sizes), ranges).high)

    def below(size: Dim) -> Range:
        return Range(0, range_of(size - 1, ranges).high)

    match value:
        case Value(prims.CONSTANT, _, {"array": array, "name": None}) if array.size:
            return _around(array.min(), array.max())
        case Value(prims.SIZE):
            return range_of(value["extent"], ranges)
        case Value(prims.ARANGE | prims.CHECK):
            return below(value["size"])
        case Value(prims.ARGMAX | prims.TOPK, [x]):
            return below(x.shape[value.attrs.get("axis", -1)])
        case Value(op, [x, *_]) if op in _KEEP_RANGE:
            return of(x)
        case Value(prims.CLAMP, [x], {"low": low, "high": high}):
            return _around(low, high)
        case Value(prims.SUM, [Value(prims.SCATTER, [Value(scalar=0), _, added], {"add": True})]):
            return _product(of(added), up_to(added.shape))
        case Value(prims.SCATTER, [x, _, added], {"add": True, "axis": axis}):
            return _sum(of(x), _product(of(added), up_to([added.shape[axis]])))
        case Value(prims.SUM, [x], {"axes": axes}):
            return _product(of(x), up_to(x.shape[axis] for axis in axes))
        case Value(prims.CUMSUM, [x], {"axis": axis}):
            return _product(of(x), up_to([x.shape[axis]]))
        case Value(prims.WHERE, [_, *xs]) | Value(prims.CONCAT, xs):
            return functools.reduce(_hull, map(of, xs))
        case Value(prims.PAD, [x], {"value": fill}):
            return _hull(of(x), _around(fill, fill))
        case Value(prims.SCATTER, [x, _, put]):
            return _hull(of(x), of(put))
        case Value(op, [a, b]) if op in _ARITHMETIC:
            return _ARITHMETIC[op](of(a), of(b))
    return _ANY


def _slack(inequality: Any) -> Any:
    """What is 0 or more just where `inequality` holds between whole numbers."""
    is_strict = isinstance(inequality, sympy.StrictLessThan | sympy.StrictGreaterThan)
    return inequality.gts - inequality.lts - int(is_strict)


def _around(low: float, high: float) -> Range:
    return Range(
        math.floor(low) if math.isfinite(low) else None,
        math.ceil(high) if math.isfinite(high) else None,
    )


def _of_both(function: Callable[[Dim, Dim], Dim], a: Dim | None, b: Dim | None) -> Dim | None:
    return None if a is None or b is None else dims.dim(function(a, b))


def _of_either(function: Callable[[Dim, Dim], Dim], a: Dim | None, b: Dim | None) -> Dim | None:
    return b if a is None else a if b is None else function(a, b)


def _sum(a: Range, b: Range) -> Range:
    return Range(*(_of_both(sympy.Add, m, n) for m, n in zip(a, b, strict=True)))


def _negated(a: Range) -> Range:
    return Range(*(None if end is None else -end for end in reversed(a)))


def _product(a: Range, b: Range) -> Range:
    if is_nonnegative(a.low) and is_nonnegative(b.low):
        return Range(*(_of_both(sympy.Mul, m, n) for m, n in zip(a, b, strict=True)))
    for factor, other in ((a, b), (b, a)):
        if factor.low is not None and factor.low == factor.high:
            if is_nonnegative(factor.low):
                return Range(*(_of_both(sympy.Mul, factor.low, end) for end in other))
            if is_nonnegative(-factor.low):
                return _negated(_product(_negated(factor), other))
        if is_nonnegative(factor.low) and other.low is not None and other.high is not None:
            ends = dims.smaller(other.low, 0), dims.larger(other.high, 0)
            return Range(*(_of_both(sympy.Mul, factor.high, end) for end in ends))
    return _ANY


def _quotient(dividend: Range, divisor: Range) -> Range:
    """No run divides by zero, so the divisor is at least 1."""
    least = dims.larger(divisor.low, 1)
    if divisor.low != divisor.high:
        dividend = _hull(dividend, Range(0, 0))
    return Range(*(_of_both(dims.floor_div, end, least) for end in dividend))


def _maximum(a: Range, b: Range) -> Range:
    return Range(_of_either(dims.larger, a.low, b.low), _of_both(dims.larger, a.high, b.high))


def _minimum(a: Range, b: Range) -> Range:
    return Range(_of_both(dims.smaller, a.low, b.low), _of_either(dims.smaller, a.high, b.high))


def _hull(a: Range, b: Range) -> Range:
    return Range(_minimum(a, b).low, _maximum(a, b).high)


def _intersection(a: Range, b: Range) -> Range:
    return Range(_maximum(a, b).low, _minimum(a, b).high)


_ARITHMETIC: dict[Any, Callable[[Range, Range], Range]] = {
    prims.ADD: _sum,
    prims.SUB: lambda a, b: _sum(a, _negated(b)),
    prims.MUL: _product,
    prims.MAXIMUM: _maximum,
    prims.MINIMUM: _minimum,
}
