"""The tables that say how each ATen operator becomes primitives."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from trainmod.ir import dims, ops
from trainmod.ir.value import Value

F = TypeVar("F", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}


@dataclass(frozen=True)
class Result:
    """The shape and dtype that PyTorch gives a result."""

    shape: dims.Shape
    dtype: ops.DType

    def conform(self, value: Value, operator: object) -> Value:
        wrong = value.rank != len(self.shape) or any(
            dims.is_static(a, b) and a != b for a, b in zip(value.shape, self.shape, strict=True)
        )
        if wrong:
            raise NotImplementedError(f"{operator} came out as {value.shape}, not {self.shape}")
        return ops.cast(ops.reshape(value, self.shape), self.dtype)


def _registrar(table: dict[str, Callable[..., Any]], names: tuple[str, ...]) -> Callable[[F], F]:
    def register(function: F) -> F:
        table.update({name if "::" in name else f"aten::{name}": function for name in names})
        return function

    return register


def rule(*names: str) -> Callable[[F], F]:
    """Register a builder of primitives for every overload of these operators.

    It is called with the expected Result (a list, if there are several) and then every argument in
    schema order, with Values for tensors and Dims for dynamic sizes. It may return NotImplemented
    to fall back on a decomposition, or raise NotImplementedError with the reason to refuse. After
    its results it may list (argument position, Value) pairs, for the arguments that it writes to.
    """
    return _registrar(RULES, names)


def decomposition(*names: str) -> Callable[[F], F]:
    """Register a function of torch tensors that takes the place of PyTorch's own decomposition."""
    return _registrar(DECOMPOSITIONS, names)
