"""A step in three native calls, for a model so small that Python would take longer than it does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from trainmod.arrays import Array
from trainmod.module.manifest import MethodManifest

try:
    from trainmod.module import _staging
except ImportError:
    COMPILED = False
else:
    COMPILED = True


class BoundStep(NamedTuple):
    """A step that `run` makes whole: it reads `inputs`, and fills `outputs` and the gradients."""

    inputs: Sequence[Array]
    run: Callable[[], object]
    outputs: Sequence[Array]
    # The inputs in which `run` cannot take a label that is to be ignored.
    never_ignored: tuple[str, ...] = ()


class Shortcut(NamedTuple):
    """`stage` copies a batch in if it is valid and needs no conversion, and says whether it did."""

    stage: Callable[[object], bool]
    run: Callable[[], object]
    outputs: Sequence[Array]


def allows_shortcut(method: MethodManifest) -> bool:
    """Whether each step has the same sizes, and leaves nothing to do or to undo after its run."""
    return COMPILED and not (
        method.symbols or method.trims_outputs or method.buffers or method.row_gradients
    )


def shortcut(step: BoundStep, method: MethodManifest) -> Shortcut | None:
    positions = {port.name: position for position, port in enumerate(method.inputs)}
    ranges = []
    for limit in method.index_ranges:
        if not limit.whole:
            continue
        position = positions[limit.input]
        if step.inputs[position].dtype != np.int64 or not limit.size:
            return None
        ignores = limit.input not in step.never_ignored
        # Where nothing is ignored, an index that is in range stands in.
        ranges.append((position, limit.size, (limit.ignored or 0) if ignores else 0))
    plan = _staging.plan(np.ndarray, tuple(step.inputs), tuple(ranges))
    return Shortcut(partial(_staging.stage, plan), step.run, step.outputs)
