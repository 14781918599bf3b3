"""An epoch's batches, from arrays or from any iterable, repeatably."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np

from trainmod.arrays import Array, Outputs, as_array
from trainmod.errors import InputError
from trainmod.module.signature import TensorSpec

_END = object()


def holds_arrays(data: object) -> bool:
    """Whether `data` is one array for each input, rather than a collection of batches."""
    if isinstance(data, Mapping):
        return True
    return isinstance(data, tuple | list) and any(hasattr(item, "shape") for item in data)


class Arrays:
    """Rows of arrays, in an order that depends only on the seed and the epoch."""

    def __init__(self, what: str, data: Any, batch_size: int, seed: int | None) -> None:
        collection = isinstance(data, Mapping | tuple | list)
        if not collection or not data:
            raise InputError(
                f"with batch_size, {what} must be a tuple or dict of arrays, one for each input, "
                f"but is {'an empty' if collection else 'a'} {type(data).__name__}. Pass (x, y), "
                "or leave batch_size out to pass batches."
            )
        self._names = list(data) if isinstance(data, Mapping) else None
        keys = self._names or range(len(data))
        self._arrays = [as_array(data[key], f"{what}[{key!r}]") for key in keys]
        lengths = [len(array) if array.ndim else 0 for array in self._arrays]
        if len(set(lengths)) != 1 or not lengths[0]:
            raise InputError(
                f"the arrays of {what} must have the same number of rows, and at least one, but "
                f"have {lengths}."
            )
        self.rows = lengths[0]
        self._batch_size = batch_size
        self._seed = seed
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return math.ceil(self.rows / self._batch_size)

    def __iter__(self) -> Iterator[Any]:
        order = np.arange(self.rows)
        if self._seed is not None:
            np.random.default_rng([self._seed, self._epoch]).shuffle(order)
        for start in range(0, self.rows, self._batch_size):
            rows = order[start : start + self._batch_size]
            batch = tuple(array[rows] for array in self._arrays)
            yield batch if self._names is None else dict(zip(self._names, batch, strict=True))


class Batch(NamedTuple):
    given: Any
    rows: int
    # What the graph takes: `given`, unless its rows were repeated up to `filled_to`.
    inputs: Any
    filled_to: int | None
    # Its name in a message.
    place: str

    def without_filling(self, outputs: Outputs) -> tuple[Outputs, Any]:
        """The outputs and the batch, less any repeated rows if each output has them first."""
        if self.filled_to is None or any(
            output.size > 1 and len(output) != self.filled_to for output in outputs
        ):
            return outputs, self.inputs
        real = (output[: self.rows] if output.size > 1 else output for output in outputs)
        return type(outputs)(real), self.given


class Batches:
    """Batches with their numbers of rows, fitted to a graph whose batch size may be fixed.

    A short last batch cannot run on such a graph. With `fill` its rows are repeated to fill it;
    without, it is left out.
    """

    def __init__(self, what: str, data: Any, inputs: Sequence[TensorSpec], *, fill: bool) -> None:
        iterable = isinstance(data, Iterable) or hasattr(data, "__getitem__")
        if not iterable or isinstance(data, str | bytes | np.ndarray) or holds_arrays(data):
            raise InputError(
                f"without batch_size, {what} must be an iterable of batches, but is a "
                f"{type(data).__name__} that holds none. Pass batch_size with a tuple or dict of "
                "arrays, or a list of batches such as [(x, y)]."
            )
        self.what = what
        self._data = data
        self._inputs = inputs
        self._fill = fill
        # The input whose first dimension counts the rows.
        self._lead = next((i for i, spec in enumerate(inputs) if spec.shape), None)
        self._fixed = fixed_rows(inputs)
        self._warned = False

    @property
    def one_shot(self) -> bool:
        """Whether it is known to be spent after one pass. A user's iterator may rewind itself."""
        builtin = type(self._data).__module__ in ("builtins", "itertools")
        return builtin and isinstance(self._data, Iterator)

    @property
    def runs_user_code(self) -> bool:
        """Whether drawing a batch may draw random numbers from elsewhere."""
        return type(self._data) not in (Arrays, list, tuple)

    def parts(self) -> list[Any]:
        """The data, and the samplers that order it if it is a PyTorch DataLoader."""
        batch_sampler = getattr(self._data, "batch_sampler", None)
        samplers = (getattr(owner, "sampler", None) for owner in (self._data, batch_sampler))
        parts = (self._data, *samplers, batch_sampler)
        return list({id(part): part for part in parts if part is not None}.values())

    def start_persistent_workers(self) -> None:
        """Start a DataLoader's lasting workers: that draws a number, and later epochs do not."""
        if getattr(self._data, "persistent_workers", False):
            iter(self._data)

    def place(self, number: int, epoch: int) -> str:
        kind = "batch" if self.what == "data" else f"{self.what} batch"
        return f"{kind} {number} of epoch {epoch + 1}"

    def length(self) -> int | None:
        try:
            return len(self._data) if isinstance(self._data, Sized) else None
        except TypeError:  # a DataLoader over a stream
            return None

    def epoch(self, number: int) -> Iterator[Batch]:
        for part in self.parts():
            if hasattr(part, "set_epoch"):
                part.set_epoch(number)
        batches, count = iter(self._data), 0
        for count, batch in enumerate(batches, 1):
            rows, place = self._rows(batch), self.place(count, number)
            short = self._fixed is not None and 0 < rows < self._fixed
            # Any other misfit is for the module to explain.
            if short and (self._fill or count > 1) and next(batches, _END) is _END:
                if self._fill:
                    yield Batch(batch, rows, self._filled(batch, rows), self._fixed, place)
                else:
                    self._warn(rows)
                return
            yield Batch(batch, rows, batch, None, place)
        if not count:
            raise InputError(
                f"{self.what} gave no batches in epoch {number + 1}: it is empty, or a generator "
                "that is spent. Pass something that can be iterated again, such as a list."
            )

    def _rows(self, batch: Any) -> int:
        if self._lead is None:
            return 1
        try:
            key = self._inputs[self._lead].name if isinstance(batch, Mapping) else self._lead
            return len(batch[key])
        except (LookupError, TypeError):
            return 0

    def _filled(self, batch: Any, rows: int) -> Any:
        def fill(spec: TensorSpec, value: object) -> Array:
            array = as_array(value, f"input {spec.name!r}")
            for axis, (wanted, size) in enumerate(zip(spec.shape, array.shape, strict=False)):
                if wanted is not None and (wanted, size) == (self._fixed, rows):
                    array = array.take(np.arange(wanted) % rows, axis)
            return array

        if isinstance(batch, Mapping):
            given = (spec for spec in self._inputs if spec.name in batch)
            return dict(batch) | {spec.name: fill(spec, batch[spec.name]) for spec in given}
        if not isinstance(batch, Sequence) or len(batch) != len(self._inputs):
            return batch
        return tuple(map(fill, self._inputs, batch))

    def _warn(self, rows: int) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"the last batch of each epoch has {rows} rows and is left out, as the artifact "
                f"takes exactly {self._fixed}. Export with dynamic_shapes to train on it.",
                stacklevel=2,
            )


def fixed_rows(inputs: Sequence[TensorSpec]) -> int | None:
    """The batch size, taken to be the first input's first dimension, if it cannot vary."""
    return next((spec.shape[0] for spec in inputs if spec.shape), None)
