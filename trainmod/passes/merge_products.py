"""One product for the frozen matrices that multiply one input, as query, key and value do.

It pays where one of them is narrow. Wide ones gain nothing, and trained ones lose, as each step
would join them anew. Only the rounding of the input's gradient changes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from trainmod.ir import ops
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.value import Value
from trainmod.passes.checked import graph_pass

# The most outputs of a narrow matrix, and the fewest inputs that make up for the copies.
_NARROW, _DEEP = 256, 256

# Products that read one input, or that are terms of one sum, by their matrices.
Group: TypeAlias = dict[Value, Value]


@graph_pass()
def merge_products(graph: Graph) -> Graph:
    """Stack such matrices, if the stack can serve all their uses, both forward and backward.

    `graph` must join every graph that shares the matrices, so that none is stored twice. The
    result must be simplified.
    """
    readers: defaultdict[Value, list[Value]] = defaultdict(list)
    for value in graph:
        for x in value.inputs:
            readers[x].append(value)
    for x in graph.results:
        readers[x].append(x)
    # For each product to merge: the stack, and the products that it merges with, in its order.
    merged: dict[Value, tuple[Value, list[Value]]] = {}
    for matrices, groups in _groups(graph, readers).items():
        is_worth_it = len(matrices) > 1 and min(x.shape[0] for x in matrices) <= _NARROW
        if is_worth_it and all(len(readers[x]) == len(groups) for x in matrices):
            array = np.concatenate([x["array"] for x in matrices])
            stack = Value(prims.CONSTANT, array=array, name=None, is_weight=True)
            for group in groups:
                products = [group[x] for x in matrices]
                merged |= dict.fromkeys(products, (stack, products))
    lefts: dict[Value, Value] = {}

    def rule(new: Value, old: Value) -> Value | None:
        if old not in merged:
            return None
        stack, products = merged[old]
        left = ops.transpose(new.inputs[0], (1, 0)) if old["transpose_a"] else new.inputs[0]
        if old["transpose_b"]:
            start = sum(x.shape[1] for x in products[: products.index(old)])
            return ops.slice_(ops.matmul(left, stack, transpose_b=True), 1, start, old.shape[1])
        lefts[old] = left
        if not all(x in lefts for x in products):  # the last term stands for them all
            return ops.full(old.shape, 0)
        return ops.matmul(ops.concat([lefts[x] for x in products], 1), stack)

    return graph.rewrite(rule) if merged else graph


def _groups(
    values: Iterable[Value], readers: Mapping[Value, Sequence[Value]]
) -> dict[tuple[Value, ...], list[Group]]:
    """The groups of products, by the matrices that they use."""
    groups: defaultdict[Hashable, Group] = defaultdict(dict)
    turns: dict[Value, int] = {}
    for value in values:
        match value:
            case Value(prims.MATMUL, [x, Value(prims.CONSTANT, shape=(_, depth)) as matrix]):
                if depth >= _DEEP:
                    turns.setdefault(matrix, len(turns))
                    if value["transpose_b"]:
                        groups[x, value["transpose_a"]][matrix] = value
                    else:
                        groups[_total(value, readers), value.shape][matrix] = value
    by_matrices = defaultdict(list)
    for group in groups.values():
        by_matrices[tuple(sorted(group, key=turns.__getitem__))].append(group)
    return by_matrices


def _total(term: Value, readers: Mapping[Value, Sequence[Value]]) -> Value:
    """The last of the sums that `term` goes into, with nothing else reading any on the way."""
    while len(readers[term]) == 1:
        (reader,) = readers[term]
        is_added = reader.op is prims.ADD and reader.shape == term.shape
        if reader is term or not (is_added or reader.op is prims.RESHAPE):
            break
        term = reader
    return term
