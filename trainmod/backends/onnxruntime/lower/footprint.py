"""The private memory that ONNX Runtime takes. The figures were measured on 1.19 and 1.32."""

from __future__ import annotations

from collections.abc import Sequence

from trainmod.backends.onnxruntime.lower.allocations import allocations
from trainmod.backends.onnxruntime.lower.arena import Arena
from trainmod.backends.onnxruntime.lower.tensor_sizes import lower_with_sizes
from trainmod.io.blob import MAP_ABOVE, SMALL
from trainmod.planner import Job, MemoryModel, Usage, constants_of

# Importing the runtime and protobuf, and starting its threads.
_RUNTIME = 15_000_000
# With the first region of its arena, which it never gives back.
_SESSION = 1_500_000
# A node in a session, and in the loaded file that sessions are cut from.
_NODE_IN_SESSION = 3600
_NODE_IN_FILE = 500
# A kernel's own scratch shifts the tensors after it, so the arena is never quite as modelled.
_ARENA_MARGIN = 1.05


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
    peak = 0
    # Whether a node writes over its input depends on which shapes the runtime can infer.
    for in_place in (True, False):
        arena, run = Arena(), allocations(lowered, in_place=in_place)
        arena.allocate(1)  # the inline constants
        for _ in ("the first run", "a later one"):
            arena.replay(run)
            peak = max(peak, arena.resident)
            arena.shrink()
    return Usage(loaded, int(peak * _ARENA_MARGIN) + job.returned_bytes)
