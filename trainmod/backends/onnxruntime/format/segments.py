"""Cutting a graph's nodes into segments, so that those which are alike can share a session.

A session takes about 4 KB a node, and most nodes of a deep model repeat those of the layer before.
Any cuts give the same results. They depend only on the nodes, so export and loading agree on them.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from trainmod.backends.onnxruntime.format import edit
from trainmod.backends.onnxruntime.format.proto import NodeProto
from trainmod.repeats import find_repeats


class Group(NamedTuple):
    """Runs of nodes that differ only in the tensors that they read and write.

    `inputs` and `outputs` hold columns: the tensor that each member has in one place. The inputs
    are one for each read from outside, in order, so they may repeat.
    """

    members: list[range]
    inputs: list[tuple[str, ...]]
    outputs: list[tuple[str, ...]]


def whole(nodes: Sequence[NodeProto], results: Iterable[str]) -> list[Group]:
    """All the nodes as one segment."""
    return _groups(nodes, [0, len(nodes)], results)


def split(nodes: Sequence[NodeProto], results: Iterable[str]) -> list[Group]:
    """The nodes in segments that are each a period of a repeat, or lie between two repeats."""
    widths, cuts = _widths(nodes), {0, len(nodes)}
    for start, stop, period in find_repeats(map(_kind, nodes)):
        # A segment holds all its inputs until it ends, so it should start where few are alive.
        first = min(range(start, start + period), key=widths.__getitem__)
        if first + 2 * period <= stop:
            cuts.update(range(first, stop + 1, period))
    return _groups(nodes, sorted(cuts), results)


def _kind(node: NodeProto) -> Hashable:
    attributes = b"".join(entry.SerializeToString() for entry in node.attribute)
    return node.domain, node.op_type, len(node.input), len(node.output), attributes


def _widths(nodes: Sequence[NodeProto]) -> list[int]:
    """How many computed tensors are alive before each node."""
    last_reads = {name: i for i, node in enumerate(nodes) for name in edit.reads(node)}
    changes = [0] * (len(nodes) + 1)
    for position, node in enumerate(nodes):
        for name in node.output:
            changes[position + 1] += 1
            changes[last_reads.get(name, position) + 1] -= 1
    return [*itertools.accumulate(changes)]


def _groups(nodes: Sequence[NodeProto], cuts: list[int], results: Iterable[str]) -> list[Group]:
    alike: dict[Hashable, list[range]] = defaultdict(list)
    reads: dict[range, list[str]] = {}
    for member in itertools.starmap(range, itertools.pairwise(cuts)):
        structure, reads[member] = _structure(nodes[member.start : member.stop])
        alike[structure].append(member)
    wanted = {*results, *itertools.chain.from_iterable(reads.values())}
    groups = []
    for members in alike.values():
        writes = ([x for i in member for x in nodes[i].output if x] for member in members)
        inputs = zip(*(reads[member] for member in members), strict=True)
        outputs = (column for column in zip(*writes, strict=True) if not wanted.isdisjoint(column))
        groups.append(Group(members, [*inputs], [*outputs]))
    return groups


def _structure(nodes: Sequence[NodeProto]) -> tuple[Hashable, list[str]]:
    """What `nodes` compute, with no names in it, and each read of a tensor from outside them."""
    numbers: dict[str, int] = {}
    structure, outside = [], []
    for node in nodes:
        reads = edit.reads(node)
        given = tuple(map(bool, (*node.input, *node.output)))
        structure.append((_kind(node), given, *map(numbers.get, reads)))
        outside += [name for name in reads if name not in numbers]
        for name in filter(None, node.output):
            numbers[name] = len(numbers)
    return tuple(structure), outside
