"""Write each use of a stored matrix out in ordinary primitives, for a lowering.

Each use expands the matrix for itself, and a product does so a tile at a time. No pass that merges
equal values or folds constants may follow this one.
"""

from __future__ import annotations

import functools
import itertools
import operator
from dataclasses import dataclass

import numpy as np

from trainmod.arrays import Array
from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph, walk
from trainmod.ir.stored import ROTATED, Block, StoredMatrix, hadamard
from trainmod.ir.value import FLOAT, INT, Value
from trainmod.passes.checked import graph_pass


@dataclass(frozen=True)
class Tile:
    """Some rows of a block, as values."""

    matrix: StoredMatrix
    codes: Value
    scales: Value | None
    offsets: Value | None


class Expander:
    """What a use becomes on any runtime. A lowering overrides what its runtime does better."""

    def __init__(self) -> None:
        self._rotations: dict[Value, Value] = {}

    def after(self, codes: Value, earlier: Value) -> Value:
        """`codes`, in a form that the runtime cannot expand before it has computed `earlier`."""
        return codes

    def look_up(self, levels: Array, codes: Value) -> Value:
        """The two levels that each byte of `codes` stands for, in any shape."""
        return ops.take(level_table(levels), ops.cast(codes, INT), 0)

    def multiply_tile(
        self, x: Value, matrix: StoredMatrix, block: Block, rows: range, *, transposed: bool
    ) -> Value:
        """`x` times these rows of `block`, or their transpose, with no row scales or rotation."""
        floats = self._floats(self.tile(matrix, block, rows, after=x))
        return ops.matmul(x, floats, transpose_b=transposed != matrix.by_columns)

    def multiply(self, x: Value, matrix: StoredMatrix, rows: range, *, transposed: bool) -> Value:
        """`x` times these rows of `matrix`, or their transpose, with no padding or rotation."""
        scales = row_scales(matrix, rows)
        if scales is not None and not transposed:
            x = x * scales
        terms = []
        for block, tile in matrix.tiles(rows):
            down, along = range(tile.start - rows.start, tile.stop - rows.start), block.columns
            inner, outer = (along, down) if transposed else (down, along)
            part = ops.slice_(x, 1, inner.start, len(inner))
            terms.append(
                (outer, self.multiply_tile(part, matrix, block, tile, transposed=transposed))
            )
        terms.sort(key=lambda term: term[0].start)
        sums = [
            functools.reduce(operator.add, (term for _, term in group))
            for _, group in itertools.groupby(terms, key=lambda term: term[0])
        ]
        y = ops.concat(sums, 1)
        return y * scales if scales is not None and transposed else y

    def product(self, x: Value, stored: Value, *, transposed: bool) -> Value:
        """`x` times `stored`, or its transpose."""
        matrix, rows = stored["matrix"], _rows(stored)
        if transposed:
            x = ops.pad_axis(x, 1, 0, matrix.width - matrix.shape[1])
            return self.multiply(self._rotated(x, matrix), matrix, rows, transposed=True)
        return self._finished(self.multiply(x, matrix, rows, transposed=False), matrix)

    def take(self, stored: Value, index: Value) -> Value:
        """The rows `index` of `stored`, whose matrix must be one block."""
        matrix, (block,) = stored["matrix"], stored["matrix"].blocks
        index = index + stored["start"] if stored["start"] else index

        def taken(array: Array | None, axis: int = 0) -> Value | None:
            return None if array is None else ops.take(ops.constant(array), index, axis)

        codes = ops.take(ops.constant(block.codes), index, int(matrix.by_columns))
        tile = Tile(matrix, codes, taken(block.scales), taken(block.offsets))
        return self._finished(self._scaled_rows(tile, taken(matrix.row_scales)), matrix)

    def whole(self, stored: Value, after: Value | None) -> Value:
        """All of `stored` as floats, for a use that is neither a product nor a lookup."""
        matrix, rows = stored["matrix"], _rows(stored)
        parts = []
        for block in matrix.blocks:
            if held := range(max(rows.start, block.rows.start), min(rows.stop, block.rows.stop)):
                tile = self.tile(matrix, block, held, after)
                parts.append(self._scaled_rows(tile, row_scales(matrix, held)))
        side_by_side = matrix.blocks[-1].columns.start > 0
        return self._finished(ops.concat(parts, int(side_by_side)), matrix)

    def tile(self, matrix: StoredMatrix, block: Block, rows: range, after: Value | None) -> Tile:
        """These rows of `block`, which are not to be read before `after` is computed."""
        start = rows.start - block.rows.start

        def part(array: Array | None) -> Value | None:
            if array is None:
                return None
            whole = ops.constant(array)
            if after is not None and rows != block.rows:
                whole = self.after(whole, after)
            return ops.slice_(whole, 0, start, len(rows))

        codes = ops.constant(block.codes)
        codes = codes if after is None else self.after(codes, after)
        codes = ops.slice_(codes, int(matrix.by_columns), start, len(rows))
        return Tile(matrix, codes, part(block.scales), part(block.offsets))

    def _floats(self, tile: Tile) -> Value:
        """The tile in the layout of its codes, with no row scales."""
        levels, (count, width) = tile.matrix.levels, tile.codes.shape
        if levels is None:
            values = ops.cast(tile.codes, FLOAT)
        else:
            values = self.look_up(levels, tile.codes)
            width *= 2
        if tile.scales is not None:
            groups = count * tile.scales.shape[1]
            values = ops.reshape(values, (groups, width // tile.scales.shape[1]))
            values = values * ops.reshape(tile.scales, (groups, 1))
            if tile.offsets is not None:
                values = values + ops.reshape(tile.offsets, (groups, 1))
        return ops.reshape(values, (count, width))

    def _scaled_rows(self, tile: Tile, scales: Value | None) -> Value:
        values = self._floats(tile)
        values = ops.transpose(values, (1, 0)) if tile.matrix.by_columns else values
        return values if scales is None else values * ops.along(scales, 0, 2)

    def _finished(self, x: Value, matrix: StoredMatrix) -> Value:
        """`x`, whose columns are those of the blocks, in those of the matrix."""
        return ops.slice_(self._rotated(x, matrix), 1, 0, matrix.shape[1])

    def _rotated(self, x: Value, matrix: StoredMatrix) -> Value:
        if not matrix.rotated:
            return x
        if x not in self._rotations:
            runs = ops.reshape(x, (x.shape[0] * (x.shape[1] // ROTATED), ROTATED))
            self._rotations[x] = ops.reshape(ops.matmul(runs, ops.constant(hadamard())), x.shape)
        return self._rotations[x]


@graph_pass(removes=[prims.STORED])
def expand_stored(graph: Graph, expander: Expander) -> Graph:
    """Replace each use of a stored matrix by what `expander` makes of it."""
    if not any(value.op is prims.STORED for value in graph):
        return graph
    graph = graph.replace(sliced_rows)
    varying = graph.dependents(prims.INPUT, prims.STATE)
    # What is computed from stored matrices, and otherwise only from constants.
    lazy = graph.dependents(prims.STORED) - varying

    def anew(value: Value, after: Value | None) -> Value:
        made: dict[Value, Value] = {}
        for x in filter(lazy.__contains__, walk([value])):
            if x.op is prims.STORED:
                made[x] = expander.whole(x, after)
            else:
                made[x] = use(x.with_inputs([_operand(x, y, made) for y in x.inputs]), after)
        return made.get(value, value)

    def use(value: Value, after: Value | None) -> Value:
        match value:
            case Value(prims.MATMUL, [a, Value(prims.STORED) as b]) if 0 not in a.shape:
                a = _transposed(anew(a, after) if a in lazy else a, value["transpose_a"])
                return expander.product(a, b, transposed=value["transpose_b"])
            case Value(prims.MATMUL, [Value(prims.STORED) as a, b]) if 0 not in b.shape:
                b = _transposed(anew(b, after) if b in lazy else b, not value["transpose_b"])
                return _transposed(expander.product(b, a, transposed=not value["transpose_a"]))
            case Value(prims.TAKE, [Value(prims.STORED) as table, index], {"axis": 0}):
                if len(table["matrix"].blocks) == 1 and index not in lazy:
                    return expander.take(table, index)
        return value.with_inputs([anew(x, after) if x in lazy else x for x in value.inputs])

    turns = {value: turn for turn, value in enumerate(graph)}

    def rule(new: Value, old: Value) -> Value | None:
        if old in lazy or lazy.isdisjoint(old.inputs):
            return None
        operands = [pair for pair in zip(old.inputs, new.inputs, strict=True) if pair[0] in varying]
        _, latest = max(operands, key=lambda pair: turns[pair[0]])
        return use(new, latest)

    graph = graph.rewrite(rule)
    return Graph.of([anew(x, None) if x in lazy else x for x in graph.results], graph)


def sliced_rows(value: Value) -> Value | None:
    """`value` as a leaf, if it is a fixed range of a stored matrix's rows."""
    match value:
        case Value(prims.SLICE, [Value(prims.STORED) as x], {"axis": 0, "step": 1}):
            start, count = x["start"] + value["start"], value["count"]
            if dims.is_static(start, count) and count > 0:
                return Value(prims.STORED, matrix=x["matrix"], start=start, count=count)
    return None


def row_scales(matrix: StoredMatrix, rows: range) -> Value | None:
    """The scales of these rows as a vector, if the matrix has one for each row."""
    if matrix.row_scales is None:
        return None
    return ops.slice_(ops.constant(matrix.row_scales), 0, rows.start, len(rows))


def level_table(levels: Array) -> Value:
    """A row for each byte, of the two `levels` that it stands for."""
    return ops.constant(_pairs(levels.tobytes()))


def _operand(user: Value, x: Value, made: dict[Value, Value]) -> Value:
    """What `user` reads in place of `x`. A product or a lookup reads a matrix as it is stored."""
    reads_as_stored = x.op is prims.STORED and user.op in (prims.MATMUL, prims.TAKE)
    return x if reads_as_stored else made.get(x, x)


def _rows(stored: Value) -> range:
    return range(stored["start"], stored["start"] + stored["count"])


def _transposed(x: Value, swap: bool = True) -> Value:
    return ops.transpose(x, (1, 0)) if swap else x


@functools.cache
def _pairs(levels: bytes) -> Array:
    """Every matrix with these levels shares the array."""
    return np.array(list(itertools.product(np.frombuffer(levels, FLOAT), repeat=2)), FLOAT)
