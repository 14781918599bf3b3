"""Making ONNX Runtime keep a graph's order where only its default order can be had.

Only its Python API can ask for the file's order. By default it goes depth first from the nodes that
nothing reads, starting with the last, and into the latest of a node's inputs first. That would
compute every block again before the backward pass began.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from trainmod.backends.onnxruntime.format import edit
from trainmod.backends.onnxruntime.lower.builder import Names

# Among this many nodes in a row, the runtime may choose the order.
_WINDOW = 8


def pins(nodes: Sequence[onnx.NodeProto], names: Names) -> list[onnx.NodeProto]:
    """Nodes to put after `nodes`, which nothing reads. The search starts from each in turn.

    The optimisers must be off, or they would fold these away.
    """
    first_readers = [len(nodes)] * len(nodes)
    for reader, sources in reversed([*enumerate(_sources(nodes))]):
        for source in sources:
            first_readers[source] = reader
    pinned, start = [], 0
    while start < len(nodes):
        # The last node of the window that all those before it lead to.
        end = reach = start
        for position in range(start, min(start + _WINDOW, len(nodes))):
            if reach <= position:
                end = position
            reach = max(reach, first_readers[position])
        pinned.append(nodes[end].output[0])
        start = end + 1
    return [edit.node("Size", [name], names.fresh()) for name in reversed(pinned)]


def default_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """The order that the runtime runs `nodes` in."""
    sources = _sources(nodes)
    read = {source for each in sources for source in each}
    pending = [(position, False) for position in range(len(nodes)) if position not in read]
    entered, order = set(), []
    while pending:
        position, is_ready = pending.pop()
        if is_ready:
            order.append(nodes[position])
        elif position not in entered:
            entered.add(position)
            pending += [(position, True), *((source, False) for source in sources[position])]
    return order


def _sources(nodes: Sequence[onnx.NodeProto]) -> list[list[int]]:
    """For each node, the positions of those that it reads from, in order."""
    writers = {name: position for position, node in enumerate(nodes) for name in node.output}
    return [sorted({writers[x] for x in edit.reads(node) if x in writers}) for node in nodes]
