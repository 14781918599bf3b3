"""Whether two traces of a method compute the same."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainmod.frontends.torch.tracing.joint import Trace
from trainmod.ir import dims
from trainmod.ir import primitives as prims
from trainmod.ir.evaluate import evaluate
from trainmod.ir.graph import walk
from trainmod.ir.value import Value


@dataclass(frozen=True)
class TracedCall:
    """A trace, and the inputs and weights that only an earlier call was given."""

    trace: Trace
    stale: Set[Value]

    @property
    def results(self) -> dict[str, Value]:
        trace = self.trace
        outputs = (*trace.outputs, *trace.captured.items())
        return (
            {f"output {name!r}": x for name, x in outputs}
            | {f"the gradient of {name!r}": x for name, x in trace.gradients.items()}
            | {f"buffer {name!r}": x for name, x in trace.updates.items()}
            | {f"check {i + 1} of a batch": x.holds for i, x in enumerate(trace.conditions)}
        )


def difference(first: TracedCall, second: TracedCall) -> str | None:
    """The name of a result that the two compute differently, if there is one."""
    found = _difference(first, second, fold=False)
    # A cache may give the same table by other steps than those that filled it.
    return found and _difference(first, second, fold=True)


def are_equal_literals(first: Value, second: Value) -> bool:
    """Whether both are computed from literals alone, and have the same contents."""
    contents = _constants(walk([first, second]), [first, second])
    is_fixed = first in contents and second in contents
    return is_fixed and _hashable(contents[first]) == _hashable(contents[second])


def _difference(first: TracedCall, second: TracedCall, *, fold: bool) -> str | None:
    numbers: dict[Hashable, int] = {}
    ours, theirs = _numbered(first, numbers, fold), _numbered(second, numbers, fold)
    return next((name for name in ours | theirs if ours.get(name) != theirs.get(name)), None)


def _numbered(graph: TracedCall, numbers: dict[Hashable, int], fold: bool) -> dict[str, int]:
    """A number for each result, which is the same for values that are computed alike."""
    results = graph.results
    values = walk(results.values())
    contents = _constants(values, [*results.values()]) if fold else {}
    done: dict[Value, int] = {}
    for x in values:
        key: Hashable
        if x in contents:
            key = _hashable(contents[x])
        else:
            is_named = x.op is prims.CONSTANT and x["name"] is not None
            attrs = x["name"] if is_named else _hashable(sorted(x.attrs.items()))
            key = x.op, x.shape, x.dtype, attrs, x in graph.stale, *(done[y] for y in x.inputs)
        done[x] = numbers.setdefault(key, len(numbers))
    return {name: done[x] for name, x in results.items()}


def _constants(values: list[Value], results: list[Value]) -> dict[Value, Any]:
    """The contents of each value that is computed from literals alone, where the rest reads it."""
    fixed: set[Value] = set()
    for x in values:
        varies = (
            x.op in (prims.INPUT, prims.STATE, prims.SIZE, prims.REFUSED)
            or x.attrs.get("name") is not None
        )
        is_static = dims.is_static(*x.shape) and not dims.symbols_in(tuple(x.attrs.values()))
        if not varies and is_static and fixed.issuperset(x.inputs):
            fixed.add(x)
    read = [*results, *(y for x in values if x not in fixed for y in x.inputs)]
    wanted = list(fixed.intersection(read))
    try:
        return dict(zip(wanted, evaluate(wanted), strict=True))
    except IndexError:
        return {}


def _hashable(x: Any) -> Hashable:
    if isinstance(x, np.ndarray | np.generic):
        return x.shape, x.dtype, hashlib.sha256(x.tobytes()).digest()
    if isinstance(x, list | tuple):
        return tuple(map(_hashable, x))
    return repr(x) if isinstance(x, float) else x  # NaN is not equal to itself
