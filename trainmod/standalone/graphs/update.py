"""The optimizers' updates as a graph. The formulas are those of `optim/sgd.py` and `adam.py`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trainmod.ir import ops
from trainmod.ir.value import FLOAT, Value
from trainmod.optim import SGD, AdamW
from trainmod.optim.base import Optimizer, Options
from trainmod.standalone.graphs import gradients as gradient_rules
from trainmod.standalone.graphs.packing import PackedState
from trainmod.standalone.layout import SMALL_WEIGHT, Layout

# Small weights are joined up to this many entries, which stay in the cache.
_LARGEST_BUNDLE = 1 << 16
# A moment that only decays would turn denormal, which is slow. As in the Python optimizers, that
# is prevented unless `eps` is so small that such a moment would count.
_FLOORS = 2.0**-100, 2.0**-124
_LEAST_EPS = 1e-12


class _Sgd:
    def __init__(self, options: Options, lr: Value) -> None:
        self._options, self._lr = options, lr

    def __call__(self, g: Value, w: Value, velocity: Value | None = None) -> list[Value]:
        momentum, weight_decay = self._options["momentum"], self._options["weight_decay"]
        if weight_decay:
            g = g + weight_decay * w
        if velocity is None:
            return [w - self._lr * g]
        velocity = _rounded(momentum * velocity + g, _FLOORS[0])
        g = g + momentum * velocity if self._options["nesterov"] else velocity
        return [w - self._lr * g, velocity]


class _Adam:
    """Adam, or with `decoupled` AdamW. `step` counts from one."""

    def __init__(self, options: Options, lr: Value, step: Value, *, decoupled: bool) -> None:
        self._betas = beta1, beta2 = options["betas"]
        weight_decay = options["weight_decay"]
        self._l2 = 0.0 if decoupled else weight_decay
        self._keep = 1.0 - lr * weight_decay if decoupled and weight_decay else None
        self._has_floors = options["eps"] >= _LEAST_EPS
        # The second moment's correction goes into these two, which saves a pass over the weights.
        root = ops.sqrt(_one_minus_power(beta2, step))
        self._rate = lr / _one_minus_power(beta1, step) * root
        self._eps = options["eps"] * root

    def __call__(self, g: Value, w: Value, m: Value, v: Value, *peak: Value) -> list[Value]:
        beta1, beta2 = self._betas
        if self._l2:
            g = g + self._l2 * w
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * (g * g)
        if self._has_floors:
            m, v = _rounded(m, _FLOORS[0]), _rounded(v, _FLOORS[1])
        moments = [m, v, *(ops.maximum(x, v) for x in peak)]
        root = _quick_sqrt(moments[-1]) if self._has_floors else ops.sqrt(moments[-1])
        change = self._rate * (m / (root + self._eps))
        return [(w if self._keep is None else self._keep * w) - change, *moments]


def _rounded(x: Value, floor: float) -> Value:
    """`x` rounded to a multiple of `floor`. Two sums are quicker than a comparison and a choice."""
    shift = floor * 2**24
    return x + shift - shift


def _quick_sqrt(x: Value) -> Value:
    """The root of zero, infinity or a normal number. The quick kernels fail on the first two."""
    limits = np.finfo(FLOAT)
    return x / ops.sqrt(ops.clamp(x, float(limits.tiny), float(limits.max)))


def _one_minus_power(beta: float, step: Value) -> Value:
    """`1 - beta**step`. Where that is small, a series keeps the digits that float32 would lose."""
    if beta == 0:
        return ops.constant([1], FLOAT)
    x = step * -math.log(beta)
    series = x * (1 - x * (1 / 2 - x * (1 / 6 - x * (1 / 24 - x * (1 / 120)))))
    return ops.where(x < 0.125, series, 1.0 - ops.exp(-x))


class _Bundle(NamedTuple):
    """Weights that lie next to each other, as do their moments, and are updated as one vector."""

    rule: _Sgd | _Adam
    names: list[str]


def write_update(
    state: PackedState,
    optimizer: Optimizer,
    gradients: Mapping[str, Value],
    lr: Value,
    max_norm: float | None,
) -> Value:
    """Write one update into `state`. Returns NaN if some gradient is not finite, and else zero."""
    layout = state.layout
    step = state.read(layout.step) + 1
    state.write(layout.step, step)
    bundles = list(_bundles(layout, optimizer, lr, ops.cast(ops.reshape(step, (1,)), FLOAT)))
    vectors = [
        ops.concat([ops.reshape(gradients[fqn], (-1,)) for fqn in bundle.names], 0)
        for bundle in bundles
    ]
    if max_norm is None:
        nan_or_zero = gradient_rules.nan_or_zero(vectors)
    else:
        vectors, nan_or_zero = gradient_rules.clipped(vectors, max_norm)
    for (rule, (first, *_)), g in zip(bundles, vectors, strict=True):
        starts = [x.offset for x in (layout.tensors[first], *layout.moments[first].values())]
        results = rule(g, *(state.run(start, g.shape[0]) for start in starts))
        for start, result in zip(starts, results, strict=True):
            state.write_run(start, result)
    return nan_or_zero


def _bundles(layout: Layout, optimizer: Optimizer, lr: Value, step: Value) -> Iterator[_Bundle]:
    for group in optimizer._groups:
        rate = lr if group.lr is None else ops.constant([group.lr], FLOAT)
        rule: _Sgd | _Adam
        if isinstance(optimizer, SGD):
            rule = _Sgd(group.options, rate)
        else:
            rule = _Adam(group.options, rate, step, decoupled=isinstance(optimizer, AdamW))
        for names in _neighbours(layout, group.names):
            yield _Bundle(rule, names)


def _neighbours(layout: Layout, names: Sequence[str]) -> list[list[str]]:
    """One group's weights in the state's order: each large one alone, and small ones together."""
    runs: list[list[str]] = []
    room = 0
    for fqn in sorted(names, key=lambda fqn: layout.tensors[fqn].offset):
        count = layout.tensors[fqn].count
        if not count:
            continue
        if count > room:
            runs.append([])
            room = _LARGEST_BUNDLE if count < SMALL_WEIGHT else 0
        runs[-1].append(fqn)
        room -= count
    return runs
