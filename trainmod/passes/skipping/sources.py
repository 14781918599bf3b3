"""Where masks come from: conditions on the batch, attention's bias, slices and lookups."""

from __future__ import annotations

import functools
from collections.abc import Hashable

from trainmod.ir import dims, ops
from trainmod.ir import primitives as prims
from trainmod.ir.dims import Dim, Shape
from trainmod.ir.graph import Graph, walk
from trainmod.ir.primitive import with_size
from trainmod.ir.value import BOOL, FLOAT, INT, Value
from trainmod.passes.skipping.masks import Cover, Mask, laid, spread

# A key whose bias is this far below another's has no weight, whatever the scores.
_HIDDEN = 1e8
# How many operations back from a softmax to look for its bias.
_DEEPEST = 12
# From so many classes, a vector of labels is taken to be of tokens and not of examples.
_VOCABULARY = 2048
_HEAVY = (prims.STATE, prims.STORED, prims.MATMUL, prims.CONV)


class Sources:
    """Makes a graph's masks. Those that are computed alike get the same flags.

    Attributes:
        plain: What is computed from the batch and constants alone, with no product. Only such
            values make masks, so a mask never depends on the rows that it picks.
        biased: The scores that hold a bias, which must stay as it is in every row.
        keys: The flags of the keys that some query sees.
    """

    def __init__(self, graph: Graph, allowed: frozenset[str]) -> None:
        """Masks may be computed only from the inputs that are `allowed`."""
        heavy = graph.dependents(*_HEAVY)
        self.plain = {value for value in graph if value not in heavy}
        self.biased: set[Value] = set()
        self.keys: set[Value] = set()
        self._allowed = allowed
        self._has_vocabulary = any(
            x.op is prims.LOG_SOFTMAX and dims.example_of(x.shape[-1]) >= _VOCABULARY for x in graph
        )
        self._inputs: dict[Value, frozenset[Value]] = {}
        # What comes of a bias says which queries see no key, and hardly any are such.
        self._from_bias: set[Value] = set()
        for value in filter(self.plain.__contains__, graph):
            own = [value] if value.op is prims.INPUT else []
            self._inputs[value] = frozenset(own).union(*map(self._inputs.__getitem__, value.inputs))
            is_lowest = value.dtype == FLOAT and (value.scalar or 0) < -_HIDDEN
            if is_lowest or not self._from_bias.isdisjoint(value.inputs):
                self._from_bias.add(value)
        self._known: dict[Hashable, Value] = {}
        self._numbers: dict[Value, int] = {}
        self._shared = functools.cache(self._first_alike)
        self._flat = functools.cache(self._flattened)

    def in_order(self, cover: Cover) -> list[Mask]:
        """The masks in an order that is the same in every export."""
        return sorted(cover, key=lambda mask: (self._numbers[mask.flags], str(mask.digits)))

    def where(self, condition: Value, shape: Shape, *, is_true: bool) -> Cover | None:
        """Where `condition`, broadcast to `shape`, is true or false."""
        if not self._may_mask(condition) or condition in self._from_bias:
            return None
        count = dims.example_of(dims.numel(condition.shape))
        batches = (x.shape[0] for x in self._inputs[condition] if x.rank > 1)
        is_of_tokens = any(count > dims.example_of(size) for size in batches)
        # Every cross-entropy can ignore a label, but a batch rarely has an example to ignore.
        if not (is_of_tokens or (self._has_vocabulary and self._inputs[condition])):
            return None
        return self._cover(condition if is_true else ~condition, shape)

    def nonzero(self, x: Value) -> Cover | None:
        """Where `x` is not zero, if it is a mask that was cast to floats."""
        match x:
            case Value(prims.CAST, [whole]) if x.dtype == FLOAT and whole.dtype in (BOOL, INT):
                return self.where(whole, x.shape, is_true=True)
        return None

    def seen_keys(self, scores: Value) -> Cover | None:
        """The keys that a softmax of `scores` may give any weight, for any query or head."""
        bias = self._bias(scores, 0) if scores.rank > 1 else None
        if bias is None or bias.shape[-1:] != scores.shape[-1:]:
            return None
        bias = ops.with_rank(bias, scores.rank)
        seen = ~(bias < ops.reduce(prims.AMAX, bias, [-1]) - _HIDDEN)
        others = range(1 if scores.rank > 3 else scores.rank - 2, scores.rank - 1)
        cover = self._cover(ops.reduce(prims.SUM, ops.cast(seen, FLOAT), others) > 0, scores.shape)
        ((flags, _),) = cover
        if not is_from_batch(flags):
            return None
        self.keys.add(flags)
        return cover

    def run(self, shape: Shape, axis: int, start: Dim, count: Dim) -> Cover | None:
        """These entries of an axis other than the last, if they are at most half of it."""
        size = shape[axis]
        if axis == len(shape) - 1 or not _is_at_most_half(count, size):
            return None
        index = ops.along(ops.arange(size), axis, len(shape))
        return self._cover((index >= start) & (index < start + count), shape)

    def picked(self, shape: Shape, axis: int, index: Value) -> Cover | None:
        """The entries that `index`, which broadcasts like a gather's, picks, if they are few."""
        if axis == len(shape) - 1 or not self._may_mask(index):
            return None
        match index:
            case Value(prims.EXPAND, [x]):
                index = x
            case Value(prims.CHECK, [Value(prims.EXPAND, [x])]):
                index = index.with_inputs([x])
        if index.rank != len(shape):
            index = ops.along(index, axis, len(shape))
        if index.shape[-1] != 1 or not _is_at_most_half(index.shape[axis], shape[axis]):
            return None
        zeros = ops.full(with_size(index.shape, axis, shape[axis]), 0, INT)
        counts = ops.scatter(zeros, index, ops.full(index.shape, 1, INT), axis, add=True)
        return self._cover(counts > 0, shape)

    def below(self, shape: Shape, axis: int, index: Value, count: Dim) -> Cover | None:
        """Where the vector `index`, laid along `axis`, is less than `count`, if that is small."""
        if axis == len(shape) - 1 or not _is_at_most_half(count, shape[axis]):
            return None
        is_below = ops.along(index, axis, len(shape)) < count
        return self._cover(is_below, shape) if self._may_mask(index) else None

    def padded(self, cover: Cover, old: Shape, new: Shape, axis: int, start: Dim) -> Cover | None:
        """`cover`, on a tensor that has the other from `start` along `axis`."""
        masks: Cover = frozenset()
        for mask in self.in_order(cover):
            flags = spread(mask, old)
            if flags is None or flags.shape[axis] == 1:
                return None
            after = new[axis] - old[axis] - start
            flags = ops.pad_axis(ops.cast(flags, INT), axis, start, after)
            masks |= self._cover(flags, new)
        return masks

    def _may_mask(self, x: Value) -> bool:
        return x in self.plain and all(y["name"] in self._allowed for y in self._inputs[x])

    def _bias(self, x: Value, depth: int) -> Value | None:
        """What `x` would be if all in it but the masks were zero, or None for zero."""
        if x in self.plain:
            return x if self._may_mask(x) else None
        if depth > _DEEPEST:
            return None
        bias = None
        match x:
            case Value(prims.ADD, inputs):
                a, b = (self._bias(y, depth + 1) for y in inputs)
                bias = b if a is None else a if b is None else a + b
            case Value(prims.WHERE, [condition, *branches]) if self._may_mask(condition):
                a, b = (self._bias(y, depth + 1) for y in branches)
                bias = ops.where(condition, 0.0 if a is None else a, 0.0 if b is None else b)
            case Value(prims.MUL | prims.DIV, [y, Value(scalar=float()) as factor]):
                if (inner := self._bias(y, depth + 1)) is not None:
                    bias = x.with_inputs([inner, factor])
            case Value(prims.RESHAPE, [y]) if y.shape[-2:] == x.shape[-2:] and y.rank > 1:
                if (inner := self._bias(y, depth + 1)) is not None:
                    last = ops.with_rank(inner, y.rank).shape[-2:]
                    inner = ops.expand(inner, (*y.shape[:-2], *last))
                    bias = ops.reshape(inner, (*x.shape[:-2], *last))
        if bias is not None:
            self.biased.add(x)
        return bias

    def _cover(self, condition: Value, shape: Shape) -> Cover:
        flags = self._flat(self._shared(ops.cast(condition, BOOL)))
        self._numbers.setdefault(flags, len(self._numbers))
        return frozenset([laid(flags, condition.shape, shape)])

    def _flattened(self, x: Value) -> Value:
        """`x` as a vector, in one form whether it was reshaped before a comparison or after."""
        count = dims.numel(x.shape)
        match x:
            case Value(prims.RESHAPE, [y]) | Value(prims.NOT, [Value(prims.NOT, [y])]):
                return self._flat(y)
            case Value(prims.CAST, [Value(prims.CAST, [y])]) if y.dtype == x.dtype == BOOL:
                return self._flat(y)
            case Value(op, inputs) if op in prims.COMPARISONS or op in (prims.NOT, prims.CAST):
                if all(dims.numel(y.shape) in (1, count) for y in inputs):
                    return self._shared(x.with_inputs([*map(self._flat, inputs)]))
        return self._shared(ops.reshape(x, (count,)))

    def _first_alike(self, x: Value) -> Value:
        """The first value seen that is computed as `x` is."""
        if x in self.plain and x.scalar is None:
            key: Hashable = x.op, x.inputs, *x.attrs.items()
            return x if x.op is prims.CONSTANT else self._known.setdefault(key, x)
        if x.op is prims.CONSTANT:
            return self._known.setdefault((x.shape, x.dtype, x["array"].tobytes()), x)
        x = x.with_inputs([*map(self._shared, x.inputs)])
        return self._known.setdefault((x.op, x.inputs, *x.attrs.items()), x)


def _is_at_most_half(part: Dim, whole: Dim) -> bool:
    return 2 * dims.example_of(part) <= dims.example_of(whole)


def is_from_batch(x: Value) -> bool:
    return any(value.op is prims.INPUT for value in walk([x]))
