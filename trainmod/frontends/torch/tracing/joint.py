"""One method's joint graph and eval graph, traced from the model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from trainmod.errors import ExportError
from trainmod.frontends.torch.calling import Call
from trainmod.frontends.torch.sizes.symbols import Symbols
from trainmod.frontends.torch.tracing.session import Around, Trace, TraceAgain, session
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
    failure = None
    while True:
        try:
            with session([call], symbols) as running:
                return running.run(call, shapes, leaves, evaluate=evaluate, around=around)
        except TraceAgain:
            continue
        except ExportError as error:
            if failure is not None:
                call.findings.escapes = False
                raise failure from failure.__cause__
            if error.__cause__ is None or call.findings.escapes:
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
