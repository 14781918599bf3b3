"""One update of many weights, on the compiled kernel if it was built and on NumPy if not."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from trainmod.cores import usable_cores
from trainmod.errors import InputError, quoted
from trainmod.interrupts import Call, assignment, commit
from trainmod.module.loaded import threads_of
from trainmod.optim import checks
from trainmod.optim.blockwise import Floats, blockwise

try:
    from trainmod.optim import _kernel
except ImportError:
    COMPILED = False
else:
    COMPILED = True

# A NamedTuple of floats, whose `apply(gradient, weight, *state)` is a formula for `blockwise`.
Update: TypeAlias = Any
# A weight's name, its group's number, and the weight followed by its state.
Row: TypeAlias = tuple[str, int, tuple[Floats, ...]]

# The formulas that the kernel has, as updates.h numbers them.
SGD_RULE, ADAM_RULE = 0, 1

# The update is bound by memory, which a few cores saturate.
_MOST_THREADS = 8


def threads() -> int:
    """How many threads update weights that no module was loaded with a number of threads for."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(usable_cores(), int(asked) if asked.isdecimal() else _MOST_THREADS))


class FusedUpdate:
    """Updates the rows' weights and state, all or none.

    `fresh` promises that the state is all zeros, and that only this object will write it.
    """

    def __init__(self, rule: int | None, rows: list[Row], groups: int, *, fresh: bool) -> None:
        self._rows: list[Row] = []
        # A strided weight is updated in a contiguous copy.
        self._copy_in: list[Call] = []
        self._copy_out: list[Call] = []
        for name, group, (weight, *state) in rows:
            dense = np.require(weight, requirements=("C", "A"))
            if dense is not weight:
                self._copy_in.append(assignment(dense, weight))
                self._copy_out.append(assignment(weight, dense))
            self._rows.append((name, group, (dense, *state)))
        self._plan = None
        if COMPILED and rule is not None:
            count = threads_of(arrays[0] for _, _, arrays in rows) or threads()
            self._plan = _kernel.plan(rule, tuple(self._rows), groups, fresh, count)

    def apply(self, gradients: Mapping[str, Any], updates: list[Update], count: Call) -> None:
        """Make each group's update and the call `count`, with no interrupt between them."""
        if self._plan is None:
            calls = self._numpy_calls(self._converted(gradients), updates)
            with np.errstate(all="ignore"):
                commit([*self._copy_in, *calls, *self._copy_out, count])
            return
        # The kernel declines, having written nothing, unless every gradient is ready to use. It
        # gets only a plain dict, as a lookup in any other mapping may run Python code.
        direct = type(gradients) is dict and not self._copy_in
        if direct and _kernel.update(self._plan, gradients, updates, count):
            return
        update = _kernel.update, self._plan, self._converted(gradients), updates, count
        if not commit([*self._copy_in, update, *self._copy_out]):
            raise InputError("the gradients cannot be read as float32. Pass NumPy arrays.")

    def _numpy_calls(self, gradients: Mapping[str, Floats], updates: list[Update]) -> list[Call]:
        operands: list[list[Sequence[Floats]]] = [[] for _ in updates]
        for name, group, arrays in self._rows:
            operands[group].append((gradients[name], *arrays))
        with np.errstate(all="ignore"):
            rounded = [update._make(np.array(update, np.float32)) for update in updates]
        return [blockwise(u.apply, rows) for u, rows in zip(rounded, operands, strict=True)]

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
