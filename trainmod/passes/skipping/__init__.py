"""Leave out the rows that no result depends on, and those that are zero.

They are the padding that attention hides, the tokens whose labels are ignored, and those that a
classifier does not read. Which they are is found from the batch as each step runs.

    masks       a mask, and how it lies on a tensor
    sources     where masks come from
    facts       where each value may be other than zero, and where it is needed
    rows        a choice of rows, and its indices
    regions     which values are computed on which rows
    shortening  attention, up to the last position that is needed
    packing     the regions, written out
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections import Counter

from trainmod.ir import dims
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph, walk
from trainmod.ir.program import JointMethod, Program
from trainmod.ir.samples import Samples
from trainmod.ir.value import Value
from trainmod.passes.checked import graph_pass, has_no_placeholders
from trainmod.passes.skipping.facts import Facts
from trainmod.passes.skipping.masks import spread
from trainmod.passes.skipping.packing import Packer
from trainmod.passes.skipping.regions import Regions
from trainmod.passes.skipping.rows import Indices, Rows, entries_of, indices_of
from trainmod.passes.skipping.shortening import Length, length_of, lengths_by_value
from trainmod.passes.skipping.sources import Sources
from trainmod.passes.tiling.causal import halve_causal_attention, long_causal_softmaxes

# Costs, in multiply-adds: to write one entry, to start one copy, and to find a choice's indices.
_ENTRY, _MOVE, _INDICES = 15, 100_000, 2_000_000
# What a batch that needs every row may lose, as a part of the whole graph's time.
_RISK = 0.025
# The part of the rows that a batch is taken not to need.
_EXPECTED = 0.25


def skip_unneeded(program: Program) -> Program:
    """`program`, with no work on padding and ignored tokens in the methods that have a loss."""
    return _skipping(program, cuts_attention=True)


def skip_before_planning(program: Program) -> Program:
    """The same but for attention, which the planner's tiles cut best at its whole length."""
    return _skipping(program, cuts_attention=False)


def _skipping(program: Program, *, cuts_attention: bool) -> Program:
    changed = {}
    for name, described in program.manifest.methods.items():
        if described.trains:
            method = program.methods[name]
            skip = functools.partial(skip_rows, cuts_attention=cuts_attention)
            training = skip(method.training, described.symbols, is_whole=True)
            evaluation = skip(method.evaluation, described.symbols, is_whole=False)
            if cuts_attention:
                training, evaluation = map(halve_causal_attention, (training, evaluation))
            if training is not method.training or evaluation is not method.evaluation:
                changed[name] = JointMethod(method.inputs, training, evaluation)
    methods = {**program.methods, **changed}
    return dataclasses.replace(program, methods=methods) if changed else program


@graph_pass(requires=[has_no_placeholders])
def skip_rows(graph: Graph, bounds: dims.Bounds, *, is_whole: bool, cuts_attention: bool) -> Graph:
    """Compute products, and the row-wise work around them, only for the rows that matter.

    Unless the graph `is_whole`, a result may be asked for alone, and is given no new input to
    need. The rounding of sums changes, and a NaN or an infinity in a row that is left out may not
    spread. It adds sizes that `bounds` lacks, which a later pass needs `prefix.with_lengths` for.
    """
    if any(least == 0 for least, _ in bounds.values()):
        return graph
    reads = [_inputs_of(*graph.results)] if is_whole else map(_inputs_of, graph.results)
    left_whole = long_causal_softmaxes(graph) if cuts_attention else set(_softmaxes(graph))
    search = _Search(graph, Sources(graph, frozenset.intersection(*reads)), bounds, left_whole)
    while (packed := search.attempt()) is None:
        pass
    return packed


class _Search:
    """Rewrites a graph again and again, each time without the choices that did not pay."""

    def __init__(
        self, graph: Graph, sources: Sources, bounds: dims.Bounds, left_whole: set[Value]
    ) -> None:
        self._graph, self._sources, self._facts = graph, sources, Facts(graph, sources)
        self._samples = Samples(bounds)
        self._names = (f"rows {number}" for number in itertools.count())
        self._refused: set[Rows] = set()
        self._left_whole = left_whole
        self._indices = functools.cache(self._new_indices)
        self._length = functools.cache(self._new_length)
        self._is_possible = functools.cache(self._lines_up)

    def attempt(self) -> Graph | None:
        graph, facts = self._graph, self._facts
        regions = Regions(graph, facts, self._sources, self._is_open)
        if not regions.mapped:
            return graph
        lengths = lengths_by_value(graph, facts, regions, self._length, self._left_whole)
        packer = Packer(facts, regions, self._indices, lengths)
        packed = packer.rewrite(graph)
        if len(_softmaxes(packed)) > len(_softmaxes(graph)):  # something else reads one whole
            self._left_whole.update(lengths)
            return None
        work: Counter[Rows] = Counter()
        for value, rows in (regions.mapped | regions.summed).items():
            work[rows] += _cost(value)
        moves = Counter(dict.fromkeys(work, _INDICES))
        for value in filter(packer.moves.__contains__, packed):
            moves[packer.moves[value]] += _MOVE + _cost(value)
        total = sum(map(_cost, graph))
        poor = {x for x in work if not _pays(self._indices(x).share, work[x], moves[x], total)}
        self._refused |= poor
        return None if poor else packed

    def _is_open(self, rows: Rows) -> bool:
        return rows not in self._refused and self._is_possible(rows)

    def _lines_up(self, rows: Rows) -> bool:
        """Whether there is always a row, and each mask can be written out for the rows."""
        has_rows = dims.is_static(rows.count) or (self._samples.greatest(-rows.count) or 0) < 0
        return has_rows and len(self._flags(rows)) == len(rows.cover)

    def _flags(self, rows: Rows) -> list[Value]:
        found = (spread(mask, (rows.count,)) for mask in self._sources.in_order(rows.cover))
        return [flags for flags in found if flags is not None]

    def _new_indices(self, rows: Rows) -> Indices:
        return indices_of(self._flags(rows), rows.count, next(self._names))

    def _new_length(self, rows: Rows, whole: dims.Dim) -> Length:
        return length_of(rows, self._indices(rows), whole, next(self._names))


def _softmaxes(graph: Graph) -> list[Value]:
    return [value for value in graph if value.op is prims.SOFTMAX]


def _pays(share: float | None, work: int, moves: int, total: int) -> bool:
    if share is not None:
        return moves < (1 - share) * work
    return moves < _EXPECTED * work and moves < _RISK * total


def _cost(value: Value) -> int:
    if value.op is prims.MATMUL:
        depth = value.inputs[0].shape[-2 if value["transpose_a"] else -1]
        return entries_of(value) * (dims.example_of(depth) + _ENTRY)
    return 0 if value.op is prims.RESHAPE or not value.inputs else _ENTRY * entries_of(value)


def _inputs_of(*results: Value) -> frozenset[str]:
    return frozenset(x["name"] for x in walk(results) if x.op is prims.INPUT)
