"""Dimensions: an int, or a SymPy expression in the symbols of a method's inputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import sympy
import torch
from torch.utils._sympy import functions
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from trainmod.extents import Extent

Dim: TypeAlias = Any  # int | sympy.Expr; SymPy has no type information
Shape: TypeAlias = tuple[Dim, ...]
Bounds: TypeAlias = Mapping[str, tuple[int, int | None]]

_OPERATIONS = {
    "Add": "+",
    "Mul": "*",
    "FloorDiv": "//",
    "CleanDiv": "//",
    "Mod": "%",
    "Max": "max",
    "Min": "min",
    "Equality": "==",
    "Unequality": "!=",
    "StrictLessThan": "<",
    "LessThan": "<=",
    "And": "and",
    "Or": "or",
}


class Symbol(sympy.Symbol):
    """A dynamic size, which remembers the size that it was traced with."""

    example: int

    def _hashable_content(self) -> Any:
        return (*super()._hashable_content(), self.example)


def symbol(name: str, example: int) -> Symbol:
    new: Symbol = Symbol.__xnew__(Symbol, name, integer=True, positive=True)
    new.example = example
    return new


def dim(size: Any) -> Dim:
    """`size` as a Dim: a plain int whenever it is fixed."""
    if type(size) is int:
        return size
    if isinstance(size, torch.SymInt):
        size = size.node.expr
    if isinstance(size, sympy.Expr) and size.free_symbols:
        return size
    return int(size)


def shape_of(sizes: Iterable[Any]) -> Shape:
    return tuple(dim(size) for size in sizes)


def is_static(*sizes: Dim) -> bool:
    return all(isinstance(size, int) for size in sizes)


def numel(shape: Iterable[Dim]) -> Dim:
    return dim(math.prod(shape))


def floor_div(a: Dim, b: Dim) -> Dim:
    if is_static(a, b):
        return a // b
    exact = sympy.sympify(a) / b
    return dim(exact if exact.is_integer else functions.FloorDiv(a, b))


def remainder(a: Dim, b: Dim) -> Dim:
    return a % b if is_static(a, b) else dim(functions.PythonMod(a, b))


def divides(n: int, size: Dim) -> bool:
    return bool(size % n == 0)


def ceil_div(a: Dim, b: Dim) -> Dim:
    return floor_div(a + b - 1, b)


def larger(a: Dim, b: Dim) -> Dim:
    return max(a, b) if is_static(a, b) else dim(functions.Max(a, b))


def smaller(a: Dim, b: Dim) -> Dim:
    return min(a, b) if is_static(a, b) else dim(functions.Min(a, b))


def is_negative(size: Dim) -> bool:
    """Tracing records the sign of a dynamic index as a condition, so any allowed sizes would do."""
    return example_of(size) < 0


def cut_by(padding: Dim) -> Dim:
    """How much this padding crops, which it does where it is negative."""
    least = upper_bound(-padding, dict.fromkeys(symbols_in(padding), (1, None)))
    return 0 if least is not None and least <= 0 else larger(-padding, 0)


def example_of(size: Dim) -> int:
    if isinstance(size, int):
        return size
    return int(
        size.xreplace({symbol: sympy.Integer(symbol.example) for symbol in size.free_symbols})
    )


def symbols_in(size: Any) -> set[str]:
    """Of a Dim, or of all the Dims in nested tuples."""
    if isinstance(size, tuple):
        return set().union(*map(symbols_in, size))
    return {symbol.name for symbol in size.free_symbols} if isinstance(size, sympy.Basic) else set()


def substitute(size: Dim, sizes: Mapping[str, int]) -> int:
    if isinstance(size, int):
        return size
    return int(size.xreplace({x: sympy.Integer(sizes[x.name]) for x in size.free_symbols}))


def upper_bound(size: Dim, bounds: Bounds) -> int | None:
    """A number that `size` never exceeds, if there is one."""
    if isinstance(size, int):
        return size
    ranges = {}
    for symbol in size.free_symbols:
        least, greatest = bounds[symbol.name]
        ranges[symbol] = ValueRanges(least, int_oo if greatest is None else greatest)
    upper = bound_sympy(size, ranges).upper
    return int(upper) if isinstance(upper, sympy.Integer) else None


def to_extent(size: Any) -> Extent:
    """`size`, or a relation between sizes, in the few operations of `trainmod.extents`."""
    if isinstance(size, int | sympy.Integer):
        return int(size)
    if isinstance(size, sympy.Symbol):
        return str(size.name)
    if isinstance(size, sympy.logic.boolalg.BooleanAtom):
        return int(bool(size))
    if isinstance(size, sympy.Not):
        return ("==", to_extent(size.args[0]), 0)
    if isinstance(size, functions.PythonMod):
        # ExecuTorch's remainder has the sign of the dividend.
        a, b = to_extent(size.args[0]), _divisor(size.args[1])
        return ("+", a, ("*", -1, ("*", b, ("//", a, b))))
    if isinstance(size, sympy.GreaterThan | sympy.StrictGreaterThan):
        size = size.reversed
    kind, operands = type(size).__name__, size.args
    if kind in ("Pow", "PowByNatural") and operands[1].is_Integer and operands[1] > 0:
        kind, operands = "Mul", (operands[0],) * int(operands[1])
    if _OPERATIONS.get(kind) in ("//", "%"):
        return (_OPERATIONS[kind], to_extent(operands[0]), _divisor(operands[1]))
    if kind in _OPERATIONS:
        operation = _OPERATIONS[kind]
        return functools.reduce(lambda a, b: (operation, a, b), map(to_extent, operands))
    if kind in ("TruncToInt", "FloorToInt", "CeilToInt"):
        top, bottom = _as_fraction(operands[0])
        return to_extent(ceil_div(top, bottom) if kind == "CeilToInt" else floor_div(top, bottom))
    raise NotImplementedError(f"the size {size} is not integer arithmetic on the inputs' sizes")


def _divisor(size: Any) -> Extent:
    """With 1 in the place of 0, the length of an empty axis, which would crash a runtime."""
    extent = to_extent(size)
    if size.is_nonzero:
        return extent
    return ("+", extent, ("max", ("+", 1, ("min", extent, ("*", -1, extent))), 0))


def _as_fraction(size: Any) -> tuple[Dim, Dim]:
    """A float-valued size, such as `height * 2.0`, as a numerator and a denominator."""
    size = size.replace(functions.ToFloat, lambda x: x)
    for division in (functions.IntTrueDiv, functions.FloatTrueDiv):
        size = size.replace(division, lambda a, b: a / b)
    top, bottom = sympy.nsimplify(size, rational=True).as_numer_denom()
    return dim(top), dim(bottom)
