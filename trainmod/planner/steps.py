"""A graph as numbered steps, so that schedules which repeat some are quick to make and weigh.

An *order* is a list of steps in which a step may come several times. Each reads the latest results
of its operands, and a result is held until it is last read. So any order that has every step's
first turn after its operands' computes the same results, and only memory and time differ.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence

from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import Value
from trainmod.planner.job import Job

Order = Sequence[int]


def _is_stored(value: Value) -> bool:
    """Whether `value` is there before a run starts, as the batch and the weights are."""
    return not value.inputs and value.op not in (prims.ARANGE, prims.SIZE)


class Steps:
    """The values of a job that take memory of their own: neither stored nor reshaped."""

    def __init__(self, job: Job) -> None:
        self._graph = graph = job.graph
        self.values: list[Value] = []
        self.reads: list[tuple[int, ...]] = []
        # For each value, the step whose memory it lies in.
        self._step: dict[Value, int] = {}
        for value in graph:
            reads = {self._step[x]: None for x in value.inputs if x in self._step}
            if value.op is prims.RESHAPE:
                if reads:
                    self._step[value] = self._step[value.inputs[0]]
            elif not _is_stored(value):
                self._step[value] = len(self.values)
                self.values.append(value)
                self.reads.append(tuple(reads))
        self.sizes = [job.largest.nbytes(value) for value in self.values]
        self.results = {self._step[x] for x in graph.results if x in self._step}
        for step in self.results:
            self.sizes[step] = 0  # they are held in any order, and are counted apart
        # The steps before this one are the forward pass.
        self.turn = self._step.get(graph.results[0], -1) + 1 if job.trains else len(self.values)

    def __len__(self) -> int:
        return len(self.values)

    def pruned(self, order: Order) -> list[int]:
        """`order` without the turns whose results nothing reads."""
        wanted, kept = set(self.results), []
        for step in reversed(order):
            if step in wanted:
                wanted.remove(step)
                wanted.update(self.reads[step])
                kept.append(step)
        return kept[::-1]

    def peak(self, order: Order) -> int:
        """The most bytes that a pruned order holds at once."""
        live: set[int] = set()
        held = peak = 0
        for step in reversed(order):
            for x in self.reads[step]:
                if x not in live:
                    live.add(x)
                    held += self.sizes[x]
            peak = max(peak, held)
            if step in live:
                live.remove(step)
                held -= self.sizes[step]
        return peak

    def graph(self, order: Order) -> Graph:
        """The graph of a pruned order, with a value of its own for each turn."""
        latest: dict[int, Value] = {}
        views: dict[tuple[Value, Value], Value] = {}
        schedule = []

        def current(old: Value) -> Value:
            if old not in self._step:
                return old
            if old.op is not prims.RESHAPE:
                return latest[self._step[old]]
            source = current(old.inputs[0])
            if (old, source) not in views:
                views[old, source] = _on(old, [source])
            return views[old, source]

        for step in order:
            old = self.values[step]
            latest[step] = _on(old, [current(x) for x in old.inputs])
            schedule.append(latest[step])
        return Graph.of(map(current, self._graph.results), schedule)

    def with_insertions(self, before: dict[int, list[int]]) -> list[int]:
        """The pruned order of all steps, with those in `before[step]` run again ahead of it."""
        turns = ((*before.get(step, ()), step) for step in range(len(self)))
        return self.pruned([*itertools.chain.from_iterable(turns)])


def _on(value: Value, inputs: Sequence[Value]) -> Value:
    """A new value like `value`, on inputs of the same types. Its shape rule need not run again."""
    twin = copy.copy(value)
    twin.inputs = tuple(inputs)
    return twin
