"""Large sums and maxima on XNNPACK, which has only a mean over images and a maximum of windows."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from trainmod.backends.executorch.lower import own_primitives as own
from trainmod.backends.executorch.lower.sizes import Sizes
from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.value import FLOAT, Value

# Smaller reductions are done before XNNPACK's several calls would be.
_LARGE = 8192
# The most terms that one running sum takes, which bounds its rounding error.
_LONGEST_ROW = 4096


def total(value: Value, sizes: Sizes) -> Value:
    """A float `sum` or `mean`, as one step for each run of neighbouring axes."""
    (x,) = value.inputs
    is_mean = value.op is prims.MEAN
    if sizes.count(x) < _LARGE and len(value["axes"]) == 1 and not is_mean:
        return value
    for shape, kept in _runs(x.shape, value["axes"]):
        x = ops.reshape(_reduce_middle(ops.reshape(x, shape), is_mean, sizes), kept)
    return x


def _runs(shape: dims.Shape, axes: tuple[int, ...]) -> Iterator[tuple[dims.Shape, dims.Shape]]:
    """For each run, the tensor as [before, run, after], and its shape once the run is reduced."""
    # Along a run, an axis less its position in `axes` stays the same.
    for _, group in itertools.groupby(enumerate(axes), lambda pair: pair[1] - pair[0]):
        run = [axis for _, axis in group]
        before, inside, after = shape[: run[0]], shape[run[0] : run[-1] + 1], shape[run[-1] + 1 :]
        shape = before + (1,) * len(run) + after
        yield (dims.numel(before), dims.numel(inside), dims.numel(after)), shape


def _reduce_middle(x: Value, is_mean: bool, sizes: Sizes) -> Value:
    """Sum or average the middle axis of [before, count, after]."""
    before, count, after = x.shape
    # A count of true entries must come out whole, which a mean times its size may not.
    exact = not is_mean and _is_cast(x)
    if sizes.count(x) >= _LARGE and count != 1:
        if after != 1 and not exact:
            image = ops.reshape(x, (before, count, 1, after))
            mean = Value(own.MIDDLE_MEAN, [image])
            return mean if is_mean else mean * count
        if after == 1 and dims.is_static(count):
            if count <= _LONGEST_ROW and sizes.bound(before) >= 8:
                weights = ops.constant(np.full((1, count), 1 / count if is_mean else 1), FLOAT)
                rows = ops.reshape(x, (before, count))
                return Value(own.LINEAR, [rows, weights], transpose_b=True, bounds=None)
            if (width := _row_width(count)) and not exact:
                folded = _reduce_middle(ops.reshape(x, (before, -1, width)), is_mean, sizes)
                return _reduce_middle(ops.reshape(folded, (before, width, 1)), is_mean, sizes)
        elif after == 1 and sizes.bound(count) <= _LONGEST_ROW and sizes.bound(before) >= 8:
            ones = Value(own.FILL, shape=(count, 1), dtype=FLOAT, value=1.0)
            sums = ops.matmul(ops.reshape(x, (before, count)), ones)
            return sums / count if is_mean else sums
    summed = ops.reduce(prims.SUM, x, [1])
    return summed / count if is_mean else summed


def _is_cast(x: Value) -> bool:
    return x.op is prims.CAST or (x.op is prims.RESHAPE and _is_cast(x.inputs[0]))


def _row_width(count: int) -> int | None:
    """A length of row that a long axis folds into."""
    return next((n for n in range(min(256, count // 4), 15, -1) if count % n == 0), None)


def _row_maxima(x: Value) -> Value:
    """The greatest along the last axis. A row's NaN may be lost, unless it is all NaN."""
    *rows, count = x.shape
    if dims.is_static(count) and (width := _row_width(count)):
        image = ops.reshape(x, (dims.numel(rows), 1, count // width, width))
        window = {"kernel": (1, count // width), "stride": (1, 1), "dilation": (1, 1)}
        x = Value(own.RAW_MAX_POOL, [image], places=(1, 1), padding=((0, 0), (0, 0)), **window)
        x = ops.reshape(x, (*rows, width))
    return ops.reduce(prims.AMAX, x, [x.rank - 1])


class LogSoftmax:
    """A log-softmax from XNNPACK's softmax, whose greatest entry never underflows."""

    def __init__(self, x: Value) -> None:
        self.x = x
        self.probabilities = ops.softmax(x)
        self._max = _row_maxima(x)
        self._log_max_probability = ops.log(_row_maxima(self.probabilities))

    def of(self, entries: Value) -> Value:
        """Its values at `entries`, which are some or all of each row of x."""
        return entries - self._max + self._log_max_probability
