"""Laying a matrix's codes and scales out as the products and lookups read them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from trainmod.arrays import Array
from trainmod.ir.primitive import FLOAT
from trainmod.ir.stored import Block, StoredMatrix, cut

# Runs of codes that start a multiple of this many bytes apart compete for a few sets of a
# processor's cache. A gap after each run takes a third off the time of a product with one row.
_ALIASED, _GAP = 4096, 192


@dataclass(frozen=True, kw_only=True)
class Encoding:
    """A matrix whose entries are `level * scale + offset`, before it is laid out.

    Attributes:
        codes: One for each entry: int8 or float16, or uint8 indices into `levels`.
        scales: One for each row and `group` columns. The last group may be short.
        columns: How many the matrix has, if `codes` has more.
        transposed: Whether the tensor that it stands for is this matrix's transpose.
    """

    codes: Array
    scales: Array
    group: int
    offsets: Array | None = None
    levels: Array | None = None
    columns: int | None = None
    rotated: bool = False
    transposed: bool = False


@dataclass(frozen=True)
class Uses:
    """How the graphs read a matrix."""

    multiplied: bool
    looked_up: bool


def lay_out(encoding: Encoding, uses: Uses) -> StoredMatrix:
    codes, levels, scales = encoding.codes, encoding.levels, encoding.scales.astype(FLOAT)
    rows, groups = scales.shape
    shape = rows, encoding.columns or codes.shape[1]
    if levels is None and groups == 1 and encoding.offsets is None:
        by_columns = uses.multiplied and codes.dtype == np.int8
        laid_out = np.ascontiguousarray(codes.T if by_columns else codes)
        is_tiled = len(cut(range(rows), across=codes.shape[1])) > 1
        if by_columns and is_tiled and not encoding.rotated and rows % _ALIASED == 0:
            laid_out = np.pad(laid_out, [(0, 0), (0, _GAP)])
        return StoredMatrix(
            shape=shape,
            blocks=(Block(range(rows), range(codes.shape[1]), laid_out),),
            row_scales=scales.reshape(rows),
            by_columns=by_columns,
            rotated=encoding.rotated,
        )

    group, per_byte = encoding.group, 1 if levels is None else 2
    group += group % per_byte if groups == 1 else 0
    width = groups * group
    codes = np.pad(codes, [(0, 0), (0, width - codes.shape[1])], "edge")
    if levels is not None:
        codes = codes[:, ::2] << 4 | codes[:, 1::2]

    def block(down: range, along: range) -> Block:
        def part(array: Array, step: int) -> Array:
            return array[down.start : down.stop, along.start // step : along.stop // step].copy()

        offsets = encoding.offsets
        return Block(
            rows=down,
            columns=along,
            codes=part(codes, per_byte),
            scales=part(scales, group),
            offsets=None if offsets is None else part(offsets, group).astype(FLOAT),
        )

    # A block for each tile saves slicing at every use, but a lookup needs the table in one piece.
    if uses.looked_up:
        blocks = [block(range(rows), range(width))]
    elif rows >= width or groups == 1:
        blocks = [block(down, range(width)) for down in cut(range(rows), across=width)]
    else:
        runs = cut(range(width), across=rows, least=group)
        blocks = [block(range(rows), along) for along in runs]
    return StoredMatrix(shape=shape, blocks=tuple(blocks), levels=levels)
