"""A graph's one node type, and arithmetic on it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np
import sympy

from trainmod.ir import primitives as prims
from trainmod.ir.primitive import BOOL, FLOAT, INT, DType, Primitive

__all__ = [
    "BOOL",
    "FLOAT",
    "INT",
    "Operand",
    "Value",
    "as_value",
    "binary",
    "cast",
    "constant",
    "promoted",
    "unary",
    "widen",
]

Operand: TypeAlias = Any  # a Value, a Python number or a Dim

_FLOAT_OPERATIONS = {
    "Add": prims.ADD,
    "Mul": prims.MUL,
    "Max": prims.MAXIMUM,
    "Min": prims.MINIMUM,
    "IntTrueDiv": prims.DIV,
    "FloatTrueDiv": prims.DIV,
    "Pow": prims.POW,
    "FloatPow": prims.POW,
}


def _operator(op: Primitive) -> Callable[[Value, Operand], Value]:
    return lambda value, other: binary(op, value, other)


def _reflected(op: Primitive) -> Callable[[Value, Operand], Value]:
    return lambda value, other: binary(op, other, value)


class Value:
    """One tensor and how it is computed. It never changes, and is equal only to itself.

    Python's operators build new values; `ops.eq` stands in for `==`. A pattern is written as the
    value is made: `case Value(prims.MUL, [x, Value(scalar=2)])`. `value["axis"]` is an attribute.
    """

    __slots__ = ("attrs", "dtype", "inputs", "op", "shape")
    __match_args__ = ("op", "inputs", "attrs")
    __array_ufunc__ = None  # so that a NumPy number on the left defers to this class

    def __init__(self, op: Primitive, inputs: Sequence[Value] = (), /, **attrs: Any) -> None:
        self.op = op
        self.inputs = tuple(inputs)
        self.attrs = attrs
        self.shape, self.dtype = op.infer(*self.inputs, **attrs)

    def __getitem__(self, attribute: str) -> Any:
        return self.attrs[attribute]

    def __repr__(self) -> str:
        return f"<{self.op}: {self.dtype}{list(self.shape)}>"

    def __bool__(self) -> NoReturn:
        raise TypeError("a Value has no truth until the graph runs: use ops.where, or `is None`")

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def scalar(self) -> Any:
        """The one number that fills this tensor, if it is plainly so; else None."""
        x = self
        while x.op in (prims.EXPAND, prims.RESHAPE, prims.TRANSPOSE):
            x = x.inputs[0]
        # A named constant may be a buffer that turns out to be updated.
        is_plain = x.op is prims.CONSTANT and x["array"].size == 1 and x["name"] is None
        return x["array"].item() if is_plain else None

    def with_inputs(self, inputs: Sequence[Value]) -> Value:
        """The same operation on these inputs: this very value, if they are its own."""
        return self if tuple(inputs) == self.inputs else Value(self.op, inputs, **self.attrs)

    __add__, __radd__ = _operator(prims.ADD), _reflected(prims.ADD)
    __sub__, __rsub__ = _operator(prims.SUB), _reflected(prims.SUB)
    __mul__, __rmul__ = _operator(prims.MUL), _reflected(prims.MUL)
    __truediv__, __rtruediv__ = _operator(prims.DIV), _reflected(prims.DIV)
    __pow__, __rpow__ = _operator(prims.POW), _reflected(prims.POW)
    __and__, __rand__ = _operator(prims.AND), _reflected(prims.AND)
    __or__, __ror__ = _operator(prims.OR), _reflected(prims.OR)
    __xor__, __rxor__ = _operator(prims.XOR), _reflected(prims.XOR)
    __lt__, __gt__ = _operator(prims.LT), _reflected(prims.LT)
    __le__, __ge__ = _operator(prims.LE), _reflected(prims.LE)

    def __neg__(self) -> Value:
        return unary(prims.NEG, self)

    def __abs__(self) -> Value:
        return unary(prims.ABS, self)

    def __invert__(self) -> Value:
        """Logical, not bitwise: true where this is zero."""
        return unary(prims.NOT, self)


def constant(array: Any, dtype: DType | None = None, name: str | None = None) -> Value:
    with np.errstate(over="ignore"):
        array = np.asarray(array, dtype)
    return Value(prims.CONSTANT, array=array, name=name, is_weight=False)


def cast(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else Value(prims.CAST, [x], dtype=dtype)


def widen(x: Value) -> Value:
    """`x` in one of the two types that arithmetic is done in."""
    return x if x.dtype == FLOAT else cast(x, INT)


def as_value(x: Operand, dtype: DType) -> Value:
    if isinstance(x, Value):
        return cast(x, dtype)
    if isinstance(x, sympy.Basic):
        if x.free_symbols:
            return cast(_from_sizes(x), dtype)
        x = int(x) if x.is_Integer else float(x)
    with np.errstate(over="ignore", invalid="ignore"):
        return constant(np.asarray(x).astype(dtype))


def _from_sizes(x: Any) -> Value:
    """A number that Python code computed from dynamic sizes."""
    if x.is_integer:
        return Value(prims.SIZE, extent=x)
    kind, operands = type(x).__name__, [as_value(operand, FLOAT) for operand in x.args]
    if kind == "ToFloat":
        return operands[0]
    function = prims.TABLE.get(kind.removeprefix("OpaqueUnaryFn_"))
    if function is not None and function in prims.UNARY:
        return unary(function, operands[0])
    if kind not in _FLOAT_OPERATIONS:
        raise NotImplementedError(f"{x} cannot be computed from dynamic sizes")
    return functools.reduce(functools.partial(binary, _FLOAT_OPERATIONS[kind]), operands)


def unary(op: Primitive, x: Value) -> Value:
    """`op` on `x` in a type that it takes. An integer stays one where `op` takes integers."""
    (types,) = op.operands
    if INT in types and x.dtype != FLOAT:
        return cast(Value(op, [widen(x)]), x.dtype)
    return Value(op, [cast(x, BOOL if BOOL in types else FLOAT)])


def _is_float(x: Operand) -> bool:
    return isinstance(x, float) or (isinstance(x, sympy.Basic) and not x.is_integer)


def promoted(*operands: Operand) -> DType:
    """Float32 if any is a float, bool if all are bool, and otherwise int64."""
    dtypes = {x.dtype for x in operands if isinstance(x, Value)}
    if FLOAT in dtypes or any(map(_is_float, operands)):
        return FLOAT
    if dtypes == {BOOL} and all(isinstance(x, Value | bool) for x in operands):
        return BOOL
    return INT


def binary(op: Primitive, a: Operand, b: Operand) -> Value:
    """`op` on both in their promoted type, or the next wider one that it takes."""
    types, dtype = op.operands[0], promoted(a, b)
    if dtype not in types:
        dtype = INT if dtype == BOOL and INT in types else FLOAT
    return Value(op, [as_value(a, dtype), as_value(b, dtype)])
