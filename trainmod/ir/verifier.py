"""Checking that a graph is well formed."""

from __future__ import annotations

from collections.abc import Set

from trainmod.ir import dims, loops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.primitive import TensorType, Typed, require
from trainmod.ir.printer import format_value, numbered
from trainmod.ir.value import Value


class MalformedGraphError(Exception):
    """A bug in trainmod, never in the user's model."""


def verify(graph: Graph, sound: Set[Value] = frozenset()) -> None:
    """Check the schedule, and each value that is not known to be `sound` against its row."""
    uses = graph.uses()
    scheduled: set[Value] = set()
    for value in graph:
        try:
            require(value not in scheduled, "it is scheduled twice")
            require(scheduled.issuperset(value.inputs), "it is scheduled before one of its inputs")
            require(uses[value] > 0, "nothing uses it")
            if value not in sound:
                _verify_value(value)
        except ValueError as error:
            line = format_value(value, numbered(graph))
            raise MalformedGraphError(f"{line}: {error}") from error
        scheduled.add(value)
    if not scheduled.issuperset(graph.results):
        raise MalformedGraphError("a result is not in the schedule")


def example_type(value: Typed) -> TensorType:
    """The value's type at the sizes that it was traced with."""
    return TensorType(tuple(map(dims.example_of, value.shape)), value.dtype)


def _verify_value(value: Value) -> None:
    op = value.op
    require(value.attrs.keys() == set(op.attributes), "its attributes must be {}", op.attributes)
    repeats = len(value.inputs) - len(op.operands) + 1
    require(repeats in op.last_repeats, "{} does not take {} operands", op, len(value.inputs))
    for position, x in enumerate(value.inputs):
        allowed = op.operands[min(position, len(op.operands) - 1)]
        require(x.dtype in allowed, "operand {} may not be {}", position, x.dtype)
    # A shape rule compares only fixed sizes, so it is run again with the dynamic ones fixed.
    attrs = dims.with_sizes(value.attrs, dims.example_of)
    expected = op.infer(*map(example_type, value.inputs), **attrs)
    require(example_type(expected) == example_type(value), "its shape rule gives {}", expected)
    reads_loop = [x.op is loops.SCAN for x in value.inputs]
    if op is loops.RESULT:
        require(all(reads_loop), "its operand is not a scan")
        loop = value.inputs[0]
        expected = loop["body"].result_types(loop["steps"])[value["index"]]
        require(example_type(expected) == example_type(value), "its scan gives {}", expected)
    else:
        require(not any(reads_loop), "only a result may read a scan")
    if op is loops.SCAN:
        _verify_body(value["body"])


def _verify_body(body: loops.Body) -> None:
    for x in body.graph:
        is_foreign = x.op is loops.PARAMETER and x not in body.parameters
        is_outside = is_foreign or x.op in (prims.INPUT, prims.STATE)
        require(not is_outside, "its body reads {}, which is not one of its parameters", x)
    try:
        verify(body.graph)
    except MalformedGraphError as error:
        raise ValueError(f"in its body, {error}") from error
