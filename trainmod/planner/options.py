"""The ways to run one job, from the quickest to the smallest. They do not depend on the budget."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

from trainmod.ir.graph import Graph
from trainmod.passes.drop_marks import drop_marks, has_marks
from trainmod.passes.replay_loops import replay_loops
from trainmod.passes.simplify import simplify
from trainmod.passes.tiling import tile
from trainmod.planner.cheap import cheap_recipes
from trainmod.planner.job import Job, MemoryModel, Usage
from trainmod.planner.recompute import Recomputation
from trainmod.planner.steps import Steps
from trainmod.repeats import find_repeats

_SMALLEST_TILE = 256 << 10
# From one try to the next, tiles shrink by the first ratio while they are large, and then by less.
_LARGE_TILE = 16 << 20
_COARSE_RATIO, _FINE_RATIO = 4, 1.5
_NEARLY = 1.2
# So many smaller tiles in a row that save nothing end the search.
_PATIENCE = 3
_MOST_LEVELS = 4
# An option must come to less than this share of the one before it.
_WORTHWHILE = 0.99


class Option:
    """A job with some `amount` of a recomputation, by default all of it."""

    def __init__(
        self,
        job: Job,
        steps: Steps,
        recomputation: Recomputation,
        model: MemoryModel,
        amount: int | None = None,
    ) -> None:
        self.with_amount = functools.partial(Option, job, steps, recomputation, model)
        self.amount = recomputation.most if amount is None else amount
        self._job, self._steps, self._model = job, steps, model
        self._order = recomputation.order(self.amount)
        loaded = self._loaded_bytes()
        running = steps.peak(self._order) + job.returned_bytes
        is_unloaded = model.unloads and job.is_occasional
        self.estimate = (
            Usage(0, loaded + running) if is_unloaded else Usage(job.copies * loaded, running)
        )

    def _loaded_bytes(self) -> int:
        model, count = self._model, len(self._order)
        if model.repeated_bytes is None or not self._job.is_of_training:
            return count * model.value_bytes
        values = self._steps.values
        repeats = find_repeats((values[x].op, len(values[x].inputs)) for x in self._order)
        repeated = sum(repeat.saved for repeat in repeats)
        return (count - repeated) * model.value_bytes + repeated * model.repeated_bytes

    @functools.cached_property
    def graph(self) -> Graph:
        """The graph to run under a budget."""
        graph = self._steps.graph(self._order) if self.amount else self._job.graph
        return self._model.without_copies(graph)

    @functools.cached_property
    def usage(self) -> Usage:
        """What the runtime's model makes of it, which takes much longer than the estimate."""
        return self._model.usage(dataclasses.replace(self._job, graph=self.graph))


def options(job: Job, model: MemoryModel) -> Iterator[Option]:
    """The job as it is, and then options that each take less memory than the last."""
    least = None
    for option in _all_options(job, model):
        if least is None or sum(option.estimate) < _WORTHWHILE * least:
            least = sum(option.estimate)
            yield option


def _all_options(job: Job, model: MemoryModel) -> Iterator[Option]:
    marked = drop_marks(job.graph)
    yield from _tiled_options(dataclasses.replace(job, graph=marked), model)
    # The marked blocks may be too large, so find finer ones.
    plain = simplify(marked) if has_marks(job.graph) else marked
    if plain is not marked:
        yield from _tiled_options(dataclasses.replace(job, graph=plain), model)
    if job.trains and (replayed := replay_loops(plain)) is not plain:
        yield from _tiled_options(dataclasses.replace(job, graph=replayed), model)


def _tiled_options(job: Job, model: MemoryModel) -> Iterator[Option]:
    """One level of blocks with ever smaller tiles, and then more levels with the best tiles."""
    best, least, misses = job, None, 0
    for tiled in _tilings(job):
        sizes = []
        for option in _recomputing(tiled, model, range(2)):
            sizes.append(sum(option.estimate))
            yield option
        if least is None or min(sizes) < _WORTHWHILE * least:
            best, least, misses = tiled, min(sizes), 0
        elif (misses := misses + 1) == _PATIENCE:
            break
    yield from _recomputing(best, model, range(2, _MOST_LEVELS + 1))


def _tilings(job: Job) -> Iterator[Job]:
    yield job
    sizes = set(Steps(job).sizes)
    limit = max(sizes, default=0)
    while limit > _SMALLEST_TILE:
        limit = int(limit / (_COARSE_RATIO if limit > _LARGE_TILE else _FINE_RATIO))
        # To halve what is only just too large saves little, and doubles its steps.
        limit = max([limit, *(size for size in sizes if size <= _NEARLY * limit)])
        graph = tile(job.graph, limit, job.bounds)
        if graph is not job.graph:
            yield dataclasses.replace(job, graph=graph)


def _recomputing(job: Job, model: MemoryModel, depths: range) -> Iterator[Option]:
    steps = Steps(job)
    if 0 in depths:
        yield Option(job, steps, Recomputation(steps, {}, 0), model)
    if not 0 < steps.turn < len(steps):
        return
    recipes = cheap_recipes(steps, model.value_bytes)
    for depth in depths:
        if depth == 1 and recipes:
            yield Option(job, steps, Recomputation(steps, {}, depth), model)
        yield Option(job, steps, Recomputation(steps, recipes, depth), model)
