"""Recognising a batch whose loss is 0/0 because it has no label to learn from."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from trainmod.arrays import Array, Outputs
from trainmod.errors import TrainmodError
from trainmod.module.inputs import InputChecker
from trainmod.module.manifest import IndexRange
from trainmod.trainer.scores import loss_of

# PyTorch's default, for a graph that does not say what it ignores.
_USUAL_MARK = -100


def why_no_labels(
    inputs: Any,
    checker: InputChecker,
    ranges: Sequence[IndexRange],
    run: Callable[[Mapping[str, Array]], Outputs],
) -> str | None:
    """Say which input leaves the loss nothing to average, if one does. `run` gave a NaN loss."""
    arrays = dict(zip(checker.names, checker.check(inputs), strict=True))
    marks = {limit.input: limit.ignored for limit in ranges if limit.ignored is not None}
    wholly_used = {limit.input for limit in ranges if limit.whole}
    for name, array in arrays.items():
        mark = marks.get(name, _USUAL_MARK)
        # A language model predicts no sequence's first token.
        shifted = name not in wholly_used and array.ndim > 1 and array.shape[-1] > 1
        used = array[..., 1:] if shifted else array
        if array.dtype.kind in "iu" and used.size and (used == mark).all():
            return f"all its labels are ignored (they are {mark} in input {name!r})"
    for name, array in arrays.items():
        if not array.any() and _is_finite(run, arrays | {name: np.ones_like(array)}):
            return f"input {name!r} is all zeros, and as a mask that leaves all its labels ignored"
    return None


def _is_finite(run: Callable[[Mapping[str, Array]], Outputs], inputs: Mapping[str, Array]) -> bool:
    with contextlib.suppress(TrainmodError):
        return math.isfinite(loss_of(run(inputs)))
    return False
