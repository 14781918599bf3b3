"""Python's `//`, `%`, `max` and `min` on SymPy's integers.

SymPy's own go through rationals, or are slow to build. These simplify only by rules that are cheap
and hold for all integers, so that sizes which are worked out alike come out as equal expressions.
"""

from __future__ import annotations

import math
from typing import Any

import sympy


def _split_multiples(dividend: Any, divisor: Any) -> tuple[Any, Any]:
    """`(quotient, rest)` such that `dividend == quotient * divisor + rest`, term by term."""
    terms = sympy.Add.make_args(dividend)
    multiples = [term for term in terms if (term / divisor).is_integer]
    quotient = sympy.Add(*(term / divisor for term in multiples))
    return quotient, dividend - sympy.Add(*multiples)


def _common_factor(dividend: Any, divisor: Any) -> Any:
    """A positive number or symbol, or a product of them, that divides every term of both."""
    terms = [*sympy.Add.make_args(dividend), *sympy.Add.make_args(divisor)]
    coefficients = [term.as_coeff_Mul()[0] for term in terms]
    factor = sympy.Integer(
        math.gcd(*coefficients) if all(c.is_Integer for c in coefficients) else 1
    )
    for symbol in divisor.free_symbols:
        if symbol.is_positive and all((term / symbol).is_integer for term in terms):
            factor *= symbol
    return factor


def _divided(total: Any, factor: Any) -> Any:
    return sympy.Add(*(term / factor for term in sympy.Add.make_args(total)))


class FloorDiv(sympy.Function):
    is_integer = True

    @classmethod
    def eval(cls, dividend: Any, divisor: Any) -> Any:
        if divisor.is_zero:
            raise ZeroDivisionError("a size is divided by zero")
        if dividend.is_Integer and divisor.is_Integer:
            return dividend // divisor
        if (dividend / divisor).is_integer:
            return dividend / divisor
        if isinstance(dividend, FloorDiv) and divisor.is_positive:
            return cls(dividend.args[0], dividend.args[1] * divisor)
        quotient, rest = _split_multiples(dividend, divisor)
        if quotient != 0:
            return quotient + cls(rest, divisor)
        factor = _common_factor(dividend, divisor)
        return None if factor == 1 else cls(_divided(dividend, factor), _divided(divisor, factor))

    def _eval_is_nonnegative(self) -> bool | None:
        return all(x.is_nonnegative for x in self.args) or None

    def _sympystr(self, printer: Any) -> str:
        return _infix(printer, "//", *self.args)


class Mod(sympy.Function):
    """The result has the sign of the divisor."""

    is_integer = True

    @classmethod
    def eval(cls, dividend: Any, divisor: Any) -> Any:
        if dividend.is_Integer and divisor.is_Integer:
            return dividend % divisor
        quotient, rest = _split_multiples(dividend, divisor)
        if rest == 0:
            return rest
        return None if quotient == 0 else cls(rest, divisor)

    def _eval_is_nonnegative(self) -> bool | None:
        return self.args[1].is_nonnegative or None

    def _sympystr(self, printer: Any) -> str:
        return _infix(printer, "%", *self.args)


def _infix(printer: Any, sign: str, *operands: Any) -> str:
    left, right = (printer.doprint(x) if x.is_Atom else f"({printer.doprint(x)})" for x in operands)
    return f"({left}{sign}{right})"


class _Extreme(sympy.Function):
    # 1 where the greatest operand wins, and -1 where the least does.
    direction: int

    @classmethod
    def eval(cls, *operands: Any) -> Any:
        flat: set[Any] = set()
        for operand in operands:
            flat.update(operand.args if isinstance(operand, cls) else [operand])
        kept: tuple[Any, ...] = ()
        for operand in sorted(flat, key=sympy.default_sort_key):
            kept = cls._with_operand(kept, operand)
        if len(kept) == 1:
            return kept[0]
        return None if kept == operands else cls(*kept, evaluate=False)

    @classmethod
    def _with_operand(cls, kept: tuple[Any, ...], new: Any) -> tuple[Any, ...]:
        """Add `new` to `kept`, and drop whatever then can never be the extreme."""

        def never_loses(a: Any, b: Any) -> bool:
            return bool((cls.direction * (a - b)).is_nonnegative)

        if any(never_loses(x, new) for x in kept):
            return kept
        return (*(x for x in kept if not never_loses(new, x)), new)

    def _eval_is_integer(self) -> bool | None:
        return all(x.is_integer for x in self.args) or None

    def _eval_is_nonnegative(self) -> bool | None:
        return self._is_known([x.is_nonnegative for x in self.args])

    def _eval_is_positive(self) -> bool | None:
        return self._is_known([x.is_positive for x in self.args])

    def _is_known(self, of_operands: list[bool | None]) -> bool | None:
        """A lower bound holds for a maximum if for any operand, and for a minimum if for all."""
        holds = any(of_operands) if self.direction > 0 else all(of_operands)
        return holds or None


class Max(_Extreme):
    direction = 1


class Min(_Extreme):
    direction = -1
