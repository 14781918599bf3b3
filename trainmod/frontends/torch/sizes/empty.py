"""Which of an inference method's dynamic dimensions may be 0."""

from __future__ import annotations

from trainmod.errors import ExportError
from trainmod.frontends.torch.calling import Call
from trainmod.frontends.torch.sizes.symbols import Symbols
from trainmod.frontends.torch.tracing.joint import trace
from trainmod.frontends.torch.weights import Weights


def never_empty(call: Call, weights: Weights) -> set[str]:
    """The dimensions whose range starts at 0, as a Dim's does by default, but whose code fails."""
    symbols = Symbols()
    symbols.declare(call.input_shapes(), call.may_be_empty)
    sizes, failing = symbols.example_sizes, set()
    for name, (least, _) in symbols.declared.items():
        if least == 0 and sizes[name] > 0:
            try:
                trace(call, weights.leaves, Symbols(fixed=sizes | {name: 0}))
            except ExportError:
                failing.add(name)
    return failing


def consistent_hints(symbols: Symbols) -> list[dict[str, int]]:
    """Other sizes to trace at, if one is the sum of two in the example but not in the hints.

    An example's 0 or 1 is traced as 2, and a mask must stay as long as the cache and the tokens.
    """
    sizes, hints = symbols.example_sizes, symbols.hints
    return [
        hints | {total: hints[a] + hints[b]}
        for total in reversed(sizes)
        for a in sizes
        for b in sizes
        if a < b and total not in (a, b) and sizes[total] == sizes[a] + sizes[b]
        if hints[total] != hints[a] + hints[b]
    ]
