"""One method of a `.pte` of ours, run with as few calls into the runtime as can be."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from trainmod.arrays import Array, aligned_copy
from trainmod.backends.executorch import runtime
from trainmod.backends.executorch.format import ours
from trainmod.backends.executorch.runtime import LoadedPte, Pool
from trainmod.errors import InputError
from trainmod.module.shortcut import BoundStep

_copy = np.ndarray.copy
_BAD_INDEX = re.compile(r"indices_ptr\[\d+\] (-?\d+)")


class Plan:
    """One of a program's methods, loaded when it is first needed, with no change to `keep`."""

    def __init__(
        self,
        program: LoadedPte,
        name: str,
        inputs: Sequence[str],
        outputs: int,
        keep: dict[str, Array],
        trims: bool = False,
        watched: Sequence[str] = (),
    ) -> None:
        """With `trims`, an output's size depends on values, and so is read after every run.

        `watched` names inner tensors that are to be read after a run.
        """
        self._watched = watched
        self.watched: list[Array] = []
        self._trims = trims
        self.inputs = inputs
        self._method: Any = None
        self._program = program
        self._name = name
        self._count = outputs
        self._keep = keep
        self._generation = -1
        # Bindings that take arrays copy in, at each run, those that they were last given.
        self._in_place = not runtime.takes_arrays()
        # The runtime's own inputs and outputs at their last sizes, or None before a first run.
        self._slots: list[tuple[int, tuple[int, ...], Array]] | None = None
        self._results: list[Array] = []

    def load(self) -> None:
        with Pool.lock:
            if self._generation == Pool.generation:
                return
            self._method = self._slots = None
            self._method = self._program.load(self._name, keep=[*self._keep.values()])
            self._generation = Pool.generation

    def attribute(self, name: str) -> Array:
        return self._program.view(self._method.get_attribute(name))

    def output_count(self) -> int:
        count: int = self._method.method_meta().num_outputs()
        return count

    def outputs(self, positions: Iterable[int]) -> list[Array]:
        """These outputs of the last run, in place."""
        flat = self._method.get_outputs(clone_outputs=False)
        return [self._program.view(flat[position]) for position in positions]

    def run(self, inputs: Sequence[Array], method: str) -> list[Array]:
        with Pool.lock:
            try:
                if self._generation != Pool.generation or self._slots is None:
                    return self._run_at_new_sizes(inputs)
                # Each call into the runtime costs as much as a small model, so make only the one.
                in_place = self._in_place
                for position, shape, slot in self._slots:
                    array = inputs[position]
                    if array.shape != shape:
                        return self._run_at_new_sizes(inputs)
                    if in_place:
                        slot[...] = array
                if not in_place:
                    self._method.set_inputs(inputs)
                self._method.execute()
            except RuntimeError as error:
                failure = runtime.failure(error, method)
                if isinstance(failure, InputError):
                    failure = self._with_index(failure, inputs)
                raise failure from None
            if self._trims:
                self._results = self.outputs(range(self._count))
            return [*map(_copy, self._results)]

    def as_bound_step(self) -> BoundStep:
        """The arrays of the last run, for a method whose sizes are fixed."""
        slots = [slot for _, _, slot in self._slots or ()]
        inputs = slots if self._in_place else [*map(aligned_copy, slots)]

        def run() -> None:
            with Pool.lock:
                if self._generation != Pool.generation or self._slots is None:
                    self._run_at_new_sizes([*map(_copy, inputs)])
                    return
                if not self._in_place:
                    self._method.set_inputs(inputs)
                self._method.execute()

        return BoundStep(inputs, run, self._results)

    def _with_index(self, failure: InputError, inputs: Sequence[Array]) -> InputError:
        """Add the index that a lookup failed on. Only the log has it, so the run is made again."""
        log = runtime.log_of(lambda: self._run_at_new_sizes(inputs))
        found = _BAD_INDEX.search(log)
        return InputError(f"{failure} The index is {found[1]}.") if found else failure

    def _run_at_new_sizes(self, inputs: Sequence[Array]) -> list[Array]:
        self.load()
        self._slots = None
        self._method.set_inputs([runtime.as_tensor(np.array(array)) for array in inputs])
        self._method.execute()
        self._results = self.outputs(range(self._count))
        self.watched = [*map(self.attribute, self._watched)]
        slots = [self.attribute(ours.input_name(name)) for name in self.inputs]
        self._slots = [(position, slot.shape, slot) for position, slot in enumerate(slots)]
        return [*map(_copy, self._results)]
