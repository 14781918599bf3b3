"""A table's dense gradient, made from a batch's rows at a cost that follows their number."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence

import numpy as np

from trainmod.arrays import Array
from trainmod.module.pages import PAGE, Pages, pages_of

# In a file that runs all of a step or nothing, a boolean that is true until a module clears it.
DENSE_SWITCH = "__trainmod_dense_gradients"

# Taking a page from the system and giving it back costs as much as clearing this many.
_FAULT_COST = 32
# Frequent rows come again, so the pages of this many batches are cleared and kept.
_BATCHES_KEPT = 8
# In steps: the longest time for which all is cleared, and the time after which that is forgotten.
_LONGEST_PAUSE = 256
_CALM = 64

# By the id of its array.
_live: weakref.WeakValueDictionary[int, RowGradient] = weakref.WeakValueDictionary()


def tensor_names(method: str, fqn: str) -> tuple[str, str]:
    """What a file calls the indices and the values of the rows that make up a gradient."""
    return f"__trainmod_row_indices/{method}/{fqn}", f"__trainmod_row_values/{method}/{fqn}"


class RowGradient:
    """Fills a live gradient, which anybody may have written to since, anywhere."""

    def __init__(self, array: Array) -> None:
        self._array = array
        self._bytes = array.reshape(-1).view(np.uint8)
        # The most bytes, in whole pages, that a batch could have touched.
        self._touched = 0
        # Steps for which to clear all, the length of the next such pause, and steps since the last.
        self._pause = self._next_pause = self._calm = 0
        _live[id(array)] = self

    def fill(self, indices: Array, values: Array) -> None:
        """Make the gradient zeros, plus each row of `values` at its index."""
        count, width = values.shape
        self._touched = max(self._touched, count * PAGE + values.nbytes)
        self._clear()
        places = indices[:, None] * width + np.arange(width)
        with np.errstate(all="ignore"):
            np.add.at(self._array.reshape(-1), places.reshape(-1), values.reshape(-1))

    @functools.cached_property
    def _pages(self) -> Pages | None:
        return pages_of(self._array)

    def _sparse_pages(self) -> Pages | None:
        """The pages, if a batch touches so few that following them is quicker than clearing all."""
        return self._pages if self._touched * _FAULT_COST < self._bytes.size else None

    def _clear(self) -> None:
        pages = self._sparse_pages()
        if pages is None or self._pause > 1:
            self._pause = max(self._pause - 1, 0)
            self._bytes.fill(0)
            return
        for margin in pages.margins:
            margin.fill(0)
        runs = pages.written()
        written, kept = (runs[:, 1] - runs[:, 0]).sum(), _BATCHES_KEPT * self._touched
        if self._pause:
            self._pause = 0
        else:
            self._plan_pause(is_dense=written > 2 * kept)
        if written > kept and not self._pause:
            pages.give_back(runs)
        else:
            for start, end in runs.tolist():
                pages.bytes[start:end] = 0

    def _plan_pause(self, *, is_dense: bool) -> None:
        """Stop giving pages back, for ever longer, while a caller keeps writing to all of them."""
        self._calm = 0 if is_dense else self._calm + 1
        if is_dense:
            self._pause = self._next_pause
            self._next_pause = min(2 * self._next_pause or 1, _LONGEST_PAUSE)
        elif self._calm == _CALM:
            self._next_pause = 0


def fill_from_rows(tables: Sequence[RowGradient], tensors: Sequence[Array]) -> None:
    """Fill each table's gradient. `tensors` holds the indices and the values for each in turn."""
    for table, indices, values in zip(tables, tensors[::2], tensors[1::2], strict=True):
        table.fill(indices, values)


def nonzero_parts(array: Array) -> list[Array]:
    """Views of `array`, none overlapping, outside of which it is all zeros."""
    owner = _live.get(id(array))
    pages = None if owner is None else owner._sparse_pages()
    if pages is None:
        return [array]
    parts = [pages.bytes[start:end] for start, end in pages.written().tolist()]
    return [part.view(array.dtype) for part in (*pages.margins, *parts)]
