"""Whether two traces that are built differently give the same numbers at some sizes."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from trainmod.arrays import Array
from trainmod.frontends.torch.calling import Call
from trainmod.frontends.torch.tensors import to_array
from trainmod.frontends.torch.tracing.joint import Trace
from trainmod.frontends.torch.weights import Weights
from trainmod.ir import dims
from trainmod.ir.evaluate import evaluate
from trainmod.module.manifest import RANDOM_STATE

_TOLERANCE = 1e-4


def feeds_at(
    trace: Trace, call: Call, weights: Weights, sizes: Mapping[str, int]
) -> dict[str, Array]:
    """The example cut or repeated to `sizes`, and weights with no zeros to hide a difference."""
    generator = np.random.default_rng(0)

    def nudged(x: Array) -> Array:
        noise = generator.standard_normal(x.shape, np.float32)
        return x + np.float32(0.02) * noise * np.where(x == 0, np.float32(1), x)

    feeds = {name: nudged(weights.arrays[name]) for name in sorted(weights.trained)}
    for name, value in trace.inputs.items():
        array = to_array(call.examples[name])
        if not array.size:
            array = np.zeros([max(size, 1) for size in array.shape], array.dtype)
        for axis, size in enumerate(value.shape):
            array = array.take(np.arange(dims.substitute(size, sizes)), axis, mode="wrap")
        feeds[name] = nudged(array) if array.dtype.kind == "f" and not array.any() else array
    return feeds | {RANDOM_STATE: np.zeros(4, np.float32)}


def agree(ours: Trace, theirs: Trace, feeds: Mapping[str, Array], sizes: Mapping[str, int]) -> bool:
    """Whether each result of the two is the same, but for rounding."""
    if len(ours.results) != len(theirs.results) or ours.updates.keys() != theirs.updates.keys():
        return False
    first, second = (evaluate(trace.results, feeds, sizes) for trace in (ours, theirs))
    # A gradient that is zero but for rounding is judged by the size of the others.
    start = len(ours.outputs) + len(ours.captured)
    floor = 1e-6 * max(map(_largest, second[start : start + len(ours.gradients)]), default=0)
    return all(
        a.squeeze().shape == b.squeeze().shape
        and np.allclose(
            a.squeeze(), b.squeeze(), rtol=0, atol=_TOLERANCE * _largest(b) + floor, equal_nan=True
        )
        for a, b in zip(first, second, strict=True)
    )


def _largest(x: Array) -> float:
    """Of the entries that are not a mask's stand-in for infinity."""
    size = np.abs(x.astype(np.float32, copy=False))
    return float(size.max(initial=0, where=size < 1e30))
