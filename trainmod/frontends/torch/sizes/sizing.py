"""Choosing the sizes to trace at, so that the artifact takes as much of each range as it can."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from trainmod import extents
from trainmod.errors import ExportError
from trainmod.frontends.torch.calling import Call
from trainmod.frontends.torch.python_state.watching import watched_trace
from trainmod.frontends.torch.sizes import doubts, empty, history
from trainmod.frontends.torch.sizes.questions import Generality
from trainmod.frontends.torch.sizes.symbols import Symbols
from trainmod.frontends.torch.tracing.joint import Traced
from trainmod.frontends.torch.weights import Weights
from trainmod.ir.samples import evaluate_at

_LARGEST_HINT = 256


def sized_trace(call: Call, weights: Weights) -> Traced:
    """The training step and the eval-mode call, with every condition that they need."""
    call.findings.never_empty = empty.never_empty(call, weights)
    declared = Symbols()
    declared.declare(call.input_shapes(), call.may_be_empty)
    if not declared.hints:
        return watched_trace(call, weights.leaves, declared)
    traced = _most_general_trace(call, weights, declared)
    history.check(traced, call, weights)
    return traced


def _most_general_trace(call: Call, weights: Weights, declared: Symbols) -> Traced:
    found: list[Traced] = []
    failure = None
    for hints in (*([] if call.trains else empty.consistent_hints(declared)), declared.hints):
        try:
            found.append(_trace_at(call, weights, hints))
        except ExportError as error:
            failure = error
        if found and _takes_the_example(found[-1][2]):
            break
    for below in (0, 1):
        if found and not found[-1][2].environment.depends_on_hints:
            break
        if found and _takes_the_example(found[-1][2]) and _share_taken(found[-1][2]) == 1:
            break
        if (hints := _large_and_distinct(declared, below)) != declared.hints:
            try:
                found.append(_trace_at(call, weights, hints))
            except ExportError:
                break
    found = [traced for traced in found if _takes_the_example(traced[2])]
    if found:
        return max(found, key=lambda traced: _share_taken(traced[2]))
    if failure is not None and declared.example_sizes == declared.hints:
        raise failure
    return _trace_at(call, weights, declared.example_sizes)


def _trace_at(call: Call, weights: Weights, hints: Mapping[str, int]) -> Traced:
    def retrace(symbols: Symbols) -> Traced:
        return watched_trace(call, weights.leaves, symbols)

    for generality in Generality:
        try:
            traced = retrace(Symbols(generality, hints))
            if not traced[2].environment.has_failed:
                break
        except ExportError:
            if generality is Generality.NONE:
                raise
    symbols = traced[2]
    # These refuse a dimension that the code fixes, and a condition that cannot be stored.
    symbols.bounds()
    symbols.conditions()
    symbols.limits = doubts.limits(traced, retrace, call, weights)
    return traced


def _large_and_distinct(symbols: Symbols, below: int) -> dict[str, int]:
    """Sizes at which little is equal by chance, and a split has all its pieces.

    With `below`, they are that much smaller, and so have other divisors.
    """
    hints: dict[str, int] = {}
    for name, (least, greatest) in symbols.declared.items():
        is_small = greatest is not None and greatest <= _LARGEST_HINT
        size = greatest if greatest is not None and is_small else 2 * symbols.hints[name] + 11
        size = max(min(size, greatest or size) - below, least, 2)
        while size in hints.values() and size > max(least, 2):
            size -= 1
        hints[name] = size
    return hints


def _takes_the_example(symbols: Symbols) -> bool:
    sizes = {name: np.array([size]) for name, size in symbols.example_sizes.items()}
    ties: list[extents.Extent] = [("==", name, symbols.formula(name)) for name in sizes]
    return all(evaluate_at(fact, sizes).all() for fact in (*ties, *symbols.conditions()))


def _share_taken(symbols: Symbols) -> float:
    sizes = symbols.samples()
    taken = symbols.environment.allowed()
    for limit in symbols.limits:
        taken = taken & (evaluate_at(limit, sizes) != 0)
    return float(taken.mean())
