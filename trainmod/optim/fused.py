"""One update of many weights, on the compiled kernel if it was built and on NumPy if not."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from trainmod.cores import usable_cores
from trainmod.errors import InputError
from trainmod.optim import checks, portable
from trainmod.optim.portable import Coefficients, Floats, Row
from trainmod.signature import quoted

try:
    from trainmod.optim import _kernel
except ImportError:
    COMPILED = False
else:
    COMPILED = True

# The update is bound by memory, which a few cores saturate.
_MOST_THREADS = 8


def threads() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(usable_cores(), int(asked) if asked.isdecimal() else _MOST_THREADS))


class FusedUpdate:
    """`fresh` promises that the state is all zeros, and that only this object will write it."""

    def __init__(self, rule: int, rows: list[Row], groups: int, *, fresh: bool) -> None:
        self._rule = rule
        self._rows: list[Row] = []
        # A strided weight is updated in a contiguous copy.
        self._staged: list[tuple[Floats, Floats]] = []
        for name, group, (weight, *state) in rows:
            dense = np.require(weight, requirements=("C", "A"))
            if dense is not weight:
                self._staged.append((weight, dense))
            self._rows.append((name, group, (dense, *state)))
        self._plan = None
        if COMPILED:
            self._plan = _kernel.plan(rule, tuple(self._rows), groups, fresh, threads())

    def apply(self, gradients: Mapping[str, Any], coefficients: list[Coefficients]) -> None:
        for weight, dense in self._staged:
            np.copyto(dense, weight)
        if self._plan is None:
            portable.update(self._rule, self._rows, self._converted(gradients), coefficients)
        elif not _kernel.update(self._plan, gradients, coefficients):
            # The kernel declines, having written nothing, unless every gradient is ready to use.
            updated = _kernel.update(self._plan, self._converted(gradients), coefficients)
            if not updated:
                raise InputError("the gradients cannot be read as float32. Pass NumPy arrays.")
        for weight, dense in self._staged:
            np.copyto(weight, dense)

    def _converted(self, gradients: object) -> dict[str, Floats]:
        given = checks.named("gradients", gradients)
        if missing := [name for name, _, _ in self._rows if name not in given]:
            raise InputError(
                f"step needs a gradient for each of the optimizer's weights, but has none for "
                f"{quoted(missing)}. Pass named_gradients() of the method that they belong to."
            )
        return {
            name: checks.floats(f"the gradient of {name!r}", given[name], arrays[0].shape)
            for name, _, arrays in self._rows
        }
