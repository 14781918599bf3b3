"""Random numbers as a hash of the hidden state, so that every runtime draws the same ones."""

from __future__ import annotations

import numpy as np

from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.value import FLOAT, INT, Value
from trainmod.module.manifest import RANDOM_STATE

_WORD = 1 << 24
_COLUMNS = 256
_TERMS = 8
_LEVELS = 1024  # _TERMS * _LEVELS**2 < 2**24, so the products below are exact in float32


def state() -> Value:
    return Value(prims.STATE, name=RANDOM_STATE, shape=(4,), dtype=FLOAT)


def advanced_state() -> Value:
    """The state after a step. Its last two entries count steps, 24 bits in each."""
    counted = state() + ops.constant([0, 0, 1, 0], FLOAT)
    carry = ops.floor(ops.slice_(counted, 0, 2, 1) * (1 / _WORD))
    return counted + carry * ops.constant([0, 0, -_WORD, 1], FLOAT)


def uniform(key: int, shape: dims.Shape, coarse: bool) -> Value:
    """Draws from [0, 1), to be expanded by `expand`. Coarse ones are only good for coin flips."""
    return Value(prims.UNIFORM, [state()], shape=shape, key=key, coarse=coarse)


def expand(draw: Value) -> Value:
    """Compute a `uniform` in the other primitives."""
    count = dims.numel(draw.shape)
    if not draw["coarse"]:
        return ops.reshape(_words(draw, count) * (1 / _WORD), draw.shape)
    # Integer kernels are slow on every runtime. So only rows and columns are hashed, to a short
    # vector each, and an entry is their inner product modulo _LEVELS: a universal hash.
    rows = dims.ceil_div(count, _COLUMNS)
    fractions = _words(draw, (_COLUMNS + rows) * (_TERMS + 1)) * (1 / _WORD)
    fractions = ops.reshape(fractions, (_COLUMNS + rows, _TERMS + 1))
    vectors = ops.floor(ops.slice_(fractions, 1, 0, _TERMS) * _LEVELS)
    columns = ops.slice_(vectors, 0, 0, _COLUMNS) * (1 / _LEVELS)
    product = ops.matmul(ops.slice_(vectors, 0, _COLUMNS, rows), columns, transpose_b=True)
    # An offset within one level makes a flip's probability exact, not a multiple of 1 / _LEVELS.
    offset = ops.slice_(ops.slice_(fractions, 1, _TERMS, 1), 0, _COLUMNS, rows)
    offset = ops.floor(offset * (_WORD // _LEVELS)) * (1 / _WORD)
    flat = ops.reshape(product - ops.floor(product) + offset, (-1,))
    return ops.reshape(ops.slice_(flat, 0, 0, count), draw.shape)


def _words(draw: Value, count: dims.Dim) -> Value:
    """`count` hashes of 24 bits, as floats."""
    words = _mix(ops.cast(draw.inputs[0], INT) + ops.constant(np.arange(4) * _WORD, INT))
    step = _mix(ops.reduce(prims.SUM, words, [0]) & 0xFFFFFFFF)
    places = (ops.arange(count) * 0x61C88647 + draw["key"]) & 0xFFFFFFFF
    return ops.cast(ops.trunc_div(_mix(places ^ step), 256), FLOAT)


def _mix(x: Value) -> Value:
    """A bijection of 32-bit words. The multipliers are below 2**31, so int64 never overflows."""
    for multiplier in (0x21F0AAAD, 0x735A2D97):
        x = ((x ^ ops.trunc_div(x, 1 << 16)) * multiplier) & 0xFFFFFFFF
    return x ^ ops.trunc_div(x, 1 << 15)
