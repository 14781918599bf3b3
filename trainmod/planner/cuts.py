"""Where to cut a forward pass into blocks, of which only the inputs are held.

A cut is narrow where little is passed on, as between two layers or two time steps.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection, Sequence

import numpy as np

from trainmod.planner.steps import Steps

# The steps that blocks start at, for each level from the finest. A level's are among the last's.
Levels = list[list[int]]

_RATIO = 1.4
# So many smaller capacities in a row that do no better end the search.
_PATIENCE = 4
# A head saves less than one part in this many of what its block does.
_HEAD_SHARE = 3


def last_forward_reads(steps: Steps) -> list[int]:
    """For each step of the forward pass, the last one of them that reads it, or else itself."""
    last = list(range(steps.turn))
    for step in range(steps.turn):
        for x in steps.reads[step]:
            last[x] = step
    return last


def best_cuts(steps: Steps, saved: Collection[int], depth: int) -> Levels:
    """The `depth` levels of blocks that hold the least. The backward pass reads `saved`."""
    sizes, last = np.array(steps.sizes[: steps.turn]), np.array(last_forward_reads(steps))
    changes = np.zeros(steps.turn + 1, np.int64)
    changes[1:] += sizes
    np.subtract.at(changes, last + 1, sizes)
    widths: list[int] = changes.cumsum().tolist()
    weights = [size if step in saved else 0 for step, size in enumerate(sizes.tolist())]

    def held(levels: Levels) -> int:
        """About the most that is held: a block's own values, and each level's inputs."""
        total = np.add.reduceat(weights, levels[0]).max()
        for starts, outer in itertools.pairwise([*levels, [0]]):
            block = np.searchsorted(starts, np.arange(steps.turn), side="right")
            total += np.add.reduceat(sizes * (block[last] > block), outer).max()
        return int(total)

    best, least, misses = [[0]], sum(weights), 0
    capacity = least / _RATIO
    while misses < _PATIENCE and capacity >= 1:
        levels = _nested(_cheapest_starts(weights, widths, capacity), widths, depth)
        if (total := held(levels)) < least:
            best, least, misses = levels, total, 0
        else:
            misses += 1
        capacity /= _RATIO
    return [best[0] + _head_start(weights, widths, best[0][-1]), *best[1:]]


def _head_start(weights: Sequence[int], widths: Sequence[int], last: int) -> list[int]:
    """A further cut in the block from `last` on, if it ends in steps that save little.

    The last block is not run again, so its layers would be held while a wide head runs.
    """
    whole = remaining = sum(weights[last:])
    for step in range(last, len(weights)):
        is_narrow = widths[step] <= _RATIO * widths[last]
        if is_narrow and _HEAD_SHARE * max(remaining, widths[step]) < whole:
            return [step]
        remaining -= weights[step]
    return []


def _nested(starts: list[int], widths: Sequence[int], depth: int) -> Levels:
    """Group the blocks, and then the groups, about as many at each level."""
    levels = [starts]
    for remaining in range(depth, 1, -1):
        own = [widths[start] for start in starts]
        capacity = _RATIO * sum(own) / len(starts) ** (1 / remaining)
        starts = [starts[i] for i in _cheapest_starts(own, own, capacity)]
        levels.append(starts)
    return levels


def _cheapest_starts(weights: Sequence[int], widths: Sequence[int], capacity: float) -> list[int]:
    """Split `weights` into runs within `capacity`, with the least sum of widths at their starts.

    An item that is too heavy is a run of its own.
    """
    before = [0, *itertools.accumulate(weights)]
    # The least cost of a split that has a run start at each place, and where the one before starts.
    costs, previous = [0], [0]
    window = collections.deque([0])  # the starts within reach, in order of rising cost
    for place in range(1, len(weights) + 1):
        while len(window) > 1 and before[place] - before[window[0]] > capacity:
            window.popleft()
        previous.append(window[0])
        costs.append(costs[window[0]] + (widths[place] + 1 if place < len(weights) else 0))
        while window and costs[window[-1]] > costs[place]:
            window.pop()
        window.append(place)
    starts = [previous[-1]]
    while starts[-1]:
        starts.append(previous[starts[-1]])
    return starts[::-1]
