"""Running a NumPy formula over arrays block by block, in one call that Ctrl-C cannot cut short.

The formula runs once, on stand-ins that note each operation as a `map` over the blocks. Draining
those in step then does the work without any Python code, and with temporaries of one block each.
"""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

from trainmod.interrupts import Call

Floats: TypeAlias = NDArray[np.float32]

# A block of every operand and temporary stays in the cache through the formula's many passes.
_BLOCK_SIZE = 1 << 14


def blockwise(formula: Callable[..., None], rows: Sequence[Sequence[Floats]]) -> Call:
    """The call that does `formula(*row)` for each row of C-ordered arrays of one size.

    The formula works in place, with operators, ufuncs and item assignment.
    """
    operations: list[Iterator[None]] = []
    if rows:
        columns = zip(*rows, strict=True)
        formula(*(_Block(operations, _blocks(column)) for column in columns))
    return deque, zip(*operations, strict=False), 0


def _blocks(arrays: Sequence[Floats]) -> list[Floats]:
    return [
        array.reshape(-1)[start : start + _BLOCK_SIZE]
        for array in arrays
        for start in range(0, array.size, _BLOCK_SIZE)
    ]


class _Block(NDArrayOperatorsMixin):
    """Stands for each of `values` in turn."""

    def __init__(self, operations: list[Iterator[None]], values: Any) -> None:
        self._operations = operations
        self._current = [None]
        operations.append(map(operator.setitem, repeat(self._current), repeat(0), values))

    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **options: Any) -> _Block:
        operands = (*inputs, *options.get("out", ()))
        return _Block(self._operations, map(ufunc, *map(_values, operands)))

    def __setitem__(self, key: object, value: object) -> None:
        self._operations.append(map(operator.setitem, *map(_values, (self, key, value))))


def _values(operand: object) -> Iterator[Any]:
    if isinstance(operand, _Block):
        return map(operator.getitem, repeat(operand._current), repeat(0))
    return repeat(operand)
