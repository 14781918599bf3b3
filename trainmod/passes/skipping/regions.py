"""Which values are computed on which rows: the products, and the row-wise work around them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator

from trainmod.ir import dims
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import Value
from trainmod.passes.skipping.facts import Facts, parallel_axes
from trainmod.passes.skipping.masks import Cover
from trainmod.passes.skipping.rows import (
    Rows,
    entries_of,
    is_sum_of_rows,
    leading_axes,
    row_covers,
)
from trainmod.passes.skipping.sources import Sources


class Regions:
    """The rows that each value is worked out from, for those that need not have all.

    Attributes:
        mapped: The values that are computed for some of their rows.
        summed: The sums over rows, such as a weight's gradient, whose other terms are zero.
    """

    def __init__(
        self, graph: Graph, facts: Facts, sources: Sources, is_open: Callable[[Rows], bool]
    ) -> None:
        """Only the choices of rows for which `is_open` holds are used."""
        self._facts, self._sources, self._is_open = facts, sources, is_open
        self.mapped: dict[Value, Rows] = {}
        self.summed: dict[Value, Rows] = {}
        self._readers: defaultdict[Value, list[Value]] = defaultdict(list)
        for value in graph:
            for x in value.inputs:
                self._readers[x].append(value)
        choices = {x: found for x in graph if (found := list(self._choices(x)))}
        self._with_keys = [
            rows
            for rows in dict.fromkeys(rows for found in choices.values() for rows in found)
            if any(flags in sources.keys for flags, _ in rows.cover)
        ]
        for value, found in choices.items():
            if rows := self._best(found):
                self.mapped[value] = rows
        for value in sorted(self.mapped, key=lambda x: len(self.mapped[x].cover)):
            self._grow(value, self.mapped[value])
        for value in graph:
            if value not in self.mapped and (rows := self._terms(value)):
                self.summed[value] = rows

    def _choices(self, value: Value) -> Iterator[Rows]:
        """The rows that would do, if `value` is costly enough to start a region."""
        is_product = value.op is prims.MATMUL and value.rank == 2
        lead = value.rank - 1
        if (is_product or value.op is prims.LOG_SOFTMAX) and value not in self._sources.plain:
            for cover in self._covers(value, lead) if lead else ():
                yield Rows(dims.numel(value.shape[:lead]), cover)

    def _covers(self, value: Value, lead: int) -> list[Cover]:
        entries = self._facts.needed[value] + self._facts.nonzero[value]
        return row_covers(entries, value.shape, lead)

    def _best(self, choices: list[Rows]) -> Rows | None:
        return next(filter(self._is_open, map(self._widened, choices)), None)

    def _widened(self, rows: Rows) -> Rows:
        """The keys are nearly all of a layer's rows, so their products share the rest's choice."""
        if rows not in self._with_keys:
            return rows
        wider = [x for x in self._with_keys if x.count == rows.count and x.cover >= rows.cover]
        return max(wider, key=lambda x: len(x.cover))

    def _grow(self, seed: Value, rows: Rows) -> None:
        """Add what reads the region, and what it reads unless that would take more moves."""
        pending = [seed]
        while pending:
            value = pending.pop()
            operands = [x for x in value.inputs if self._has_one_large_operand(x)]
            for x in (*self._readers[value], *operands):
                if x not in self.mapped and self._fits(x, rows):
                    self.mapped[x] = rows
                    pending.append(x)

    def _has_one_large_operand(self, value: Value) -> bool:
        large = {x for x in value.inputs if 2 * entries_of(x) > entries_of(value)}
        return len(large - self.mapped.keys()) <= 1

    def _fits(self, value: Value, rows: Rows) -> bool:
        lead = leading_axes(value.shape, rows.count)
        sources = self._sources
        if lead is None or value in sources.plain or value in sources.biased:
            return False
        has_cover = any(cover <= rows.cover for cover in self._covers(value, lead))
        return has_cover and _is_row_wise(value, lead, rows.count)

    def _terms(self, value: Value) -> Rows | None:
        """The rows that hold all the terms of `value` that are not zero."""
        match value:
            case Value(prims.SUM, [x]) if x in self.mapped:
                rows = self.mapped[x]
                lead = leading_axes(x.shape, rows.count)
                assert lead is not None
                return rows if is_sum_of_rows(value, lead) and self._is_zero_outside(x) else None
            case Value(prims.MATMUL, inputs, {"transpose_a": True, "transpose_b": False}):
                if value.rank == 2:
                    for x in inputs:
                        is_by_rows = x in self.mapped and self.mapped[x].count == x.shape[0]
                        if is_by_rows and self._is_zero_outside(x):
                            return self.mapped[x]
        return None

    def _is_zero_outside(self, value: Value) -> bool:
        """Whether a mapped value is zero in the rows that are left out."""
        rows = self.mapped[value]
        lead = leading_axes(value.shape, rows.count)
        assert lead is not None
        covers = row_covers(self._facts.nonzero[value], value.shape, lead)
        return any(cover <= rows.cover for cover in covers)


def _is_row_wise(value: Value, lead: int, count: dims.Dim) -> bool:
    """Whether each row of `value` is computed from the same row of its operands."""
    if value.op is prims.RESHAPE:
        return leading_axes(value.inputs[0].shape, count) is not None
    if value.op in prims.ELEMENTWISE or value.op is prims.EXPAND:
        leading = (x.shape[: max(lead - value.rank + x.rank, 0)] for x in value.inputs)
        return any(dims.numel(shape) != 1 for shape in leading)
    if value.op is prims.MATMUL:
        return False
    own = tuple(range(lead))
    return bool(value.inputs) and all(
        parallel_axes(value, position)[:lead] == own for position in range(len(value.inputs))
    )
