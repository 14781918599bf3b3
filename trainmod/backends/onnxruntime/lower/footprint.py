"""The private memory that ONNX Runtime takes. The figures were measured on 1.19 and 1.32."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import onnx

from trainmod.backends.onnxruntime import shared_arena
from trainmod.backends.onnxruntime.chain import PLANNED_THREADS, THREAD_BYTES
from trainmod.backends.onnxruntime.format import edit, segments, training_api
from trainmod.backends.onnxruntime.format.views import fold_views
from trainmod.backends.onnxruntime.lower import order
from trainmod.backends.onnxruntime.lower.allocations import (
    allocations,
    heap_scratch,
    parked_tensors,
)
from trainmod.backends.onnxruntime.lower.arena import TABLE_SHARE, Arena
from trainmod.backends.onnxruntime.lower.tensor_sizes import Lowered, lower_with_sizes
from trainmod.io.blob import MAP_ABOVE, SMALL, bulk
from trainmod.ir.primitive import INT, TensorType
from trainmod.planner import Job, MemoryModel, Usage, constants_of

# Importing the runtime and protobuf, and what a first session sets up.
_RUNTIME = 18_000_000
# In a session.
_SESSION = 200_000
_SUBGRAPH = 50_000
_NODE = 2200
_TENSOR = 1200
_ATTRIBUTE = 600
# The operators whose attributes the runtime fills in with their defaults.
_ATTRIBUTES = {"Gemm": 4, "FusedMatMul": 5, "MatMulBnb4": 6, "Reshape": 1, "Cast": 2}
# What a client's session has besides: its threads, and the first region of its own arena.
_CLIENT_SESSION = 1_300_000
# Shares of a session: what it takes from the runtime's own format, and the copies it is made from.
_IN_OWN_FORMAT = 0.8
_WHILE_OPENING = 0.6
# A segment's binding, and each tensor in it.
_LINK = 3000
_BOUND = 700
# In the module that sessions are opened from, and while it cuts a graph into segments.
_NODE_IN_FILE = 100
_NODE_WHILE_CUTTING = 2000
_CONSTANT = 1000
_GRAPH_COPIES = 6
# A small buffer that a kernel takes for itself changes which gaps the later tensors go to. That
# moves the end of the shared arena by up to 2%, and that of a session's own by up to 22%.
_SHARED_MARGIN = 1.05
_CLIENT_MARGIN = 1.25
_SMALLER_BATCHES = (1, 0.95, 0.9, 0.8)


def memory_model() -> MemoryModel:
    return MemoryModel(
        value_bytes=5000, repeated_bytes=600, shared=_shared, usage=_usage, unloads=True
    )


def folder_model() -> MemoryModel:
    return dataclasses.replace(memory_model(), shared=_shared_by_folder)


def standalone_model() -> MemoryModel:
    """The model for a client that has only the options of the C API, and graphs with `pins`."""
    return MemoryModel(value_bytes=7000, shared=_shared, usage=_client_usage)


def _shared(jobs: Sequence[Job], has_budget: bool) -> int:
    arrays = constants_of(jobs)
    is_mapped = sum(map(bulk, arrays)) > MAP_ABOVE
    copied = sum(array.nbytes for array in arrays if not is_mapped or bulk(array) <= SMALL)
    # Without a budget, a session copies and packs them too.
    return _RUNTIME + copied * (1 if has_budget else 3)


def _shared_by_folder(jobs: Sequence[Job], has_budget: bool) -> int:
    """The constants that are not in the checkpoint are in the graphs, and in each copy of those."""
    arrays = {str(number): array for number, array in enumerate(constants_of(jobs))}
    inline = arrays.keys() - training_api.checkpointed(arrays).keys()
    return _shared(jobs, has_budget) + _GRAPH_COPIES * sum(arrays[name].nbytes for name in inline)


def _usage(job: Job) -> Usage:
    lowered = lower_with_sizes(job, in_order=job.trains)
    count = len([*edit.all_nodes(lowered.nodes)])
    in_file = count * _NODE_IN_FILE + len(lowered.names.constants) * _CONSTANT
    nodes, _ = fold_views(lowered.nodes, lowered.names.constants, lowered.results)
    lowered = lowered._replace(nodes=nodes)
    groups = (segments.split if job.is_of_training else segments.whole)(nodes, lowered.results)
    sessions = [_session_bytes(nodes[x.members[0].start : x.members[0].stop]) for x in groups]
    loaded = int(sum(sessions) * (_IN_OWN_FORMAT if job.trains else 1))
    loaded += sum(map(_links_bytes, groups)) + len(groups) * (PLANNED_THREADS - 1) * THREAD_BYTES
    arena = _running_bytes(job, lowered, groups, is_client=False) + job.returned_bytes
    # No graph runs while a session is opened.
    running = max(
        _with_table(arena), count * _NODE_WHILE_CUTTING, int(max(sessions) * _WHILE_OPENING)
    )
    if job.is_occasional:
        return Usage(in_file, _with_table(loaded) + running)
    return Usage(in_file + job.copies * loaded, running)


def _with_table(size: int) -> int:
    """`size` bytes of working memory, and the table of the region that is reserved for all that."""
    return int(size / (1 - shared_arena.ROOM / TABLE_SHARE))


def _links_bytes(group: segments.Group) -> int:
    bound = len({*group.inputs}) + len(group.outputs)
    return len(group.members) * (_LINK + bound * _BOUND)


def _client_usage(job: Job) -> Usage:
    """A client's sessions each keep their arena."""
    lowered = lower_with_sizes(job, in_order=False)
    pins = order.pins(lowered.nodes, lowered.names)
    types = lowered.types | {node.output[0]: TensorType((), INT) for node in pins}
    lowered = lowered._replace(nodes=order.default_order(lowered.nodes + pins), types=types)
    groups = segments.whole(lowered.nodes, lowered.results)
    arena = _running_bytes(job, lowered, groups, is_client=True)
    each = _CLIENT_SESSION + _session_bytes(lowered.nodes) + arena
    return Usage(job.copies * each, job.returned_bytes)


