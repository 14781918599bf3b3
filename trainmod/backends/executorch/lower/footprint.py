"""The private memory that ExecuTorch takes. The figures were measured on 1.4.1 and 1.6.0."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from trainmod.backends.executorch.format import ours
from trainmod.backends.executorch.lower import EXTERNAL_ABOVE, frozen, memory
from trainmod.backends.executorch.lower.emit import choose_calls, delegate_identity
from trainmod.backends.executorch.lower.rewrites import lower
from trainmod.backends.executorch.lower.sizes import Sizes
from trainmod.backends.executorch.lower.xnnpack import Node
from trainmod.io.blob import MAP_ABOVE, QUANTISED_BULK
from trainmod.ir import primitives as prims
from trainmod.ir.value import FLOAT, Value
from trainmod.planner import Job, MemoryModel, Usage, constants_of

# Importing the runtime and starting its threads. A build that needs torch takes that too.
_RUNTIME = 4_000_000
# A file that is no larger is read, not mapped.
_UNMAPPED_FILE = MAP_ABOVE // QUANTISED_BULK
_METHOD = 500_000
_INSTRUCTION = 600
_DELEGATE = 20_000
# XNNPACK pads the columns of a matrix that it packs to a multiple of at most this.
_COLUMNS = 32
_POINTER = 8


def memory_model() -> MemoryModel:
    return MemoryModel(
        value_bytes=1000, shared=_shared, usage=_usage, without_copies=frozen.unpacked
    )


def _shared(jobs: Sequence[Job], has_budget: bool) -> int:
    # The state is copied aside while a method is loaded, which resets it.
    state = {x["name"]: job.largest.nbytes(x) for job in jobs for x in job.graph if _is_state(x)}
    # XNNPACK packs each matrix for a product and for its gradient.
    packed = 2 * sum(x.nbytes for x in constants_of(jobs) if x.dtype == FLOAT)
    if has_budget or any(job.trains and frozen.is_too_large_to_pack(job.graph) for job in jobs):
        packed = 0
    stored = sum(array.nbytes for array in constants_of(jobs)) + sum(state.values())
    # A .ptd is read, and then merged with its program.
    read = 2 * stored if stored > EXTERNAL_ABOVE else _UNMAPPED_FILE
    return _RUNTIME + sum(state.values()) + packed + read


def _is_state(value: Value) -> bool:
    return value.op is prims.STATE


def _usage(job: Job) -> Usage:
    sizes = Sizes(job.bounds)
    graph = lower(job.graph, sizes, job.kept)
    steps = memory.schedule([x for x in graph if x.op is prims.INPUT], graph)
    calls = choose_calls(steps, sizes)
    outside = [*filter(_is_state, steps), *(graph.results[position] for position in job.kept)]
    in_place = {value for value, call in calls.items() if call.in_place}
    fixed = dict.fromkeys(outside, (ours.STATE, 0))
    places = memory.plan(steps, graph.results, fixed, in_place, sizes)
    ends = [
        offset + sizes.nbytes(x) for x, (arena, offset) in places.items() if arena == ours.SCRATCH
    ]

    delegates: dict[Hashable, int] = {}
    workspace = 0
    for value, call in calls.items():
        if isinstance(call, Node):
            weights = tuple(id(weight["array"]) for weight in call.weights)
            delegates[delegate_identity(call, value), weights] = _DELEGATE + _held(
                call, value, sizes
            )
            workspace = max(workspace, _workspace(call, value, sizes))
    loaded = _METHOD + len(calls) * _INSTRUCTION + sum(delegates.values())
    return Usage(job.copies * loaded, max(ends, default=0) + workspace + job.returned_bytes)


def _held(node: Node, value: Value, sizes: Sizes) -> int:
    """What a delegate keeps: its packed weights, and a pointer to each tap of each window."""
    packed = sum(_packed(weight, sizes) for weight in node.weights)
    if "height" not in node.fields:
        return packed
    _, rows, columns, _ = sizes.shape(value)
    height, width = value.attrs.get("kernel") or node.weights[0].shape[1:3]
    return int(packed + rows * columns * height * width * _POINTER)


def _workspace(node: Node, value: Value, sizes: Sizes) -> int:
    """A product packs its right side for each call, unless that is one of its weights."""
    if node.kind not in ("BatchMatMul", "FullyConnected") or node.weights:
        return 0
    columns = sizes.shape(value)[-1]
    return sizes.nbytes(node.operands[1]) // columns * (columns + -columns % _COLUMNS)


def _packed(weight: Value, sizes: Sizes) -> int:
    shape = sizes.shape(weight)
    return sizes.nbytes(weight) + sizes.nbytes(weight) // max(shape) * _COLUMNS
