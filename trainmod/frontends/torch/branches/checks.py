"""Putting a trace's checks into its graph, so that they fail a run for any client."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from trainmod.frontends.torch.tracing.trace import Condition, Trace
from trainmod.ir import ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import walk
from trainmod.ir.value import Value


def with_checks(trace: Trace, *, evaluate: bool) -> Trace:
    """Make the first output wait for every check.

    In eval mode another output may be asked for alone. It waits for the checks of the inputs that
    it is computed from, so that `predict` still needs no labels.
    """
    checks = [x for x in trace.conditions if x.message is not None]
    if not checks:
        return dataclasses.replace(trace, conditions=[])
    reads = [_inputs(check.holds) for check in checks]

    def other(x: Value) -> Value:
        if not evaluate:
            return x
        has = _inputs(x)
        return _after(x, [c for c, needs in zip(checks, reads, strict=True) if needs <= has])

    (name, first), *rest = trace.outputs
    first = _after(first, checks)
    return dataclasses.replace(
        trace,
        outputs=[(name, first), *((name, other(x)) for name, x in rest)],
        captured={name: other(x) for name, x in trace.captured.items()},
        order=_with_checks_early(trace.order, first),
        conditions=[],
    )


def _inputs(x: Value) -> set[str]:
    return {value["name"] for value in walk([x]) if value.op is prims.INPUT}


def _after(x: Value, checks: Sequence[Condition]) -> Value:
    """`x`, once `checks` have passed. Each waits for the last, so the first to fail is reported."""
    if not checks:
        return x
    if x.op is prims.TRIM:
        return x.with_inputs([x.inputs[0], _after(x.inputs[1], checks)])
    zero = None
    for check in checks:
        holds = check.holds if zero is None else check.holds | (zero > 0)
        zero = Value(prims.REQUIRE, [holds], message=check.message)
    return ops.cast(x + zero, x.dtype)


def _with_checks_early(order: Sequence[Value], output: Value) -> list[Value]:
    """Schedule each check as soon as it can be made, before what the model guards with it."""
    turns = {value: turn for turn, value in reversed(list(enumerate(order)))}
    early = list(order)
    for value in walk([output]):
        if value not in turns:
            turns[value] = max((turns[x] for x in value.inputs), default=-1)
        # It takes the turn of the last value that it waits for, which then comes just before it.
        if value.op is prims.REQUIRE and turns[value] >= 0:
            early[turns[value]] = value
    return early
