"""Giving values to the fake results of an operator: by its rule, or from other tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trainmod.frontends.torch.compat import OpOverload, tree_leaves
from trainmod.frontends.torch.operators.rules import Result
from trainmod.frontends.torch.sizes.symbols import Symbols
from trainmod.frontends.torch.tensors import numpy_dtype
from trainmod.frontends.torch.tracing.aliases import Cell, strided_view
from trainmod.frontends.torch.tracing.bindings import Bindings
from trainmod.ir import primitives as prims
from trainmod.ir.value import FLOAT, INT, Value

# No runtime has these, which torch's own forms pick for indices. They are held as int64.
_UNSIGNED = (torch.uint16, torch.uint32)


def _wrapped(value: Value, dtype: torch.dtype) -> Value:
    return value & torch.iinfo(dtype).max if dtype in _UNSIGNED else value


class ResultBinder:
    """In each method, `out` is what an operator has returned for fake tensors."""

    def __init__(self, bindings: Bindings, symbols: Symbols) -> None:
        self._bindings = bindings
        self._symbols = symbols

    def by_rule(
        self, op: OpOverload, rule: Callable[..., Any], arguments: Sequence[Any], out: Any
    ) -> bool:
        """Bind `out` to the primitives that `rule` builds. Return False if it declines."""
        operands = self._operand(arguments)
        several = isinstance(out, tuple | list)
        tensors = list(out) if several else [out]
        expected = [None if x is None else self._expected(x) for x in tensors]

        def run(operands: Sequence[Any]) -> Any:
            values = rule(expected if several else expected[0], *operands)
            return values if several or values is NotImplemented else [values]

        values = run(operands)
        if values is NotImplemented:
            return False
        # Last first: a weight's gradient then frees what the forward pass kept, before the input's
        # gradient takes more.
        for i in reversed(range(len(tensors))):
            if (result := expected[i]) is None:
                continue
            value = _wrapped(result.conform(values[i], op), tensors[i].dtype)
            if op.is_view and op is not torch.ops.aten.lift_fresh.default:

                def view(base: Value, i: int = i) -> Any:
                    return run([base, *operands[1:]])[i]

                parent = self._bindings.cell(arguments[0])
                self._bindings.alias(tensors[i], Cell(value, parent, view))
            else:
                self._bindings.bind(tensors[i], value)
        # What follows the results are (position, value) pairs: the arguments that it wrote to.
        for position, value in values[len(tensors) :]:
            self._bindings.store(arguments[position], value)
        return True

    def from_decomposition(self, op: OpOverload, decomposed: Any, out: Any) -> None:
        """Give `out`, whose strides later views expect, the values of `decomposed`."""
        for tensor, source in zip(tree_leaves(out), tree_leaves(decomposed), strict=True):
            if tensor is None or source is None:
                continue
            cell = self._bindings.cell(source)
            if op.is_view:
                self._bindings.alias(tensor, cell)
            else:
                self._bindings.bind(tensor, self._expected(tensor).conform(cell.read(), op))

    def as_strided(self, base: Tensor, out: Tensor) -> None:
        """Make `out` a view of the storage under `base`."""
        root = self._bindings.cell(base).root
        if base.is_complex() or root.read().rank != len(root.strides):
            raise NotImplementedError("it is given a complex tensor")
        shape, strides = self._symbols.shape(out.shape), self._symbols.shape(out.stride())
        view = strided_view(root, shape, strides, self._symbols.expression(out.storage_offset()))
        self._bindings.alias(out, Cell(view(root.read()), root, view))

    def as_refused(self, message: str, out: Any) -> None:
        """Make it an error to use `out`. A result that nothing needs does no harm."""
        for x in tree_leaves(out):
            if isinstance(x, Tensor):
                result = self._expected(x)
                value = Value(prims.REFUSED, shape=result.shape, dtype=result.dtype, why=message)
                self._bindings.bind(x, value)

    def _expected(self, x: Tensor) -> Result:
        if x.is_complex():
            return Result((*self._symbols.shape(x.shape), 2), FLOAT)
        dtype = INT if x.dtype in _UNSIGNED else numpy_dtype(x.dtype)
        return Result(self._symbols.shape(x.shape), dtype)

    def _operand(self, x: Any) -> Any:
        """An argument as a rule takes it: Values for tensors, and Dims for dynamic sizes."""
        if isinstance(x, Tensor):
            return self._bindings.cell(x).read()
        if isinstance(x, list | tuple):
            return [self._operand(item) for item in x]
        if isinstance(x, torch.SymInt | torch.SymFloat):
            return self._symbols.expression(x)
        if isinstance(x, torch.SymBool):
            return bool(x)
        return x
