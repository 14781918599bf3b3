"""One method's joint graph and eval graph, traced from the model."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from trainmod.errors import ExportError
from trainmod.frontends.torch.branches import raising
from trainmod.frontends.torch.branches.exploring import explored
from trainmod.frontends.torch.calling import Call
from trainmod.frontends.torch.sizes.symbols import Symbols
from trainmod.frontends.torch.tracing.session import Around, session
from trainmod.frontends.torch.tracing.trace import Trace, TraceAgain
from trainmod.ir.graph import walk
from trainmod.ir.value import Value

__all__ = ["Trace", "trace"]

# The training step, the eval-mode call, and the sizes that they were traced with.
Traced = tuple[Trace, Trace, Symbols]


def trace(
    call: Call,
    leaves: Mapping[str, Value],
    symbols: Symbols | None = None,
    around: Around | None = None,
) -> Traced:
    """The training step, which is empty for an inference method, and the eval-mode call.

    `leaves` stands for the weights and buffers.
    """
    symbols = symbols or Symbols()
    shapes = symbols.declare(call.input_shapes(), call.may_be_empty)
    while True:
        eliminated = symbols.eliminated
        if call.trains:
            training = _trace(call, leaves, symbols, shapes, around, evaluate=False)
        evaluation = _trace(call, leaves, symbols, shapes, around, evaluate=True)
        if not call.trains:
            training = Trace(evaluation.inputs, [], {})
        # If two symbols turned out equal on the way, early values still have both in their shapes.
        if symbols.eliminated == eliminated:
            _check_discarded(training, evaluation)
            return training, evaluation, symbols


def _trace(
    call: Call,
    leaves: Mapping[str, Value],
    symbols: Symbols,
    shapes: Mapping[str, list[Any]],
    around: Around | None,
    *,
    evaluate: bool,
) -> Trace:
    once = functools.partial(_trace_one_way, call, leaves, symbols, shapes, around, evaluate)
    traced = explored(once, call.findings.ways, leaves, evaluate=evaluate)
    if not (evaluate or traced.has_gradient):
        raise ExportError(
            "there is nothing to train: the loss does not depend on any weight that requires a "
            "gradient. Look for .detach() or torch.no_grad() between the weights and the loss."
        )
    return traced


def _trace_one_way(
    call: Call,
    leaves: Mapping[str, Value],
    symbols: Symbols,
    shapes: Mapping[str, list[Any]],
    around: Around | None,
    evaluate: bool,
) -> Trace:
    failure = None
    while True:
        learnt = call.findings.ways.learnt
        try:
            with session([call], symbols) as running:
                return running.run(call, shapes, leaves, evaluate=evaluate, around=around)
        except TraceAgain:
            continue
        except ExportError as error:
            # Torch's parser, or the model, may have made another error of a TraceAgain.
            if call.findings.ways.learnt != learnt:
                continue
            if failure is not None:
                call.findings.escapes = False
                raise failure from failure.__cause__
            if error.__cause__ is None or call.findings.escapes or raising.is_deliberate(error):
                raise
            # Code that no mode intercepts may have failed on meeting a real weight.
            failure, call.findings.escapes = error, True


def _check_discarded(training: Trace, evaluation: Trace) -> None:
    """An eval call keeps no write, so no result may depend on a write that only it makes."""
    names = evaluation.discarded.keys() - training.updates.keys()
    needed = set(walk(training.results + evaluation.results)) if names else set()
    for name in sorted(names):
        if evaluation.discarded[name] in needed:
            raise ExportError(
                f"the forward pass writes to {name!r} only in eval mode, and later results depend "
                "on it, but `evaluate` and `predict` change nothing. Write to it in training mode "
                "or to a copy, or take it as an input and return its new value."
            )
