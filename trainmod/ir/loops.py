"""The loop: a `scan` runs a body once for each entry of some sequences, and carries a state.

A scan's operands are the first state, the sequences, and what every step shares. Its body is a
graph of its own, which has a `parameter` for each operand and reads nothing else but numbers. The
body returns the next state, and then the outputs that are stacked. A scan is read only by its
`result`s, which are in that order too: the last state, and the stacks.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.dims import Dim, Shape
from trainmod.ir.graph import Graph, walk
from trainmod.ir.primitive import (
    ANY,
    ONE_OR_MORE,
    DType,
    Primitive,
    TensorType,
    Typed,
    declared,
    may_be_equal,
    require,
)
from trainmod.ir.value import Value

T = TypeVar("T")
Values = Sequence[Value]
# (the state, an entry of each sequence) -> (the next state, the outputs)
Step = Callable[[Values, Values], tuple[Values, Values]]

_BYTE = np.dtype(np.uint8)


@dataclass(frozen=True, eq=False, repr=False)
class Body:
    """One step of a loop. Two bodies that compute alike are equal."""

    parameters: tuple[Value, ...]
    graph: Graph
    # How many of the parameters are the state, and how many after those are sequences' entries.
    carried: int
    scanned: int

    def split(self, operands: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
        """What stands for each operand, as the state, the sequences and what is shared."""
        end = self.carried + self.scanned
        return operands[: self.carried], operands[self.carried : end], operands[end:]

    def call(self, arguments: Values) -> tuple[Values, Values]:
        """The next state and the outputs, computed from `arguments` in place of the parameters."""
        results = substituted(self.graph, dict(zip(self.parameters, arguments, strict=True)))
        return results[: self.carried], results[self.carried :]

    def result_types(self, steps: Dim) -> list[TensorType]:
        state = [TensorType(x.shape, x.dtype) for x in self.parameters[: self.carried]]
        outputs = self.graph.results[self.carried :]
        return state + [TensorType((steps, *x.shape), x.dtype) for x in outputs]

    @functools.cached_property
    def _key(self) -> Hashable:
        numbers = {value: number for number, value in enumerate(self.graph)}
        lines = tuple((x.op, _attributes(x), *(numbers[y] for y in x.inputs)) for x in self.graph)
        return self.carried, self.scanned, lines, tuple(numbers[x] for x in self.graph.results)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Body) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def _attributes(value: Value) -> Hashable:
    if value.op is prims.CONSTANT:
        return value.shape, value.dtype, value["array"].tobytes()
    return tuple(value.attrs.items())


def _scan(*operands: Typed, body: Body, steps: Dim, reverse: bool) -> TensorType:
    require(len(operands) == len(body.parameters), "its body has other parameters")
    for position, (x, parameter) in enumerate(zip(operands, body.parameters, strict=True)):
        is_sequence = body.carried <= position < body.carried + body.scanned
        shape = (steps, *parameter.shape) if is_sequence else parameter.shape
        fits = x.dtype == parameter.dtype and may_be_equal(x.shape, shape)
        require(fits, "operand {} is {}, which does not fit {}", position, x.shape, shape)
    for old, new in zip(body.parameters[: body.carried], body.graph.results, strict=False):
        fits = old.dtype == new.dtype and may_be_equal(old.shape, new.shape)
        require(fits, "a step turns the state {} into {}", old, new)
    sizes = (dims.numel(shape) * dtype.itemsize for shape, dtype in body.result_types(steps))
    return TensorType((dims.dim(sum(sizes)),), _BYTE)


PARAMETER = Primitive("parameter", [], ["position", "shape", "dtype"], declared, None)
# Its type is that of the memory that its results take. With `reverse` it starts from the last
# entry, and each step's outputs are still stacked where its entries were.
SCAN = Primitive("scan", [ANY], ["body", "steps", "reverse"], _scan, None, ONE_OR_MORE)
RESULT = Primitive(
    "result", [{_BYTE}], ["index", "shape", "dtype"], declared, lambda x, index, **_: x[index]
)


def scan(
    step: Step, state: Values, sequences: Values, steps: Dim, *, reverse: bool = False
) -> tuple[Values, Values]:
    """The last state and the stacked outputs of `step`, along the first axis of `sequences`.

    `step` is called once. It may use any other values, and whatever it computes from those alone
    is computed before the loop.
    """
    loop = new_scan(step, state, sequences, steps, reverse=reverse)
    found = [result(loop, index) for index in range(len(loop["body"].graph.results))]
    return state if steps == 0 else found[: len(state)], found[len(state) :]


def result(loop: Value, index: int) -> Value:
    shape, dtype = loop["body"].result_types(loop["steps"])[index]
    if 0 in shape:
        return ops.full(shape, 0, dtype)
    return Value(RESULT, [loop], index=index, shape=shape, dtype=dtype)


def new_scan(step: Step, state: Values, sequences: Values, steps: Dim, *, reverse: bool) -> Value:
    """The loop of which `scan` gives the results."""
    carried = [_parameter(i, x.shape, x.dtype) for i, x in enumerate(state)]
    entries = [_parameter(i, x.shape[1:], x.dtype) for i, x in enumerate(sequences, len(state))]
    following, outputs = step(carried, entries)
    own, results = [*carried, *entries], [*following, *outputs]
    inside, shared = _varying(results, own)
    renamed = {x: _parameter(i, x.shape, x.dtype) for i, x in enumerate(shared, len(own))}
    graph = Graph.of(substituted(Graph(tuple(results), tuple(inside)), renamed))
    body = Body((*own, *renamed.values()), graph, len(carried), len(entries))
    return Value(SCAN, [*state, *sequences, *shared], body=body, steps=steps, reverse=reverse)


def _parameter(position: int, shape: Shape, dtype: DType) -> Value:
    return Value(PARAMETER, position=position, shape=shape, dtype=dtype)


def _varying(results: Values, parameters: Values) -> tuple[list[Value], list[Value]]:
    """The values of a step that depend on `parameters`, and the other tensors that it reads."""
    inside = dict.fromkeys(parameters)
    for value in walk(results):
        if any(x in inside for x in value.inputs):
            inside[value] = None
    read = dict.fromkeys([*(x for value in inside for x in value.inputs), *results])
    return list(inside), [x for x in read if x not in inside and x.scalar is None]


def substituted(graph: Graph, new: Mapping[Value, Value]) -> list[Value]:
    """The results of `graph`, with `new` values in place of some that it has or reads."""
    done = dict(new)
    for value in graph:
        if value not in done:
            done[value] = value.with_inputs([done.get(x, x) for x in value.inputs])
    return [done.get(x, x) for x in graph.results]


def replace_loops(graph: Graph, rule: Callable[[Value, set[int]], Mapping[int, Value]]) -> Graph:
    """Put other values in place of scans' results.

    `rule` is given a scan and the indices of the results that are read, and returns a value for
    each of those, or nothing to keep the scan.
    """
    read: dict[Value, set[int]] = {}
    for value in graph:
        if value.op is RESULT:
            read.setdefault(value.inputs[0], set()).add(value["index"])
    if not read:
        return graph
    found: dict[Value, Mapping[int, Value]] = {}

    def rewritten(new: Value, old: Value) -> Value | None:
        if old.op is SCAN:
            found[old] = rule(new, read[old])
        return found[old.inputs[0]].get(old["index"]) if old.op is RESULT else None

    return graph.rewrite(rewritten)


def map_bodies(graph: Graph, rewrite: Callable[[Graph], Graph]) -> Graph:
    """`graph` with `rewrite` of each loop's body, which must keep its parameters and results."""

    def rule(value: Value) -> Value | None:
        if value.op is not SCAN:
            return None
        old = value["body"]
        body = Body(old.parameters, rewrite(old.graph), old.carried, old.scanned)
        return Value(SCAN, value.inputs, **value.attrs | {"body": body})

    return graph.replace(rule) if has_loops(graph) else graph


def has_loops(graph: Graph) -> bool:
    return any(value.op is SCAN for value in graph)


def with_bodies(graph: Graph) -> Iterator[Value]:
    """The values of `graph`, and those of its loops' bodies."""
    for value in graph:
        yield value
        if value.op is SCAN:
            yield from with_bodies(value["body"].graph)
