"""Dimensions: an int, or a SymPy expression in the symbols of a method's inputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import sympy

from trainmod.extents import Extent
from trainmod.ir import arithmetic
from trainmod.ir.intervals import Interval, interval_of

Dim: TypeAlias = Any  # int | sympy.Expr; SymPy has no type information
Shape: TypeAlias = tuple[Dim, ...]
Bounds: TypeAlias = Mapping[str, tuple[int, int | None]]

_OPERATIONS = {
    sympy.Add: "+",
    sympy.Mul: "*",
    arithmetic.FloorDiv: "//",
    arithmetic.Mod: "%",
    arithmetic.Max: "max",
    arithmetic.Min: "min",
    sympy.Equality: "==",
    sympy.Unequality: "!=",
    sympy.StrictLessThan: "<",
    sympy.LessThan: "<=",
    sympy.And: "and",
    sympy.Or: "or",
}


class Symbol(sympy.Symbol):
    """A dynamic size, which remembers the size that it was traced with."""

    example: int
    # Whether it is read from a tensor. Its example is then made up, and may be out of its range.
    from_values = False

    def _hashable_content(self) -> Any:
        return (*super()._hashable_content(), self.example)


def symbol(name: str, example: int, *, may_be_zero: bool = False) -> Symbol:
    sign = {"nonnegative": True} if may_be_zero else {"positive": True}
    new: Symbol = Symbol.__xnew__(Symbol, name, integer=True, **sign)
    new.example = example
    return new


def dim(size: Any) -> Dim:
    """`size` as a Dim: a plain int whenever it is fixed."""
    if type(size) is int:
        return size
    if isinstance(size, sympy.Expr) and size.free_symbols:
        return size
    return int(size)


def shape_of(sizes: Iterable[Any]) -> Shape:
    return tuple(dim(size) for size in sizes)


def is_static(*sizes: Dim) -> bool:
    return all(isinstance(size, int) for size in sizes)


def numel(shape: Iterable[Dim]) -> Dim:
    return dim(math.prod(shape))


def axis_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]] | None:
    """Which axes of `old` a reshape turns into which of `new`. Axes of size 1 are left out."""
    old_axes = [axis for axis, size in enumerate(old) if size != 1]
    new_axes = [axis for axis, size in enumerate(new) if size != 1]
    groups = []
    while old_axes and new_axes:
        a, b = [old_axes.pop(0)], [new_axes.pop(0)]
        while (have := numel(old[i] for i in a)) != (want := numel(new[i] for i in b)):
            group, rest = (a, old_axes) if example_of(have) < example_of(want) else (b, new_axes)
            if not rest:
                return None
            group.append(rest.pop(0))
        groups.append((a, b))
    return None if old_axes or new_axes else groups


def floor_div(a: Dim, b: Dim) -> Dim:
    return a // b if is_static(a, b) else dim(arithmetic.FloorDiv(a, b))


def remainder(a: Dim, b: Dim) -> Dim:
    return a % b if is_static(a, b) else dim(arithmetic.Mod(a, b))


def divides(n: int, size: Dim) -> bool:
    return bool(remainder(size, n) == 0)


def ceil_div(a: Dim, b: Dim) -> Dim:
    return floor_div(a + b - 1, b)


def larger(a: Dim, b: Dim) -> Dim:
    return max(a, b) if is_static(a, b) else dim(arithmetic.Max(a, b))


def smaller(a: Dim, b: Dim) -> Dim:
    return min(a, b) if is_static(a, b) else dim(arithmetic.Min(a, b))


def is_negative(size: Dim) -> bool:
    """Whether `size` is negative as traced. Tracing makes a dynamic index's sign a condition."""
    if not is_static(size) and any(symbol.from_values for symbol in size.free_symbols):
        return interval_of(size, {}).high <= 0
    return example_of(size) < 0


def cut_by(padding: Dim) -> Dim:
    """How much this padding crops, which it does where it is negative."""
    return 0 if interval_of(padding, {}).low >= 0 else larger(-padding, 0)


def example_of(size: Dim) -> int:
    if isinstance(size, int):
        return size
    return int(
        size.xreplace({symbol: sympy.Integer(symbol.example) for symbol in size.free_symbols})
    )


def symbols_in(size: Any) -> set[str]:
    """The names of the symbols in a Dim, or in all the Dims in nested tuples."""
    if isinstance(size, tuple):
        return set().union(*map(symbols_in, size))
    return {symbol.name for symbol in size.free_symbols} if isinstance(size, sympy.Basic) else set()


def substitute(size: Dim, sizes: Mapping[str, int]) -> int:
    if isinstance(size, int):
        return size
    return int(size.xreplace({x: sympy.Integer(sizes[x.name]) for x in size.free_symbols}))


def with_sizes(attrs: Mapping[str, Any], fixed: Callable[[Dim], Dim]) -> dict[str, Any]:
    """`attrs` with each dynamic size replaced by `fixed` of it, in nested tuples too."""

    def replaced(x: Any) -> Any:
        if isinstance(x, tuple):
            return tuple(map(replaced, x))
        return fixed(x) if isinstance(x, sympy.Basic) else x

    return {name: replaced(attribute) for name, attribute in attrs.items()}


def upper_bound(size: Dim, bounds: Bounds) -> int | None:
    """A number that `size` never exceeds, if there is one."""
    symbols = {name: Interval(low, high or math.inf) for name, (low, high) in bounds.items()}
    greatest = interval_of(size, symbols).high
    return None if math.isinf(greatest) else int(greatest)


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
    if isinstance(size, arithmetic.Mod) and any(interval_of(x, {}).low < 0 for x in size.args):
        # ExecuTorch's remainder has the sign of the dividend.
        a, b = to_extent(size.args[0]), _divisor(size.args[1])
        return ("+", a, ("*", -1, ("*", b, ("//", a, b))))
    if isinstance(size, sympy.GreaterThan | sympy.StrictGreaterThan):
        size = size.reversed
    kind, operands = type(size), size.args
    if size.is_Pow and size.exp.is_Integer and size.exp > 0:
        kind, operands = sympy.Mul, [size.base] * int(size.exp)
    if kind not in _OPERATIONS:
        raise NotImplementedError(f"the size {size} is not integer arithmetic on the inputs' sizes")
    if kind in (arithmetic.FloorDiv, arithmetic.Mod):
        return (_OPERATIONS[kind], to_extent(operands[0]), _divisor(operands[1]))
    return functools.reduce(lambda a, b: (_OPERATIONS[kind], a, b), map(to_extent, operands))


def _divisor(size: Any) -> Extent:
    """`size` as an extent, with 1 in place of 0: dividing by that would crash a runtime."""
    extent = to_extent(size)
    if size.is_nonzero:
        return extent
    minus_abs = ("min", extent, ("*", -1, extent))
    is_zero = ("max", ("+", 1, minus_abs), 0)
    return ("+", extent, is_zero)
