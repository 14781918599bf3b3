"""Checks that make a run fail, for what no Python looks at before a standalone model runs."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence

from trainmod import extents
from trainmod.extents import Extent
from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import BOOL, INT, Value
from trainmod.module.checks import code_of
from trainmod.module.manifest import MethodManifest, Port
from trainmod.standalone.description import LR, STATE
from trainmod.standalone.graphs.packing import PackedState


def _floor_div(a: Value, b: Value) -> Value:
    quotient = ops.trunc_div(a, b)
    return quotient - ((a - quotient * b) * b < 0)


_OPERATIONS: dict[str, Callable[[Value, Value], Value]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": _floor_div,
    "%": lambda a, b: a - _floor_div(a, b) * b,
    "max": ops.maximum,
    "min": ops.minimum,
    "==": ops.eq,
    "!=": lambda a, b: ~ops.eq(a, b),
    "<": operator.lt,
    "<=": operator.le,
    "and": operator.and_,
    "or": operator.or_,
}


class Guards:
    """One model's checks, each with what its failure means."""

    def __init__(self, sources: Mapping[str, tuple[str, int]]) -> None:
        self.reasons: dict[Value, str] = {}
        # `sources`, and a symbol of its own for each other size that is checked.
        self.sources = dict(sources)

    def require_fingerprint(self, state: PackedState, fingerprint: Sequence[int]) -> None:
        found = state.read(state.layout.fingerprint)
        distance = abs(found - ops.constant(fingerprint, found.dtype))
        reason = f"{STATE} is damaged, or is of another model: its fingerprint is wrong"
        self._require(ops.eq(ops.reduce(prims.SUM, distance, [0]), 0), reason)

    def require_rate(self, lr: Value) -> None:
        self._require((lr >= 0) & (lr < math.inf), f"{LR} must be a finite number of at least 0")

    def require_sizes(self, method: MethodManifest, ports: Sequence[Port]) -> None:
        """Hold the inputs `ports` to their shapes, and their sizes to the ranges and relations."""
        known = set(self.sources)
        for symbol, (name, axis) in list(self.sources.items()):
            least, greatest = method.symbols[symbol]
            size = _evaluated(symbol)
            fits = size >= least if greatest is None else (size >= least) & (size <= greatest)
            bounds = f"at least {least}" if greatest is None else f"from {least} to {greatest}"
            self._require(fits, f"dimension {axis} of input {name} must be {bounds}")
        for port in ports:
            # A runtime checks a fixed shape. Of any other, ExecuTorch checks only the total size.
            if not all(isinstance(extent, int) for extent in port.shape):
                for axis, extent in enumerate(port.shape):
                    if extents.symbols(extent) <= known:
                        self._require_size(port.name, axis, extent)
        for condition in method.conditions:
            if extents.symbols(condition) <= known:
                reason = f"the sizes must meet {self._formula(condition)}"
                self._require(ops.cast(_evaluated(condition), BOOL), reason)

    def _require_size(self, name: str, axis: int, extent: Extent) -> None:
        if isinstance(extent, str) and self.sources[extent] == (name, axis):
            return
        symbol = f"{name}.shape[{axis}]"
        self.sources[symbol] = name, axis
        reason = f"dimension {axis} of input {name} must be {self._formula(extent)}"
        self._require(ops.eq(_evaluated(symbol), _evaluated(extent)), reason)

    def _formula(self, extent: Extent) -> str:
        meanings = [
            f", where {symbol} is dimension {self.sources[symbol][1]} of {self.sources[symbol][0]}"
            for symbol in sorted(extents.symbols(extent))
        ]
        return extents.describe(extent) + "".join(meanings)

    def _require(self, condition: Value, reason: str) -> None:
        self.reasons[ops.check(ops.reshape(~condition, (1,)), 1)] = reason

    def passed(self) -> Value:
        """A bool that is true, but can be computed only once every check has passed."""
        return ops.eq(functools.reduce(operator.add, self.reasons), 0)


def after(passed: Value, x: Value) -> Value:
    """`x` itself, computed from `passed`, so that no optimiser can drop the checks."""
    if x.op is prims.TRIM:  # which nothing may read
        whole, count = x.inputs
        return x.with_inputs([whole, after(passed, count)])
    passed = ops.reshape(passed, ())
    return x & passed if x.dtype == BOOL else ops.cast(x * passed, x.dtype)


def own_reasons(graph: Graph, batch: Sequence[Value], messages: Sequence[str]) -> dict[Value, str]:
    """What it means when one of the model's own checks fails. `messages` are the manifest's."""
    by_code = {code_of(message): message for message in messages}
    sources: dict[Value, frozenset[Value]] = {
        x: frozenset([x]) for x in batch if x.dtype.kind in "iu"
    }
    reasons = {}
    for value in graph:
        if value.inputs:
            sources[value] = frozenset().union(*(sources.get(x, ()) for x in value.inputs))
        match value:
            case Value(prims.CHECK, [Value(prims.WHERE, [_, _, code])]) if code.scalar in by_code:
                reasons[value] = by_code[code.scalar]
            case Value(prims.CHECK, _, {"size": size}):
                names = " or ".join(x["name"] for x in batch if x in sources[value])
                subject = f"an index in {names}" if names else "an index"
                reasons[value] = f"{subject} is out of range: it must be from 0 to {size - 1}"
    return reasons


def _evaluated(extent: Extent) -> Value:
    if isinstance(extent, int):
        return ops.constant(extent, INT)
    if isinstance(extent, str):
        return Value(prims.SIZE, extent=dims.symbol(extent, 1))
    operation, left, right = extent
    return _OPERATIONS[operation](_evaluated(left), _evaluated(right))
