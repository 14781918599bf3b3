"""The dispatch mode that turns each ATen call into primitives.

It sits below autograd, so it sees the backward pass as PyTorch derives it, a custom Function's too.
An operator is translated by its rule, or else by PyTorch's decomposition of it into others.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._library.custom_ops import OPDEFS
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainmod.errors import ExportError
from trainmod.frontends.torch.operators import randomness, rules
from trainmod.frontends.torch.operators.rules import Result, complex_numbers
from trainmod.frontends.torch.sizes import sized_views
from trainmod.frontends.torch.sizes.symbols import Symbols
from trainmod.frontends.torch.tensors import numpy_dtype
from trainmod.frontends.torch.tracing import reading, selections
from trainmod.frontends.torch.tracing.aliases import Cell, strided_view
from trainmod.frontends.torch.tracing.bindings import Bindings
from trainmod.frontends.torch.tracing.location import Location, frames_from, locate
from trainmod.ir import primitives as prims
from trainmod.ir import random
from trainmod.ir.value import FLOAT, Value

aten = torch.ops.aten

_QUERIES = {
    *("prim::device", "prim::layout", "aten::sym_size", "aten::sym_stride", "aten::sym_numel"),
    *("aten::sym_storage_offset", "aten::is_contiguous", "aten::sym_is_contiguous", "aten::dim"),
    *("aten::is_strides_like_format", "aten::is_non_overlapping_and_dense", "aten::is_same_size"),
}
_ASSERTIONS = {"aten::_assert_async", "aten::_assert_tensor_metadata", "aten::_assert_scalar"}


class Tracer(TorchDispatchMode):
    def __init__(
        self, symbols: Symbols, module_names: Mapping[int, str], widened: Set[torch.dtype]
    ) -> None:
        """`widened` are the types of the model's weights: its casts to them give float32 too."""
        super().__init__()
        self._widened = widened
        self._symbols = symbols
        self._module_names = module_names
        self.bindings = Bindings(symbols, self.location)
        self._decomposing: list[OpOverload] = []
        self._forward_locations: dict[int, Location] = {}
        # Named constants whose values Python code has read.
        self.values_read: dict[str, Location] = {}
        # Every error that an operator raised. The model's code may have caught it and gone on.
        self.raised: list[tuple[Exception, Location]] = []
        # Each random operator that was called, and what it returned and then wrote to.
        self.draws: list[tuple[OpOverload, list[Value]]] = []

    def bind(self, tensor: Tensor, value: Value) -> Cell:
        return self.bindings.bind(tensor, value)

    def read(self, tensor: Tensor) -> Value:
        return self.bindings.cell(tensor).read()

    def location(self) -> Location:
        """In the backward pass, the place of the forward call that is being differentiated."""
        node = torch._C._current_autograd_node()
        if node is not None and node._sequence_nr() in self._forward_locations:
            return self._forward_locations[node._sequence_nr()]
        return locate(frames_from(sys._getframe()), self._module_names)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        is_outermost = not self._decomposing
        try:
            return self._dispatch(func, args, kwargs or {})
        except Exception as error:
            if is_outermost:
                self.raised.append((error, self.location()))
            raise

    def _dispatch(self, func: OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
        name = func._schema.name
        if name in _QUERIES or func.namespace == "profiler":
            return func(*args, **kwargs)
        if name in _ASSERTIONS:
            return None
        if kwargs.get("dtype") in self._widened:
            kwargs = kwargs | {"dtype": torch.float32}
        if not self._decomposing:
            number = torch._C._autograd._get_sequence_nr() - 1
            if number not in self._forward_locations:
                self._forward_locations[number] = self.location()
        if name in reading.READERS:
            values = [self.read(x) if isinstance(x, Tensor) else x for x in args]
            return reading.read(name, values, self.location(), self.values_read)
        if torch.Tag.inplace_view in func.tags:
            return self._change_view(func, args, kwargs)
        if (draw := randomness.DRAWS.get(func)) is not None:
            with self:
                drawn = draw(self._uniform, *args, **kwargs)
            pairs = zip(args, func._schema.arguments, strict=False)
            written = [x for x, a in pairs if a.alias_info and a.alias_info.is_write]
            self.draws.append((func, [self.read(x) for x in (*tree_leaves(drawn), *written)]))
            return drawn
        if (fixed := selections.resolve(func, args, kwargs, self._contents)) is not None:
            with self:
                return fixed()
        has_out = any(argument.is_out for argument in func._schema.arguments)
        if func._schema.is_mutable and (has_out or name not in rules.RULES):
            return self._write(func, args, kwargs)
        if func.is_view and name not in rules.RULES and func._can_decompose():
            return self._decompose(func, func.decompose, args, kwargs)
        return self._compute(func, args, kwargs)

    def _contents(self, tensor: Tensor) -> Tensor | None:
        return reading.contents(self.read(tensor), self.location(), self.values_read)

    def _uniform(self, shape: Sequence[Any], coarse: bool) -> Tensor:
        tensor = torch.empty(shape, dtype=torch.float32)
        self.bind(tensor, random.uniform(randomness.next_key(), self._symbols.shape(shape), coarse))
        return tensor

    def _compute(self, func: OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
        name = func._schema.name
        if name not in rules.RULES and func._can_decompose():
            return self._decompose(func, func.decompose, args, kwargs)
        try:
            args, out = self._run_fake(func, args, kwargs)
        except reading.DATA_DEPENDENT as error:
            raise self._dynamic_output(func) from error
        tensors = [x for x in tree_leaves(out) if isinstance(x, Tensor)]
        if not tensors and not (func.is_view or func._schema.returns == []):
            raise ExportError(self._refusal(func, "it returns no tensor"))
        if any(self._symbols.depends_on_data(x.shape) for x in tensors):
            raise self._dynamic_output(func)
        try:
            if name == "aten::as_strided":
                self._bind_strided(args[0], out)
            elif not self._apply_rule(func, args, kwargs, out):
                self._adopt(func, out, self._decompose(func, _decomposition(func), args, kwargs))
        except NotImplementedError as error:
            if self._decomposing or func._schema.is_mutable:
                raise
            # It is an error only if a result turns out to be needed.
            message = self._refusal(func, str(error))
            for x in tensors:
                result = self._result(x)
                self.bind(
                    x, Value(prims.REFUSED, shape=result.shape, dtype=result.dtype, why=message)
                )
        return out

    def _run_fake(self, func: OpOverload, args: Sequence[Any], kwargs: Any) -> tuple[Any, Any]:
        """The call's arguments, with indices counted from the front, and its fake result."""
        general = sized_views.GENERAL.get(func)
        if general is not None and sized_views.is_dynamic(args):
            return general(self._symbols.environment, func, *_in_schema_order(func, args, kwargs))
        if not func._schema.name.startswith("aten::convolution"):
            return args, func(*args, **kwargs)
        # Torch compares the sizes with thresholds to pick a kernel, which is nothing to the graph.
        with self._symbols.environment.suppress_guards():
            out = func(*args, **kwargs)
        for size in (*args[0].shape[2:], *out.shape[2:]) if isinstance(out, Tensor) else ():
            torch._check(size > 0)
        return args, out

    def _apply_rule(self, func: OpOverload, args: Sequence[Any], kwargs: Any, out: Any) -> bool:
        rule = rules.RULES.get(func._schema.name)
        given = _in_schema_order(func, args, kwargs)
        if complex_numbers.involves(given, out):
            rule = complex_numbers.rule_for(func._schema.name, given, out)
        if rule is None:
            return False
        operands = self._translate(given)
        several = isinstance(out, tuple | list)
        outs = list(out) if several else [out]
        expected = [None if x is None else self._result(x) for x in outs]

        def run(operands: Sequence[Any]) -> Any:
            values = rule(expected if several else expected[0], *operands)
            return values if several or values is NotImplemented else [values]

        values = run(operands)
        if values is NotImplemented:
            return False
        # Last first: a weight's gradient then frees what the forward pass kept, before the input's
        # gradient takes more.
        for i, (tensor, result) in reversed(list(enumerate(zip(outs, expected, strict=True)))):
            if tensor is None or result is None:
                continue
            value = result.conform(values[i], func)
            if func.is_view and func is not aten.lift_fresh.default:

                def view(base: Value, i: int = i) -> Any:
                    return run([base, *operands[1:]])[i]

                self.bindings.alias(tensor, Cell(value, self.bindings.cell(args[0]), view))
            else:
                self.bind(tensor, value)
        # What follows the results are (position, value) pairs: the arguments that it wrote to.
        for position, value in values[len(outs) :]:
            self.bindings.store(given[position], value)
        return True

    def _result(self, x: Tensor) -> Result:
        if x.is_complex():
            return Result((*self._symbols.shape(x.shape), 2), FLOAT)
        return Result(self._symbols.shape(x.shape), numpy_dtype(x.dtype))

    def _translate(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            return self.read(x)
        if isinstance(x, list | tuple):
            return [self._translate(item) for item in x]
        if isinstance(x, torch.SymInt | torch.SymFloat):
            return self._symbols.expression(x)
        if isinstance(x, torch.SymBool):
            return bool(x)
        return x

    def _decompose(
        self, func: OpOverload, decomposition: Callable[..., Any], args: Sequence[Any], kwargs: Any
    ) -> Any:
        if self._decomposing.count(func) > 1:
            raise NotImplementedError(f"there is no rule for {func}")
        self._decomposing.append(func)
        try:
            with self:
                result = decomposition(*args, **kwargs)
        finally:
            self._decomposing.pop()
        if result is NotImplemented:
            raise NotImplementedError(f"there is no rule for {func} with these options")
        return result

    def _adopt(self, func: OpOverload, out: Any, decomposed: Any) -> None:
        """Keep `out`, whose strides later views expect, with the other's value."""
        for tensor, source in zip(tree_leaves(out), tree_leaves(decomposed), strict=True):
            if tensor is None or source is None:
                continue
            if func.is_view:
                self.bindings.alias(tensor, self.bindings.cell(source))
            else:
                self.bind(tensor, self._result(tensor).conform(self.read(source), func))

    def _bind_strided(self, base: Tensor, out: Tensor) -> None:
        root, shape = self.bindings.cell(base).root, self._symbols.shape
        if base.is_complex() or root.read().rank != len(root.strides):
            raise NotImplementedError("it is given a complex tensor")
        view = strided_view(
            root, shape(out.shape), shape(out.stride()), *shape([out.storage_offset()])
        )
        self.bindings.alias(out, Cell(view(root.read()), root, view))

    def _write(self, func: OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
        """An in-place or `out=` call: compute the plain form, then store its result."""
        outs = [a.name for a in func._schema.arguments if a.is_out]
        targets = [kwargs[name] for name in outs] or [args[0]]
        plain = _plain_form(func)
        if plain is None:
            try:
                return self._decompose(func, _decomposition(func), args, kwargs)
            except NotImplementedError as error:
                raise ExportError(self._refusal(func, str(error))) from error
        with self:
            results = plain(*args, **{k: v for k, v in kwargs.items() if k not in outs})
        for target, result in zip(tree_leaves(targets), tree_leaves(results), strict=True):
            if outs and target.shape != result.shape:
                self.bind(target.resize_(result.shape), self.read(result))
            self.bindings.store(target, self.read(result))
        if not func._schema.returns:
            return None
        return targets[0] if len(targets) == 1 else tuple(targets)

    def _change_view(self, func: OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
        """`t_`, `unsqueeze_` and their like make a tensor a view of what it was."""
        plain = _plain_form(func)
        if plain is None or not plain.is_view:
            raise ExportError(self._refusal(func, "it replaces a tensor's storage"))
        with self:
            cell = self.bindings.cell(plain(*args, **kwargs))
        self.bindings.alias(args[0], cell)
        return func(*args, **kwargs)

    def _refusal(self, func: OpOverload, why: str) -> str:
        part = "" if torch._C._current_autograd_node() is None else ", in the backward pass"
        return (
            f"operator {func} cannot be exported{part}: {why}. It is called {self.location()}. "
            "Write that step with other operators; docs/operators.md lists what is supported."
        )

    def _dynamic_output(self, func: OpOverload) -> ExportError:
        return ExportError(
            f"operator {(self._decomposing or [func])[0]} cannot be exported: the shape of its "
            f"result is data-dependent. It is called {self.location()}. Keep the shape fixed: "
            "multiply by a mask, or use torch.where or ignore_index, instead of selecting entries."
        )


def _in_schema_order(func: OpOverload, args: Sequence[Any], kwargs: Any) -> list[Any]:
    rest = func._schema.arguments[len(args) :]
    return [*args, *(kwargs.get(a.name, a.default_value) for a in rest)]


def _decomposition(func: OpOverload) -> Callable[..., Any]:
    found = rules.DECOMPOSITIONS.get(func._schema.name) or decomposition_table.get(func)
    if found is None and func.namespace == "prims":
        found = getattr(func, "impl_aten", None)
    if found is None and (custom := OPDEFS.get(func._schema.name)) is not None:
        found = custom._init_fn  # the Python function under @torch.library.custom_op
    if found is None:
        raise NotImplementedError(f"there is no rule for {func}")
    return found


@functools.cache
def _plain_form(func: OpOverload) -> OpOverload | None:
    """The overload that returns what `func` writes in place or to `out`."""

    def parameters(op: OpOverload) -> list[str]:
        return [str(a.type) for a in op._schema.arguments if not a.is_out]

    name = func._schema.name.partition("::")[2]
    name = name.replace("__i", "__", 1) if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, func.namespace), name, None)
    for overload in packet.overloads() if packet is not None else ():
        candidate: OpOverload = getattr(packet, overload)
        if not candidate._schema.is_mutable and parameters(candidate) == parameters(func):
            return candidate
    return None
