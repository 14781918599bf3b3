"""A frozen matrix that is held in fewer than 32 bits an entry, and its meaning in NumPy."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from trainmod.arrays import Array
from trainmod.ir.primitive import FLOAT

# The most entries that are expanded at a time. A matrix of up to twice as many is one tile.
TILE = 1 << 20
# How many neighbouring columns a rotation mixes.
ROTATED = 32

# NormalFloat4 (Dettmers et al., 2023): quantiles of a normal distribution, scaled to [-1, 1].
# ONNX Runtime's MatMulBnb4 has these very numbers built in.
NORMAL_LEVELS = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    FLOAT,
)


@dataclass(frozen=True, eq=False)
class Block:
    """The arrays of one rectangle of a matrix. Each is a constant of the file."""

    rows: range
    columns: range
    # int8, float16, or uint8 with two codes in each byte, the first in the high half.
    codes: Array
    # One for each row and group of columns, if the matrix has them.
    scales: Array | None = None
    offsets: Array | None = None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StoredMatrix:
    """An entry is `level * scale + offset`, where the level is the code unless `levels` is given.

    Attributes:
        blocks: They lie either one above the other, or side by side. Their columns may reach past
            the matrix's, to make whole groups.
        levels: What each of 16 codes stands for.
        row_scales: A scale for each row, in place of those for groups.
        by_columns: Whether the codes are laid out transposed, as integer products read them.
            Zeros may then follow each column.
        rotated: Whether the blocks hold the matrix times `hadamard()`, which is its own inverse.
            That spreads an activation's outliers, so products may round the activations too.
        approximate: Whether a product with its transpose may round the activations to 14 bits.
    """

    shape: tuple[int, int]
    blocks: tuple[Block, ...]
    levels: Array | None = None
    row_scales: Array | None = None
    by_columns: bool = False
    rotated: bool = False
    approximate: bool = False

    def __repr__(self) -> str:
        bits = 8 * self.blocks[0].codes.itemsize if self.levels is None else 4
        return f"<{self.shape[0]} x {self.shape[1]} in {bits} bits>"

    @property
    def width(self) -> int:
        """The number of columns, with the padding."""
        return self.blocks[-1].columns.stop

    @property
    def nbytes(self) -> int:
        arrays = [x for block in self.blocks for x in (block.codes, block.scales, block.offsets)]
        return sum(x.nbytes for x in (*arrays, self.row_scales) if x is not None)

    def tiles(self, rows: range) -> Iterator[tuple[Block, range]]:
        """Each block that has some of `rows`, with as many of them as to expand at a time."""
        # The rows of a transposed tile would compete for the cache if a power of two apart.
        least = 15 if self.by_columns else 1
        for block in self.blocks:
            held = range(max(rows.start, block.rows.start), min(rows.stop, block.rows.stop))
            for tile in cut(held, across=len(block.columns), least=least):
                yield block, tile

    def values(self, start: int = 0, count: int | None = None) -> Array:
        """These rows, or all, as a new float32 array."""
        rows = range(start, self.shape[0] if count is None else start + count)
        result = np.empty((len(rows), self.width), FLOAT)
        for block, tile in self.tiles(rows):
            place = result[tile.start - start : tile.stop - start]
            place[:, block.columns.start : block.columns.stop] = self._decoded(block, tile)
        return np.ascontiguousarray(result[:, : self.shape[1]])

    def _decoded(self, block: Block, rows: range) -> Array:
        within = slice(rows.start - block.rows.start, rows.stop - block.rows.start)
        codes = block.codes.T[within] if self.by_columns else block.codes[within]
        if self.levels is None:
            values = codes.astype(FLOAT, order="C")
        else:
            byte = np.arange(256)
            values = self.levels[np.stack([byte >> 4, byte & 15], 1)].take(codes, 0)
        if block.scales is not None:
            values = values.reshape(len(rows), block.scales.shape[1], -1)
            values *= block.scales[within, :, None]
            if block.offsets is not None:
                values += block.offsets[within, :, None]
        if self.row_scales is not None:
            values *= self.row_scales[rows.start : rows.stop, None]
        if self.rotated:
            values = values.reshape(-1, ROTATED) @ hadamard()
        return values.reshape(len(rows), -1)


def cut(whole: range, *, across: int, least: int = 1) -> list[range]:
    """The rows or columns `whole`, each of `across` entries, in runs that make a tile each.

    A run is `least` times a power of two long, apart from the last.
    """
    if len(whole) * across <= 2 * TILE:
        return [whole] if whole else []
    length = least << max((TILE // (across * least)).bit_length() - 1, 0)
    return [whole[start : start + length] for start in range(0, len(whole), length)]


@functools.cache
def hadamard() -> Array:
    """The symmetric, orthogonal matrix that rotates `ROTATED` neighbouring columns."""
    signs = np.ones((1, 1))
    while len(signs) < ROTATED:
        signs = np.block([[signs, signs], [signs, -signs]])
    return (signs / np.sqrt(ROTATED)).astype(FLOAT)
