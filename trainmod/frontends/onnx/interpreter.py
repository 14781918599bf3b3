"""Running a graph, node by node."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from trainmod.errors import ExportError, InputError, TrainmodError
from trainmod.frontends.onnx import functions, sizes
from trainmod.frontends.onnx.graph import Graph, Node, UnsupportedError
from trainmod.frontends.onnx.operators import table
from trainmod.frontends.onnx.operators.registry import Call, Operator
from trainmod.frontends.onnx.values import MOST_KNOWN, Known, Levels, as_tensor, is_traced, single
from trainmod.frontends.torch.snapshot import untraced

# What torch and Python raise for operands that do not fit.
_MISFITS = (RuntimeError, LookupError, ValueError, TypeError, ArithmeticError, AttributeError)


@dataclass
class Scope:
    """The values of one run of a graph."""

    # Gives the value of a name that the graph does not define.
    outer: Callable[[str], Any]
    # The names of the module's own tensors.
    stored: Collection[str]
    training: bool
    floats: Mapping[torch.dtype, torch.dtype]
    values: dict[str, Any] = field(default_factory=dict)

    def get(self, name: str) -> Any:
        if name and name not in self.values:
            value = self.outer(name)
            if isinstance(value, Known) and value.dtype in self.floats:
                value = replace(value, dtype=self.floats[value.dtype])
            self.values[name] = value
        return self.values.get(name) if name else None

    def holding(self, values: dict[str, Any]) -> Scope:
        return replace(self, values=values)

    def is_stored(self, name: str) -> bool:
        return name in self.stored

    def run(
        self, graph: Graph, inputs: Sequence[Any], outer: Callable[[Any], Any] | None = None
    ) -> list[Any]:
        """The outputs of `graph`, which may read this scope's values. They go through `outer`."""
        get = self.get if outer is None else lambda name: outer(self.get(name))
        inner = replace(self, outer=get, values=dict(zip(graph.inputs, inputs, strict=True)))
        last_reader = {name: node for node in graph.nodes for name in node.reads()}
        for node in graph.nodes:
            inner._run_node(node)
            for name in node.inputs:
                if last_reader.get(name) is node and name not in graph.outputs:
                    inner.values.pop(name, None)
        return [inner.get(name) for name in graph.outputs]

    def _run_node(self, node: Node) -> None:
        inputs = [self.get(name) for name in node.inputs]
        try:
            results = self._results(node, inputs)
        except UnsupportedError as error:
            raise node.unsupported(str(error)) from None
        except ExportError as error:
            raise ExportError(f"in {node}: {error}") from error
        except _MISFITS as error:
            # The tracer tells its own errors by their types.
            if any(map(is_traced, inputs)) or isinstance(error, TrainmodError):
                error.add_note(f"It was raised in {node}.")
                raise
            if isinstance(error, NotImplementedError):
                raise node.unsupported(str(error)) from error
            shapes = [list(x.shape) for x in inputs if hasattr(x, "shape")]
            raise InputError(
                f"{node} fails on inputs of the shapes {shapes}: {error}. Check the shapes, types "
                "and ranges of the model's inputs."
            ) from error
        if any(node.outputs[len(results) :]):
            raise node.unsupported(f"only its first {len(results)} outputs are")
        self.values.update(zip(node.outputs, results, strict=False))

    def _results(self, node: Node, inputs: list[Any]) -> Sequence[Any]:
        operator = table.lookup(node.op)
        if operator is None:
            graph, constants = functions.definition(node, inputs)
            given = iter(
                replace(self, outer=constants.get, stored=(), values={}).run(graph, inputs)
            )
            return [next(given) if name else None for name in node.outputs]
        call = Call(node, self)
        names = operator.input_names(len(inputs))
        moved = [i for i, name in enumerate(names) if name in operator.roles.moves]
        present = [x for x in inputs if x is not None]
        if operator.roles.is_pure and all(isinstance(x, Known) for x in present):
            if (results := _known_results(operator, call, inputs, moved)) is not None:
                return results
        elif len(moved) == 1 and isinstance(levels := inputs[moved[0]], Levels):
            inputs[moved[0]] = levels.floats
            outputs = _apply(operator, call, inputs)
            return [Levels(x, levels.dtype) if x.is_floating_point() else x for x in outputs]
        return _apply(operator, call, inputs)


def _apply(operator: Operator, call: Call, inputs: Sequence[Any]) -> tuple[Any, ...]:
    roles, arguments = operator.roles, []
    for name, x in zip(operator.input_names(len(inputs)), inputs, strict=True):
        if x is None or name in roles.raw:
            arguments.append(x)
        elif name in roles.numbers:
            arguments.append(x.tolist())
        elif name in roles.settings and isinstance(x, Known) and not x.shape and x.is_static:
            arguments.append(single(x.tolist()))
        else:
            arguments.append(as_tensor(x))
    options = call.node.attributes
    if "call" in operator.signature.parameters:
        options = options | {"call": call}
    result = operator.function(*arguments, **options)
    return result if isinstance(result, tuple) else (result,)


def _known_results(
    operator: Operator, call: Call, inputs: list[Any], moved: list[int]
) -> list[Any] | None:
    """The results of a node whose inputs are all known, if they can be known too."""
    dynamic = [i for i, x in enumerate(inputs) if x is not None and not x.is_static]
    if not dynamic:
        with untraced():
            results = _apply(operator, call, inputs)
            if not all(map(_is_small, results)):
                return None  # a trace should record how it is made, and not hold it
            return [Known.read(x) if isinstance(x, Tensor) else x for x in results]
    if set(dynamic) <= set(moved):
        return _moved_formulas(operator, call, inputs, moved)
    result = sizes.compute(call.node, [x for x in inputs if x is not None])
    return None if result is None else [result]


def _is_small(x: Any) -> bool:
    return isinstance(x, Known) or (isinstance(x, Tensor) and x.numel() <= MOST_KNOWN)


def _moved_formulas(
    operator: Operator, call: Call, inputs: list[Any], moved: list[int]
) -> list[Any] | None:
    """Run the operator on the entries' positions, to see where each entry goes."""
    entries = [entry for i in moved for entry in inputs[i].entries.flat]
    positions: Iterator[int] = itertools.count()
    numbered = list(inputs)
    for i in moved:
        own = list(itertools.islice(positions, inputs[i].entries.size))
        numbered[i] = Known.of(own, inputs[i].shape, torch.int64)
    results = _known_results(operator, call, numbered, moved)
    if results is None:
        return None
    dtype = inputs[moved[0]].dtype
    return [Known.of([entries[i] for i in x.entries.flat], x.shape, dtype) for x in results]
