"""What the planner is given: graphs to run, and a model of the runtime's memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trainmod.arrays import Array
from trainmod.ir import dims
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.samples import Samples
from trainmod.ir.value import Value


class Largest:
    """Shapes and sizes at the largest batch that closed `bounds` allow."""

    def __init__(self, bounds: dims.Bounds) -> None:
        self._greatest = functools.cache(Samples(bounds).greatest)

    def size(self, size: dims.Dim) -> int:
        greatest = size if isinstance(size, int) else self._greatest(size)
        return dims.example_of(size) if greatest is None else greatest

    def shape(self, value: Value) -> tuple[int, ...]:
        return tuple(map(self.size, value.shape))

    def nbytes(self, value: Value) -> int:
        return math.prod(self.shape(value)) * value.dtype.itemsize


@dataclass(frozen=True, eq=False, kw_only=True)
class Job:
    """One graph that a process runs."""

    inputs: tuple[Value, ...]
    graph: Graph
    bounds: dims.Bounds
    # Whether it has a backward pass. Its first result is then the loss.
    trains: bool = False
    # The positions of the results that go to memory which the caller counts: the gradients.
    kept: range = range(0)
    # How many copies of the graph the runtime may load, as for `evaluate` and for `predict`.
    copies: int = 1
    # Whether it runs only between spells of training, as those two do.
    is_occasional: bool = False

    @property
    def is_of_training(self) -> bool:
        """Whether it is a step or a step's eval graph, and not an inference method."""
        return self.trains or self.is_occasional

    @functools.cached_property
    def largest(self) -> Largest:
        return Largest(self.bounds)

    @functools.cached_property
    def returned_bytes(self) -> int:
        """The size of the results that a run hands to its caller."""
        results = enumerate(self.graph.results)
        return sum(self.largest.nbytes(x) for position, x in results if position not in self.kept)


class Usage(NamedTuple):
    """The private bytes that one graph takes."""

    # For as long as it is loaded, so those of several graphs add up.
    loaded: int
    # While it runs. Graphs take turns, so only the largest counts.
    running: int


@dataclass(frozen=True, kw_only=True)
class MemoryModel:
    """What a runtime takes, in private bytes."""

    # Roughly what each value of a loaded graph takes, which guides the search.
    value_bytes: int
    # The runtime itself and the constants of these jobs, given whether there is a budget.
    shared: Callable[[Sequence[Job], bool], int]
    # A job under a budget, from its lowering. This is what a plan's promise rests on.
    usage: Callable[[Job], Usage]
    # Whether an occasional job is loaded only until another runs.
    unloads: bool = False
    # `value_bytes` for a value in a layer that repeats an earlier one, if a budget makes that less.
    repeated_bytes: int | None = None
    # Rewrites a graph so that the runtime keeps no copies of its constants, if it otherwise would.
    without_copies: Callable[[Graph], Graph] = lambda graph: graph


def constants_of(jobs: Sequence[Job]) -> list[Array]:
    """The arrays that a file of these jobs stores, each once."""
    leaves = [x for job in jobs for x in job.graph if not x.inputs]
    arrays = [x["array"] for x in leaves if x.op is prims.CONSTANT]
    for matrix in {x["matrix"] for x in leaves if x.op is prims.STORED}:
        arrays.append(matrix.row_scales)
        arrays += [x for block in matrix.blocks for x in (block.codes, block.scales, block.offsets)]
    return [*{id(array): array for array in arrays if array is not None}.values()]
