"""Which of an inference method's dynamic dimensions may be 0."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from trainmod.errors import ExportError
from trainmod.frontends.torch.calling import Call
from trainmod.frontends.torch.sizes.symbols import Symbols
from trainmod.frontends.torch.tracing.joint import trace
from trainmod.frontends.torch.weights import Weights

# Each costs a trace.
_MOST_SUMS = 4


def never_empty(call: Call, weights: Weights) -> set[str]:
    """The dimensions whose range starts at 0, as a Dim's does by default, but whose code fails."""
    symbols = Symbols()
    symbols.declare(call.input_shapes(), call.may_be_empty)
    sizes = symbols.example_sizes

    def runs_without(names: Sequence[str]) -> bool:
        emptied = sizes | dict.fromkeys(names, 0)
        sums = [emptied | {total: emptied[a] + emptied[b]} for total, a, b in _sums(sizes)]
        tries = [emptied, *(x for x in sums if x != emptied and not any(x[n] for n in names))]
        return any(_runs(call, weights, fixed) for fixed in tries)

    # Those of one size may have to be equal, as the lengths of keys and values must.
    alike = defaultdict(list)
    for name, (least, _) in symbols.declared.items():
        if least == 0 and sizes[name] > 0:
            alike[sizes[name]].append(name)
    failing = [names for names in alike.values() if not runs_without(names)]
    return {x for names in failing for x in names if len(names) == 1 or not runs_without([x])}


def _runs(call: Call, weights: Weights, sizes: Mapping[str, int]) -> bool:
    try:
        trace(call, weights.leaves, Symbols(fixed=sizes))
    except ExportError:
        return False
    return True


def consistent_hints(symbols: Symbols) -> list[dict[str, int]]:
    """Other sizes to trace at, if one is the sum of two in the example but not in the hints.

    An example's 0 or 1 is traced as 2, and a mask must stay as long as the cache and the tokens.
    """
    hints = symbols.hints
    sums = [hints | {total: hints[a] + hints[b]} for total, a, b in _sums(symbols.example_sizes)]
    return [other for other in sums if other != hints]


def _sums(sizes: Mapping[str, int]) -> list[tuple[str, str, str]]:
    """A few of the dimensions whose size is the sum of two others', each with those two."""
    found = (
        (total, a, b)
        for total in reversed(list(sizes))
        for a, b in itertools.combinations(sizes, 2)
        if total not in (a, b) and 0 < sizes[total] == sizes[a] + sizes[b]
    )
    return list(itertools.islice(found, _MOST_SUMS))
