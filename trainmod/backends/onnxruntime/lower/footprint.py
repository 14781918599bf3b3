"""The private memory that ONNX Runtime takes. The figures were measured on 1.19 and 1.32."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from trainmod.backends.onnxruntime.lower.allocations import allocations, heap_scratch
from trainmod.backends.onnxruntime.lower.arena import Arena
from trainmod.backends.onnxruntime.lower.tensor_sizes import Lowered, lower_with_sizes
from trainmod.io.blob import MAP_ABOVE, SMALL
from trainmod.planner import Job, MemoryModel, Usage, constants_of

# Importing the runtime and protobuf, and starting its threads.
_RUNTIME = 15_000_000
# With the first region of its arena, which it never gives back.
_SESSION = 1_500_000
# A node in a session, and in the loaded file that sessions are cut from.
_NODE_IN_SESSION = 3600
_NODE_IN_FILE = 500
# Of two equal gaps the arena takes the lower, and where its regions lie is up to the system.
_ARENA_MARGIN = 1.05
_SMALLER_BATCHES = (1, 0.95, 0.9, 0.8)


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
    arena = max(_arena_sizes(lowered, is_dynamic=bool(job.bounds)))
    return Usage(loaded, int(arena * _ARENA_MARGIN) + heap_scratch(lowered) + job.returned_bytes)


def _arena_sizes(lowered: Lowered, *, is_dynamic: bool) -> Iterator[int]:
    """What the arena comes to. With dynamic sizes that is less certain, so there are several.

    The runtime works in place only where it can infer the shapes, and the tensors of a smaller
    batch may fit the arena's regions worse than those of the largest.
    """
    for in_place in (True, False) if is_dynamic else (True,):
        run = allocations(lowered, in_place=in_place)
        for scale in _SMALLER_BATCHES if is_dynamic else (1,):
            arena = Arena()
            arena.allocate(1)  # the inline constants
            arena.replay(run, scale)
            yield arena.resident
