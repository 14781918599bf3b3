"""Finding out whether a branch on a size matters, by tracing the other side and running both.

Libraries skip a mask when the length is 1, and get the same result. A model that centres a batch
only if it has several rows does not. The first must go on taking that size, and the second not.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from trainmod import extents
from trainmod.arrays import Array
from trainmod.errors import ExportError
from trainmod.extents import Extent
from trainmod.frontends.torch.calling import Call
from trainmod.frontends.torch.sizes import agreement
from trainmod.frontends.torch.sizes.symbols import Symbols
from trainmod.frontends.torch.tracing.joint import Traced
from trainmod.frontends.torch.weights import Weights
from trainmod.ir.samples import evaluate_at
from trainmod.ir.size_conditions import size_conditions

_MOST_CASES = 20


def limits(
    traced: Traced, retrace: Callable[[Symbols], Traced], call: Call, weights: Weights
) -> list[Extent]:
    """Conditions that rule out the doubtful sizes at which the graph is not the model.

    If the model has a working path of its own for a size of 1, the export is refused instead.
    """
    symbols = traced[2]
    doubts = {symbols.extent(x): value for x, value in symbols.environment.doubts.items()}
    doubts = {formula: value for formula, value in doubts.items() if not isinstance(formula, int)}
    if not doubts:
        return []
    asked = symbols.environment.branches
    allowed = symbols.environment.allowed()
    samples = {name: x[np.broadcast_to(allowed, x.shape)] for name, x in symbols.samples().items()}
    values = np.stack([evaluate_at(formula, samples) for formula in doubts], axis=1).astype(int)
    cases = [case for case in np.unique(values, axis=0) if list(case) != list(doubts.values())]
    if len(cases) > _MOST_CASES:
        return [_equal(formula, value) for formula, value in doubts.items()]
    branches = {symbols.extent(x) for x in symbols.environment.doubts if x in asked}
    harmless = [_describe(doubts, list(doubts.values()))]
    for case in cases:
        region = {name: x[(values == case).all(axis=1)] for name, x in samples.items()}
        changed = [x for (x, value), now in zip(doubts.items(), case, strict=True) if now != value]
        varied = set().union(*map(extents.symbols, changed))
        agrees = _agrees(traced, retrace, call, weights, region, varied)
        if agrees:
            harmless.append(_describe(doubts, case))
        elif agrees is not None and branches.issuperset(changed):
            raise _another_path({name: int(region[name].min()) for name in sorted(varied)})
    if len(harmless) == 1:
        return [_equal(formula, value) for formula, value in doubts.items()]
    if len(harmless) > len(cases) and symbols.environment.samples.is_complete:
        return []
    return [functools.reduce(lambda a, b: ("or", a, b), harmless)]


def _another_path(least: Mapping[str, int]) -> ExportError:
    size = 0 if 0 in least.values() else 1
    names = [name for name in least if least[name] == size]
    remedies = " and ".join(f"Dim({name!r}, min={size + 1})" for name in names)
    return ExportError(
        f"the model's code takes another path, with another result, when the dynamic dimension "
        f"{' or '.join(map(repr, names))} is {size}, and an artifact holds one path. Remove that "
        f"branch (or `squeeze`), or declare {remedies}."
    )


def _equal(formula: Extent, value: int) -> Extent:
    is_relation = isinstance(formula, tuple) and formula[0] in extents.RELATIONS
    return formula if is_relation and value == 1 else ("==", formula, int(value))


def _describe(doubts: Mapping[Extent, int], case: Any) -> Extent:
    return functools.reduce(lambda a, b: ("and", a, b), map(_equal, doubts, case))


def _agrees(
    traced: Traced,
    retrace: Callable[[Symbols], Traced],
    call: Call,
    weights: Weights,
    region: Mapping[str, Array],
    varied: set[str],
) -> bool | None:
    """Whether the graphs match a trace with the dimensions `varied` fixed, inside `region`.

    None if either cannot run there.
    """
    symbols = traced[2]
    distance = sum(np.abs(x - symbols.hints[name]) for name, x in region.items())
    sizes = {name: int(x[np.argmin(distance)]) for name, x in region.items()}
    # Dimensions that the code ties together are fixed together.
    fixed = {
        name: sizes[name] for name in sizes if extents.symbols(symbols.formula(name)) <= varied
    }
    graphs = traced[0].results + traced[1].results
    needs = size_conditions(graphs, {name: (size, size) for name, size in sizes.items()})
    if not all(extents.resolve(condition, sizes) for condition in needs):
        return None
    try:
        other = retrace(Symbols(symbols.environment.generality, sizes, fixed))
        # The other side may branch again, on the dimensions that are left.
        branches = [other[2].extent(fact) for fact in other[2].environment.branches]
        if not all(evaluate_at(fact, region).all() for fact in branches):
            return False
        feeds = agreement.feeds_at(traced[0], call, weights, sizes)
        return all(
            agreement.agree(ours, theirs, feeds, sizes)
            for ours, theirs in zip(traced[:2], other[:2], strict=True)
        )
    except (ExportError, ArithmeticError, IndexError, ValueError, RuntimeError):
        return None
