"""The regions, written out: their rows are taken, worked on side by side, and put back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Set
from typing import NamedTuple

from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.dims import Shape
from trainmod.ir.graph import Graph
from trainmod.ir.value import Value
from trainmod.passes.skipping.facts import Facts
from trainmod.passes.skipping.regions import Regions
from trainmod.passes.skipping.rows import Indices, Rows, leading_axes
from trainmod.passes.skipping.shortening import Length, Shortener


class _View(NamedTuple):
    """A tensor whose rows are those of `base` at `places`."""

    base: Value
    places: Value
    # Whether the first row of `base` is zeros.
    starts_at_zero: bool = False


class Packer:
    """Rewrites a graph by its regions.

    Attributes:
        moves: Each copy of rows that this adds, and the choice that it is made for.
    """

    def __init__(
        self,
        facts: Facts,
        regions: Regions,
        indices: Callable[[Rows], Indices],
        lengths: Mapping[Value, Length],
    ) -> None:
        self._facts, self._regions, self._indices = facts, regions, indices
        self.moves: dict[Value, Rows] = {}
        self._whole: dict[Value, Value] = {}
        self._packed: dict[Hashable, Value] = {}
        self._views: dict[Value, _View] = {}
        self._take = functools.cache(ops.take)
        self._slice = functools.cache(ops.slice_)
        self._reshape = functools.cache(ops.reshape)
        self._shortener = Shortener(facts, lengths, self._is_given, self._start_of)

    def rewrite(self, graph: Graph) -> Graph:
        order: list[Value] = []
        for value in graph:
            if rows := self._regions.mapped.get(value):
                order.append(self._map(value, rows))
            elif rows := self._regions.summed.get(value):
                self._whole[value] = self._sum(value, rows)
            elif (view := self._moved_view(value)) is not None:
                self._views[value] = view
            else:
                self._whole[value] = value.with_inputs([*map(self._all_rows, value.inputs)])
            if value in self._whole:
                order.append(self._whole[value])
        return Graph.of(map(self._all_rows, graph.results), order)

    def _map(self, value: Value, rows: Rows) -> Value:
        packed = self._packed[value, rows] = self._on_rows(value, rows)
        indices = self._indices(rows)
        view = _View(packed, indices.places)
        if self._facts.nonzero[value]:  # its readers may count on its zeros
            view = _View(ops.pad_axis(packed, 0, 1, 0), indices.places_or_zero, starts_at_zero=True)
            self.moves[view.base] = rows
        self._views[value] = view
        return packed

    def _on_rows(self, value: Value, rows: Rows) -> Value:
        """What `value` does, done to these rows alone."""
        lead, attrs = _lead(value, rows), dict(value.attrs)
        shape = (*self._indices(rows).taken.shape, *value.shape[lead:])
        match value:
            case Value(prims.MATMUL, [a, b], {"transpose_a": is_flipped}):
                left = self._columns(a, rows) if is_flipped else self._rows(a, rows)
                return ops.matmul(left, self._all_rows(b), transpose_b=value["transpose_b"])
            case Value(prims.RESHAPE, [x]):
                return ops.reshape(self._rows(x, rows), shape)
            case Value(prims.EXPAND, [x]):
                return ops.expand(self._operand(x, value, rows), shape)
            case Value(prims.PAD, _, {"pads": pads}):
                attrs["pads"] = ((0, 0), *pads[lead:])
            case Value(prims.TRANSPOSE, _, {"perm": perm}):
                attrs["perm"] = (0, *(axis + 1 - lead for axis in perm[lead:]))
            case Value(_, _, {"axes": axes}):
                attrs["axes"] = tuple(axis + 1 - lead for axis in axes)
            case Value(_, _, {"axis": axis}):
                attrs["axis"] = axis + 1 - lead
        return Value(value.op, [self._operand(x, value, rows) for x in value.inputs], **attrs)

    def _sum(self, value: Value, rows: Rows) -> Value:
        operands = [self._rows(x, rows) for x in value.inputs]
        if value.op is prims.MATMUL:
            return value.with_inputs(operands)
        lead = _lead(value.inputs[0], rows)
        axes = [max(axis + 1 - lead, 0) for axis in value["axes"]]
        return ops.reshape(ops.reduce(prims.SUM, operands[0], axes), value.shape)

    def _operand(self, x: Value, reader: Value, rows: Rows) -> Value:
        """These rows of `x`, which may be broadcast along the leading axes of `reader`."""
        lead, shape = _lead(reader, rows), (1,) * (reader.rank - x.rank) + x.shape
        if shape[:lead] == reader.shape[:lead]:
            packed = self._rows(x, rows)
            return ops.reshape(packed, (packed.shape[0], *shape[lead:]))
        whole = self._all_rows(x)
        if dims.numel(shape[:lead]) == 1:
            return whole if x.rank <= reader.rank - lead else ops.reshape(whole, shape[lead:])
        return self._repeated(whole, shape, reader.shape[:lead], rows)

    def _repeated(self, x: Value, shape: Shape, leading: Shape, rows: Rows) -> Value:
        count, lead = dims.numel(shape[: len(leading)]), len(leading)
        key = x, rows, shape, leading
        if key not in self._packed:
            places = ops.expand(ops.reshape(ops.arange(count), shape[:lead]), leading)
            view = _View(ops.reshape(x, (count, *shape[lead:])), ops.reshape(places, (-1,)))
            self._packed[key] = self._taken(view, rows)
        return self._packed[key]

    def _rows(self, x: Value, rows: Rows) -> Value:
        """These rows of `x`, as its first axis."""
        if (x, rows) not in self._packed:
            shape = (rows.count, *x.shape[_lead(x, rows) :])
            view, taken = self._views.get(x), self._indices(rows).taken
            if view is not None and leading_axes(view.places.shape, rows.count):
                packed = self._taken(view, rows)
            else:
                whole, index = self._source(x, _lead(x, rows) - 1, rows)
                packed = ops.take(ops.reshape(whole, (-1, *shape[1:])), index, 0)
                self.moves[packed] = rows
            self._packed[x, rows] = ops.reshape(packed, (*taken.shape, *shape[1:]))
        return self._packed[x, rows]

    def _columns(self, x: Value, rows: Rows) -> Value:
        """These columns of the matrix `x`, as rows."""
        key = x, rows, None
        if key not in self._packed:
            whole, index = self._source(x, 1, rows)
            self._packed[key] = ops.take(ops.transpose(whole, (1, 0)), index, 0)
            self.moves[self._packed[key]] = rows
        return self._packed[key]

    def _source(self, x: Value, axis: int, rows: Rows) -> tuple[Value, Value]:
        """As much of `x` as has these rows, whose last axis is `axis`, and their indices in it."""
        taken, length = self._indices(rows).taken, self._shortener.length_for(x, axis, rows)
        if length is None:
            return self._all_rows(x), taken
        start = self._shortener.start_of(x, frozenset([axis]), length)
        return start, self._take(length.places, taken, 0)

    def _is_given(self, x: Value) -> bool:
        return x in self._views or x in self._regions.summed or x in self._facts.plain

    def _start_of(self, x: Value, axes: Set[int], length: Length) -> Value:
        """The first entries of `x` along `axes`, copied from where it is computed."""
        view, positions = self._views.get(x), length.positions
        lead = 0 if view is None else leading_axes(x.shape, view.places.shape[0]) or 0

        def cut(y: Value) -> Value:
            # A slice is quicker on a last axis, but only a take orders this after `positions`.
            for turn, axis in enumerate(sorted(axes)):
                y = (
                    self._slice(y, axis, 0, *positions.shape)
                    if turn
                    else self._take(y, positions, axis)
                )
            return y

        if view is None or not axes or max(axes) >= lead:
            return cut(self._all_rows(x))
        grid = cut(self._reshape(view.places, x.shape[:lead]))
        start = ops.take(view.base, self._reshape(grid, (-1,)), 0)
        self.moves[start] = length.rows
        return ops.reshape(start, (*grid.shape, *x.shape[lead:]))

    def _taken(self, view: _View, rows: Rows) -> Value:
        packed = ops.take(view.base, self._take(view.places, self._indices(rows).taken, 0), 0)
        self.moves[packed] = rows
        return packed

    def _all_rows(self, x: Value) -> Value:
        if x not in self._whole:
            base, places, _ = self._views[x]
            whole = ops.take(base, places, 0)
            if rows := self._regions.mapped.get(x):
                self.moves[whole] = rows
            self._whole[x] = ops.reshape(whole, x.shape)
        return self._whole[x]

    def _moved_view(self, value: Value) -> _View | None:
        """`value` with no copy yet, if it only drops rows of a view or adds rows of zeros."""
        if value.op not in (prims.RESHAPE, prims.SLICE, prims.PAD):
            return None
        (x,) = value.inputs
        if x not in self._views:
            return None
        view = self._views[x]
        (count,) = view.places.shape
        lead = leading_axes(x.shape, count)
        assert lead is not None
        grid = ops.reshape(view.places, x.shape[:lead])
        match value:
            case Value(prims.RESHAPE) if leading_axes(value.shape, count):
                return view
            case Value(prims.SLICE, _, {"axis": axis}) if axis < lead:
                return view._replace(places=ops.reshape(value.with_inputs([grid]), (-1,)))
            case Value(prims.PAD, _, {"pads": pads, "value": 0}) if view.starts_at_zero:
                if all(pair == (0, 0) for pair in pads[lead:]):
                    return view._replace(places=ops.reshape(ops.pad(grid, pads[:lead]), (-1,)))
        return None


def _lead(x: Value, rows: Rows) -> int:
    lead = leading_axes(x.shape, rows.count)
    assert lead is not None
    return lead
