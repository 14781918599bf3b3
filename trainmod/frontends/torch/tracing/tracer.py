"""The dispatch mode that turns each ATen call into primitives, as `operators.table` says to.

It sits below autograd, so it sees the backward pass as PyTorch derives it, a custom Function's too.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import torch
from torch import Tensor

from trainmod.errors import ExportError
from trainmod.frontends.torch import compat
from trainmod.frontends.torch.branches.reader import Reader
from trainmod.frontends.torch.compat import OpOverload, TorchDispatchMode, tree_leaves
from trainmod.frontends.torch.operators import randomness, schemas
from trainmod.frontends.torch.operators.rules import complex_numbers
from trainmod.frontends.torch.operators.table import Handling, Way, handling
from trainmod.frontends.torch.sizes import sized_views
from trainmod.frontends.torch.sizes.symbols import Symbols
from trainmod.frontends.torch.tracing import reading
from trainmod.frontends.torch.tracing.aliases import Cell
from trainmod.frontends.torch.tracing.bindings import Bindings
from trainmod.frontends.torch.tracing.checkpointing import repeated_block
from trainmod.frontends.torch.tracing.location import Location, frames_from, locate
from trainmod.frontends.torch.tracing.results import ResultBinder
from trainmod.ir import counts, dims, random
from trainmod.ir.value import Value

Args = Sequence[Any]
Function = Callable[..., Any]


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
        self._binder = ResultBinder(self.bindings, symbols)
        self._handling = functools.cache(handling)
        self._decomposing: list[OpOverload] = []
        self._forward_locations: dict[int, Location] = {}
        # Named constants whose values Python code has read.
        self.values_read: dict[str, Location] = {}
        # Every error that an operator raised. The model's code may have caught it and gone on.
        self.raised: list[tuple[Exception, Location]] = []
        # The positions in `bindings.order` where a checkpointed block ran again, with its number.
        self.repeated: dict[int, int] = {}
        self.reader = Reader(symbols, self.location, lambda: bool(self._decomposing), self.raised)
        # Each random operator that was called, and what it returned and then wrote to.
        self.draws: list[tuple[OpOverload, list[Value]]] = []

    def bind(self, tensor: Tensor, value: Value) -> Cell:
        return self.bindings.bind(tensor, value)

    def read(self, tensor: Tensor) -> Value:
        return self.bindings.cell(tensor).read()

    def contents(self, tensor: Tensor) -> Tensor | None:
        """`tensor` as a real one, unless it changes from step to step."""
        return reading.contents(self.read(tensor), self.location(), self.values_read)

    def size(self, tensor: Tensor, usual: Any = None) -> Any:
        """The number in `tensor` as a size, with `usual` for its bound if it has no other."""
        return self.reader.size(self.read(tensor), self._symbols.expression(usual))

    def capacity(self, size: Any) -> Any:
        """The most that `size` can be, if it depends on values and has a bound; else itself."""
        ours = self._symbols.expression(size)
        high = counts.range_of(ours, self.reader.ranges).high if counts.counts_in(ours) else None
        return size if high is None else self._symbols.size(dims.to_extent(high))

    def location(self) -> Location:
        """Where the model is. In the backward pass, the forward call that is differentiated."""
        number = compat.running_node_number()
        if number is not None and number in self._forward_locations:
            return self._forward_locations[number]
        return locate(frames_from(sys._getframe()), self._module_names)

    def __torch_dispatch__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        is_outermost, start = not self._decomposing, len(self.bindings.order)
        try:
            return self._dispatch(func, args, kwargs or {})
        except Exception as error:
            if is_outermost:
                self.raised.append((error, self.location()))
            raise
        finally:
            if is_outermost and (block := repeated_block(sys._getframe())) is not None:
                self.repeated |= dict.fromkeys(range(start, len(self.bindings.order)), block)

    def _dispatch(self, op: OpOverload, args: Args, kwargs: Any) -> Any:
        ways = self._handling(op)
        if Way.QUERY in ways:
            return op(*args, **kwargs)
        if Way.ASSERTION in ways:
            return self._assert(*ways[Way.ASSERTION](*args, **kwargs))
        if kwargs.get("dtype") in self._widened:
            kwargs = kwargs | {"dtype": torch.float32}
        self._note_location()
        for way, function in ways.items():
            match way:
                case Way.READ:
                    with self:
                        scalar = self.read(function(*args, **kwargs))
                    return reading.read(scalar, self.reader, self.location(), self.values_read)
                case Way.VIEW_CHANGE:
                    return self._change_view(op, function, args, kwargs)
                case Way.DRAW:
                    return self._draw(op, function, args, kwargs)
                case Way.SELECTION:
                    if form := function(self, op, *args, **kwargs):
                        return self._decompose(op, form, (), {})
                case Way.NEEDS_ENTRIES if not self._decomposing:
                    function(op, schemas.by_name(op, args, kwargs))
                case Way.WRITE:
                    return self._write(op, function, args, kwargs)
                case Way.WRITING_DECOMPOSITION:
                    return self._decompose_or_refuse(op, function, args, kwargs)
                case Way.COMPOSITE:
                    return self._decompose(op, function, args, kwargs)
        return self._compute(op, ways, args, kwargs)

    def _assert(self, holds: Any, message: str) -> None:
        if isinstance(holds, Tensor):
            self.reader.require(self.read(holds), message)
        else:
            compat.check(holds, lambda: message)

    def _note_location(self) -> None:
        """Keep the place of this call, for errors in its backward pass."""
        number = compat.newest_node_number()
        if not self._decomposing and number not in self._forward_locations:
            self._forward_locations[number] = self.location()

    def _change_view(self, op: OpOverload, plain: Function | None, args: Args, kwargs: Any) -> Any:
        """`t_`, `unsqueeze_` and their like make a tensor a view of what it was."""
        if op is torch.ops.aten.resize_.default:
            if list(args[0].shape) == list(args[1]):
                return args[0]
            raise ExportError(
                f"the code {self.location()} resizes a tensor, which replaces a tensor's storage. "
                "If it does so only at first, as an observer does, run the model once before."
            )
        if plain is None:
            raise ExportError(self._refusal(op, "it replaces a tensor's storage"))
        with self:
            cell = self.bindings.cell(plain(*args, **kwargs))
        self.bindings.alias(args[0], cell)
        return op(*args, **kwargs)

    def _draw(self, op: OpOverload, draw: Function, args: Args, kwargs: Any) -> Any:
        with self:
            drawn = draw(self._uniform, *args, **kwargs)
        tensors = (*tree_leaves(drawn), *schemas.written_arguments(op, args))
        self.draws.append((op, [self.read(x) for x in tensors]))
        return drawn

    def _uniform(self, shape: Sequence[Any], coarse: bool) -> Tensor:
        tensor = torch.empty(shape, dtype=torch.float32)
        self.bind(tensor, random.uniform(randomness.next_key(), self._symbols.shape(shape), coarse))
        return tensor

    def _write(self, op: OpOverload, plain: Function, args: Args, kwargs: Any) -> Any:
        """An in-place or `out=` call: compute the plain form, then store its result."""
        outs = schemas.out_names(op)
        targets = [kwargs[name] for name in outs] or [args[0]]
        with self:
            results = plain(*args, **{k: v for k, v in kwargs.items() if k not in outs})
        for target, result in zip(tree_leaves(targets), tree_leaves(results), strict=True):
            if outs and target.shape != result.shape:
                self.bind(target.resize_(result.shape), self.read(result))
            self.bindings.store(target, self.read(result))
        if not compat.schema(op).returns:
            return None
        return targets[0] if len(targets) == 1 else tuple(targets)

    def _compute(self, op: OpOverload, ways: Handling, args: Args, kwargs: Any) -> Any:
        """Find the shapes of the results on fake tensors, and then their values."""
        try:
            args, out = self._run_fake(op, ways, args, kwargs)
        except compat.DATA_DEPENDENT_ERRORS as error:
            raise self._dynamic_output(op) from error
        tensors = [x for x in tree_leaves(out) if isinstance(x, Tensor)]
        if not tensors and not op.is_view and compat.schema(op).returns:
            raise ExportError(self._refusal(op, "it returns no tensor"))
        if any(self._symbols.depends_on_data(x.shape) for x in tensors):
            raise self._dynamic_output(op)
        try:
            self._bind_results(op, ways, args, kwargs, out)
        except NotImplementedError as error:
            if self._decomposing or compat.schema(op).is_mutable:
                raise
            self._binder.as_refused(self._refusal(op, str(error)), out)
        return out

    def _run_fake(self, op: OpOverload, ways: Handling, args: Args, kwargs: Any) -> tuple[Any, Any]:
        """The call's arguments, with indices counted from the front, and its fake result."""
        environment = self._symbols.environment
        if Way.SIZED_SHAPE in ways and sized_views.is_dynamic(args):
            arguments = schemas.in_schema_order(op, args, kwargs)
            return ways[Way.SIZED_SHAPE](environment, op, *arguments)
        if Way.CONVOLUTION_SHAPE in ways:
            return args, ways[Way.CONVOLUTION_SHAPE](environment, op, *args, **kwargs)
        return args, op(*args, **kwargs)

    def _bind_results(
        self, op: OpOverload, ways: Handling, args: Args, kwargs: Any, out: Any
    ) -> None:
        if Way.STRIDED_VIEW in ways:
            self._binder.as_strided(args[0], out)
            return
        arguments = schemas.in_schema_order(op, args, kwargs)
        rule = ways.get(Way.RULE)
        if complex_numbers.involves(arguments, out):
            rule_for = ways.get(Way.COMPLEX_RULE)
            rule = None if rule_for is None else rule_for(compat.schema(op).name, arguments, out)
        if rule is None or not self._binder.by_rule(op, rule, arguments, out):
            decomposed = self._decompose(op, ways.get(Way.DECOMPOSITION), args, kwargs)
            self._binder.from_decomposition(op, decomposed, out)

    def _decompose(self, op: OpOverload, function: Function | None, args: Args, kwargs: Any) -> Any:
        """Trace `function` in place of `op`."""
        is_circular = self._decomposing.count(op) > 1
        if function is None or is_circular:
            raise NotImplementedError(f"there is no rule for {op}")
        self._decomposing.append(op)
        try:
            with self:
                result = function(*args, **kwargs)
        finally:
            self._decomposing.pop()
        if result is NotImplemented:
            raise NotImplementedError(f"there is no rule for {op} with these options")
        return result

    def _decompose_or_refuse(
        self, op: OpOverload, function: Function | None, args: Args, kwargs: Any
    ) -> Any:
        """A write cannot wait, as a result can, to see whether it is needed."""
        try:
            return self._decompose(op, function, args, kwargs)
        except NotImplementedError as error:
            raise ExportError(self._refusal(op, str(error))) from error

    def _refusal(self, op: OpOverload, why: str) -> str:
        part = "" if compat.running_node_number() is None else ", in the backward pass"
        return (
            f"operator {op} cannot be exported{part}: {why}. It is called {self.location()}. "
            "Write that step with other operators; docs/operators.md lists what is supported."
        )

    def _dynamic_output(self, op: OpOverload) -> ExportError:
        return ExportError(
            f"operator {(self._decomposing or [op])[0]} cannot be exported: the shape of its "
            f"result is data-dependent. It is called {self.location()}. Keep the shape fixed: "
            "multiply by a mask, or use torch.where or ignore_index, instead of selecting entries."
        )
