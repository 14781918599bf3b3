"""One trace from those of the two ways of a branch."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Set

from trainmod.errors import ExportError
from trainmod.frontends.torch.branches.ways import Decision
from trainmod.frontends.torch.drawn import only_when
from trainmod.frontends.torch.tracing.trace import Trace
from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import walk
from trainmod.ir.merging import Choice, Interner, only_if
from trainmod.ir.value import Value, promoted


class Joiner:
    def __init__(self, leaves: Mapping[str, Value]) -> None:
        self._leaves = leaves
        self._interner = Interner()

    def joined(self, decision: Decision, first: Trace, second: Trace) -> Trace:
        """`first` took the way of `decision`, and `second` the other."""
        updated = {name: self._leaves[name] for name in first.updates | second.updates}
        first, second = (
            self._interned(dataclasses.replace(x, updates=updated | x.updates))
            for x in (first, second)
        )
        if first.results != second.results and decision.refusal is not None:
            raise decision.refusal()
        if [name for name, _ in first.outputs] != [name for name, _ in second.outputs]:
            raise _mismatch(decision, "other outputs")
        at = [x.key for x in first.conditions].index(decision.key)
        earlier, holds = first.conditions[:at], first.conditions[at].holds
        shared = set(walk([x.holds for x in first.conditions[: at + 1]]))
        shared |= set(walk(first.results)) & set(walk(second.results))
        first, second = _only_if(holds, first, at, shared), _only_if(~holds, second, at, shared)

        choice = Choice(holds)
        pairs = [
            _alike(decision, *pair) for pair in zip(first.results, second.results, strict=True)
        ]
        results = iter([choice.result(a, b) for a, b in pairs])
        return dataclasses.replace(
            first.with_results(lambda _: next(results), choice.done),
            values_read=first.values_read | second.values_read,
            draws=first.draws + second.draws,
            discarded=first.discarded | second.discarded,
            conditions=earlier + first.conditions + second.conditions,
            has_gradient=first.has_gradient or second.has_gradient,
        )

    def _interned(self, trace: Trace) -> Trace:
        roots = [*trace.results, *trace.drawn, *(x.holds for x in trace.conditions)]
        self._interner.intern(roots)
        done = self._interner.done
        return dataclasses.replace(
            trace.with_results(done.__getitem__, done),
            draws=[(op, [done[x] for x in values]) for op, values in trace.draws],
            conditions=[dataclasses.replace(x, holds=done[x.holds]) for x in trace.conditions],
        )


def _only_if(holds: Value, trace: Trace, at: int, shared: Set[Value]) -> Trace:
    """`trace`, with what follows its condition `at` made harmless where `holds` is false."""
    checks = [x for x in trace.conditions[at + 1 :] if x.message is not None]
    done = only_if(holds, [*trace.results, *(x.holds for x in checks)], shared)
    return dataclasses.replace(
        trace.with_results(done.__getitem__, done),
        draws=[(op, [only_when(holds, x) for x in values]) for op, values in trace.draws],
        conditions=[dataclasses.replace(x, holds=~holds | done[x.holds], key=None) for x in checks],
    )


def _alike(decision: Decision, a: Value, b: Value) -> tuple[Value, Value]:
    """Two results with one rank and type. A zero for a loss is often written with others."""
    if prims.TRIM not in (a.op, b.op):
        if dims.numel(a.shape) == dims.numel(b.shape) == 1:
            shape = min(a.shape, b.shape, key=len)
            a, b = ops.reshape(a, shape), ops.reshape(b, shape)
        if a.dtype != b.dtype:
            dtype = promoted(a, b)
            a, b = ops.cast(a, dtype), ops.cast(b, dtype)
    if (a.rank, a.dtype) != (b.rank, b.dtype):
        raise _mismatch(decision, "an output of another rank or type")
    return a, b


def _mismatch(decision: Decision, what: str) -> ExportError:
    return ExportError(
        f"data-dependent control flow cannot be exported: one way of the branch "
        f"{decision.location} gives {what} than the other. Return the same tensors on both, with "
        "no rows where there is nothing to select, and give `squeeze` its axis."
    )
