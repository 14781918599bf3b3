"""Refusing a model whose results depend on the size of an earlier batch.

A size that the model keeps in Python, as in `self.n = self.n or len(x)`, is the present batch's in
the graph. That is harmless in a cache that gives the same at any size, so it is tried.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from trainmod.errors import ExportError
from trainmod.frontends.torch.calling import Call
from trainmod.frontends.torch.python_state.comparison import TracedCall, difference
from trainmod.frontends.torch.python_state.rehearsal import Knowledge, Rehearsal
from trainmod.frontends.torch.sizes import agreement
from trainmod.frontends.torch.sizes.symbols import Symbols
from trainmod.frontends.torch.tracing.joint import Trace, Traced
from trainmod.frontends.torch.weights import Weights
from trainmod.ir import dims

Sizes = Mapping[str, int]


def check(traced: Traced, call: Call, weights: Weights) -> None:
    """Raise ExportError if a call gives other results after one with other sizes."""
    training, _, symbols = traced
    if not symbols.kept_in:
        return
    one, other = symbols.hints, _other_sizes(symbols)
    for evaluate in (False, True):
        try:
            one_first, other_second = _in_a_row(training, call, weights, (one, other), evaluate)
            other_first, one_second = _in_a_row(training, call, weights, (other, one), evaluate)
        except ExportError:
            # The model cannot change sizes in PyTorch either, so there is no result to differ from.
            continue
        pairs = (one_first, one_second), (other_first, other_second)
        if not all(_are_alike(first, second, call, weights) for first, second in pairs):
            raise ExportError(
                f"the model keeps a dynamic size of one batch in {' or '.join(symbols.kept_in)}, "
                "and its results for later batches depend on it. The artifact runs no Python, so "
                "it knows only the present batch. Take the size from the input at each call, set "
                "it in __init__, or leave that dimension fixed."
            )


def _other_sizes(symbols: Symbols) -> Sizes:
    """Allowed sizes near the traced ones, which differ from them in the most dimensions."""
    allowed = symbols.environment.allowed()
    samples = {name: x[np.broadcast_to(allowed, x.shape)] for name, x in symbols.samples().items()}
    gaps = np.array([np.abs(x - symbols.hints[name]) for name, x in samples.items()])
    unchanged, distance = (gaps == 0).sum(axis=0), gaps.sum(axis=0)
    best = np.lexsort((distance, unchanged))[0]
    return {name: int(x[best]) for name, x in samples.items()}


def _in_a_row(
    training: Trace, call: Call, weights: Weights, batches: tuple[Sizes, Sizes], evaluate: bool
) -> list[TracedCall]:
    """Trace a call at each of these sizes, with Python's state carried from one to the next."""
    rehearsal = Rehearsal([call], weights.leaves, training.updates.keys(), Knowledge())
    with rehearsal.started({}):
        return [rehearsal.run(call, evaluate, _shapes(training, sizes)) for sizes in batches]


def _shapes(trace: Trace, sizes: Sizes) -> dict[str, list[int]]:
    return {
        name: [dims.substitute(size, sizes) for size in value.shape]
        for name, value in trace.inputs.items()
    }


def _are_alike(first: TracedCall, second: TracedCall, call: Call, weights: Weights) -> bool:
    if difference(first, second) is None:
        return True
    feeds = agreement.feeds_at(first.trace, call, weights, {})
    return agreement.agree(first.trace, second.trace, feeds, {})
