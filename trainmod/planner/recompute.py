"""Orders in which the backward pass computes parts of the forward pass again.

A graph has no effects: dropout's masks are a hash of the state, and a buffer's new value is a
result. So a repeated step gives the same tensor, and updates nothing twice.
"""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from trainmod.planner.cuts import Levels, best_cuts, last_forward_reads
from trainmod.planner.steps import Steps

Recipes = Mapping[int, Sequence[int]]


class Recomputation:
    """Orders that repeat more and more: cheap values first, then blocks from the first one on.

    `depth` is the number of levels of blocks, or 0 for none.
    """

    def __init__(self, steps: Steps, recipes: Recipes, depth: int) -> None:
        self._steps = steps
        self._recipes = recipes
        self._replays: list[tuple[int, list[int]]] = []
        if depth:
            reads = [*_backward_reads(steps, _recipe_turns(steps, recipes))]
            levels = best_cuts(steps, {x for _, x in reads}, depth)
            self._replays = [*_replays(steps, levels, reads)][::-1]
        # The greatest amount that `order` takes.
        self.most = len(recipes) + len(self._replays)

    def order(self, amount: int) -> list[int]:
        """The order that repeats this many cheap values and blocks."""
        recipes = dict(itertools.islice(self._recipes.items(), amount))
        before = _recipe_turns(self._steps, recipes)
        for moment, replay in self._replays[: amount - len(recipes)]:
            before[moment] = replay + before.get(moment, [])
        return self._steps.with_insertions(before)


def _recipe_turns(steps: Steps, recipes: Recipes) -> dict[int, list[int]]:
    """For each step of the backward pass, what to repeat so that it has its cheap operands."""
    before: dict[int, list[int]] = {}
    done: set[int] = set()
    for moment in range(steps.turn, len(steps)):
        wanted = [x for x in steps.reads[moment] if x in recipes and x not in done]
        if wanted:
            before[moment] = sorted({step for x in wanted for step in recipes[x]} - done)
            done.update(step for step in before[moment] if step in recipes)
    return before


def _backward_reads(steps: Steps, before: dict[int, list[int]]) -> Iterator[tuple[int, int]]:
    """Each moment at which the backward pass reads a value that is held for it, and that value."""
    repeated: set[int] = set()
    for moment in range(steps.turn, len(steps)):
        for step in (*before.get(moment, ()), moment):
            held = (x for x in steps.reads[step] if x < steps.turn and x not in repeated)
            yield from ((moment, x) for x in held)
            repeated.add(step)


def _replays(
    steps: Steps, levels: Levels, reads: Sequence[tuple[int, int]]
) -> Iterator[tuple[int, list[int]]]:
    """When to run each block again, and the steps to run, from the last but one to the first."""
    bounds = [*levels[0], steps.turn]
    last_reads = last_forward_reads(steps)
    inner_reads = defaultdict(list)
    for moment, x in reads:
        block = bisect.bisect_right(bounds, x) - 1
        if last_reads[x] < bounds[block + 1] and steps.sizes[x]:
            inner_reads[block].append((moment, steps.sizes[x]))

    first, under_way = steps.turn, _middle(inner_reads[len(bounds) - 2], steps.turn)
    for block in reversed(range(len(bounds) - 2)):
        start, end, next_end = bounds[block : block + 3]
        # The last block of a group has its inputs only once the whole group has run again.
        groups = (starts[starts.index(end) - 1] for starts in levels if end in starts)
        first = min(first, *groups)
        # A stray early read keeps its one value, and does not bring the whole block forward.
        due = [(moment, size) for moment, size in inner_reads[block] if moment > under_way]
        if due:
            passed_on = {x for reads in steps.reads[end:next_end] for x in reads if x >= start}
            at_hand = passed_on | steps.results
            yield due[0][0], [step for step in range(first, end) if step not in at_hand]
            first, under_way = steps.turn, _middle(due, under_way)


def _middle(reads: Sequence[tuple[int, int]], default: int) -> int:
    """The moment by which half of these bytes have been read."""
    totals = [*itertools.accumulate(size for _, size in reads)]
    return reads[bisect.bisect_left(totals, totals[-1] / 2)][0] if reads else default
