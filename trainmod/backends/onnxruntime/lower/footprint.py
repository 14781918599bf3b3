"""The private memory that ONNX Runtime takes. The figures were measured on 1.19 and 1.32."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import onnx

from trainmod.backends.onnxruntime.lower.arena import Arena
from trainmod.backends.onnxruntime.lower.tensor_sizes import Lowered, lower_with_sizes
from trainmod.io.blob import MAP_ABOVE, SMALL
from trainmod.planner import Job, MemoryModel, Usage, constants_of

# Importing the runtime and protobuf, and starting its threads.
_RUNTIME = 15_000_000
_SESSION = 1_000_000
# A node in a session, and in the loaded file that sessions are cut from.
_NODE_IN_SESSION = 3600
_NODE_IN_FILE = 500
# A kernel's own scratch shifts the tensors after it, so the arena is never quite as modelled.
_ARENA_MARGIN = 1.05
# The size of the arena's first region in a session's first run, and in later ones.
_FIRST_REGIONS = (1 << 20, 2 << 20)

_VIEWS = frozenset({"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity"})


def memory_model() -> MemoryModel:
    return MemoryModel(value_bytes=6000, shared=_shared, usage=_usage)


def _shared(jobs: Sequence[Job], has_budget: bool) -> int:
    sizes = [array.nbytes for array in constants_of(jobs)]
    copied = sum(sizes) if sum(sizes) <= MAP_ABOVE else sum(x for x in sizes if x <= SMALL)
    # Without a budget, a session copies and packs them too.
    return _RUNTIME + copied * (1 if has_budget else 3)


def _usage(job: Job) -> Usage:
    lowered = lower_with_sizes(job)
    # Each input and constant costs a session about what a node does.
    entries = len(lowered.types)
    loaded = entries * _NODE_IN_FILE + job.copies * (_SESSION + entries * _NODE_IN_SESSION)
    arena = max(_resident(lowered, Arena(first)) for first in _FIRST_REGIONS)
    return Usage(loaded, int(arena * _ARENA_MARGIN) + job.returned_bytes)


def _resident(lowered: Lowered, arena: Arena) -> int:
    """Run the nodes' allocations through `arena`. The results are written to arrays of ours."""
    owners: dict[str, str] = {}
    last_uses: dict[str, int] = {}
    for position, node in enumerate(lowered.nodes):
        for name in set(node.output) - lowered.results:
            if node.op_type not in _VIEWS:
                owners[name] = name
            elif node.input[0] in owners:
                owners[name] = owners[node.input[0]]
        last_uses |= {owners[x]: position for x in (*node.input, *node.output) if x in owners}
    freed = defaultdict(list)
    for name, position in last_uses.items():
        freed[position].append(name)

    addresses = {}
    for position, node in enumerate(lowered.nodes):
        for name in node.output:
            if owners.get(name) == name:
                addresses[name] = arena.allocate(lowered.nbytes(name))
        if scratch := _scratch(node, lowered):
            arena.free(arena.allocate(scratch))
        for name in freed.get(position, ()):
            arena.free(addresses.pop(name))
    return arena.resident


def _scratch(node: onnx.NodeProto, lowered: Lowered) -> int:
    """What a kernel takes for itself: a convolution may lay out the windows of one image."""
    if node.op_type != "Conv":
        return 0
    weight, result = lowered.types[node.input[1]], lowered.types[node.output[0]]
    return int(math.prod(weight.shape[1:]) * math.prod(result.shape[2:])) * result.dtype.itemsize