def _session_bytes(nodes: Sequence[onnx.NodeProto]) -> int:
    nodes = [*edit.all_nodes(nodes)]
    graphs = _SESSION + _SUBGRAPH * sum(len(edit.subgraphs(node)) for node in nodes)
    made = {name for node in nodes for name in node.output}
    given = {name for node in nodes for name in node.input} - made
    attributes = sum(max(len(x.attribute), _ATTRIBUTES.get(x.op_type, 0)) for x in nodes)
    return graphs + len(nodes) * _NODE + attributes * _ATTRIBUTE + len(made | given) * _TENSOR


def _running_bytes(
    job: Job, lowered: Lowered, groups: Sequence[segments.Group], *, is_client: bool
) -> int:
    """What the arena comes to. With unknown shapes, it is the worst of many cases.

    The runtime shares buffers only where it can infer the shapes, and the tensors of a smaller
    batch may fit the arena's gaps worse than those of the largest.
    """
    peak, (parked, restored) = 0, parked_tensors(lowered, groups)
    is_whole = len(groups) == 1 and len(groups[0].members) == 1
    is_known = is_whole and not job.bounds and all(x.op_type != "Size" for x in lowered.nodes)
    for is_inferred in (True,) if is_known else (True, False):
        reuse = is_inferred and is_client
        run = allocations(lowered, groups, parked, in_place=is_inferred, reuse=reuse)
        for scale in _SMALLER_BATCHES if job.bounds else (1,):
            peak = max(peak, (_in_own_arena if is_client else _in_shared_arena)(run, scale))
    return peak + heap_scratch(lowered) + restored


def _in_shared_arena(run: Sequence[tuple[str, int | None]], scale: float) -> int:
    arena = Arena(is_shared=True)
    arena.replay(run, scale)
    return int(arena.written * _SHARED_MARGIN)


def _in_own_arena(run: Sequence[tuple[str, int | None]], scale: float) -> int:
    arena = Arena(is_shared=False)
    arena.allocate(1)  # the inline constants
    arena.replay(run, scale)
    arena.replay(run, 1)  # a later run finds the regions already there
    return min(int(arena.written * _CLIENT_MARGIN), arena.size) + arena.size // TABLE_SHARE
