"""Torch's formulas for sizes, in the IR's own arithmetic."""

from __future__ import annotations

import functools
from typing import Any

import sympy

from trainmod.ir import arithmetic, dims

# By the name of torch's class.
_FUNCTIONS = {
    "FloorDiv": arithmetic.FloorDiv,
    "CleanDiv": arithmetic.FloorDiv,
    "Mod": arithmetic.Mod,
    "PythonMod": arithmetic.Mod,
    "Max": arithmetic.Max,
    "Min": arithmetic.Min,
    "PowByNatural": sympy.Pow,
}
_ROUNDINGS = {
    "TruncToInt": dims.floor_div,
    "FloorToInt": dims.floor_div,
    "CeilToInt": dims.ceil_div,
}


@functools.lru_cache(maxsize=4096)
def from_torch(formula: Any) -> Any:
    """What is not integer arithmetic, such as a size's square root, stays as it is."""
    if not formula.args:
        return formula
    kind, operands = type(formula).__name__, [from_torch(x) for x in formula.args]
    if kind in _ROUNDINGS and (fraction := _as_fraction(operands[0])) is not None:
        return sympy.sympify(_ROUNDINGS[kind](*fraction))
    return _FUNCTIONS.get(kind, formula.func)(*operands)


def _as_fraction(size: Any) -> tuple[dims.Dim, dims.Dim] | None:
    """A float-valued size, such as `height * 2.0`, as a whole numerator and denominator."""
    size = size.replace(lambda x: type(x).__name__ == "ToFloat", lambda x: x.args[0])
    size = size.replace(
        lambda x: type(x).__name__ in ("IntTrueDiv", "FloatTrueDiv"),
        lambda x: x.args[0] / x.args[1],
    )
    top, bottom = sympy.nsimplify(size, rational=True).as_numer_denom()
    return (dims.dim(top), dims.dim(bottom)) if top.is_integer and bottom.is_integer else None
