"""When ONNX Runtime allocates and frees each tensor of a run."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set

import onnx

from trainmod.backends.onnxruntime.format import edit
from trainmod.backends.onnxruntime.format.segments import Group
from trainmod.backends.onnxruntime.lower.tensor_sizes import Lowered
from trainmod.backends.onnxruntime.parking import Spaces
from trainmod.ir.primitive import TensorType

_VIEWS = frozenset({"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity"})
_IN_PLACE = frozenset({"Relu", "Tanh", "Clip", "Cast", "Softmax", "LogSoftmax", "ScatterElements"})
_SCRATCH_FIRST = frozenset({"Where", "MatMulBnb4"})


def allocations(
    lowered: Lowered,
    groups: Sequence[Group],
    parked: Mapping[str, int],
    *,
    in_place: bool,
    reuse: bool,
) -> list[tuple[str, int | None]]:
    """A name with a size where a buffer is allocated, and with None where it is freed.

    The nodes run in the segments of `groups`, which hold their inputs and outputs to their ends.
    From the position that `parked` gives for a tensor, they read a copy outside the arena.
    With `in_place`, the operators that can do so write over an input that nothing else will read.
    With `reuse`, a buffer is kept for the next tensor of its shape.
    """
    held = [
        (name, member[-1])
        for group in groups
        for column in (*group.inputs, *group.outputs)
        for name, member in zip(column, group.members, strict=True)
    ]
    buffers = _buffers(lowered, {name for name, _ in held}, in_place=in_place, reuse=reuse)
    used = [(x, i) for i, node in enumerate(lowered.nodes) for x in _touched(node)]
    last_uses: dict[str, int] = {}
    for name, position in (*used, *held):
        if name in buffers and position < parked.get(buffers[name], math.inf):
            last_uses[buffers[name]] = max(last_uses.get(buffers[name], 0), position)
    freed = defaultdict(list)
    for buffer, position in last_uses.items():
        freed[position].append(buffer)
    events: list[tuple[str, int | None]] = []
    for position, node in enumerate(lowered.nodes):
        outputs = [(x, lowered.nbytes(x)) for x in node.output if buffers.get(x) == x]
        scratch = {f"scratch {i}": size for i, size in enumerate(_scratch(node, lowered))}
        if node.op_type in _SCRATCH_FIRST:
            events += [*scratch.items(), *outputs]
        else:
            events += [*outputs, *scratch.items()]
        events += [(name, None) for name in (*scratch, *freed.get(position, ()))]
    return events


def _buffers(lowered: Lowered, passed: Set[str], *, in_place: bool, reuse: bool) -> dict[str, str]:
    """For each tensor in the arena, the first one that has its buffer. No result is there.

    One that is `passed` between segments has a buffer of its own, which is never written over.
    """
    reads = Counter([*passed, *(name for node in lowered.nodes for name in edit.reads(node))])
    buffers: dict[str, str] = {}
    pending: Counter[str] = Counter()
    spare: defaultdict[TensorType, list[str]] = defaultdict(list)
    for node in lowered.nodes:
        source = buffers.get(node.input[0]) if node.input else None
        overwrites = in_place and source and pending[source] == 1 and _may_overwrite(node, lowered)
        for name in node.output:
            if name in lowered.results:
                continue
            if name in passed or (node.op_type not in _VIEWS and not overwrites):
                alike = spare[lowered.types[name]]
                buffers[name] = alike.pop() if alike else name
            elif source:
                buffers[name] = source
            if name in buffers:
                pending[buffers[name]] += reads[name] + 1
        for buffer in (buffers[name] for name in _touched(node) if name in buffers):
            pending[buffer] -= 1
            if reuse and not pending[buffer]:
                spare[lowered.types[buffer]].append(buffer)
    return buffers


def parked_tensors(lowered: Lowered, groups: Sequence[Group]) -> tuple[dict[str, int], int]:
    """Where the last reader of each parked tensor starts, and the most bytes that one gets back."""
    tensors = {
        member.start: ([x[number] for x in group.inputs], [x[number] for x in group.outputs])
        for group in groups
        for number, member in enumerate(group.members)
    }
    starts, sizes = sorted(tensors), {name: lowered.nbytes(name) for name in lowered.gradients}
    spaces = Spaces([tensors[start] for start in starts], lowered.results, sizes)
    parked = {
        name: starts[reader]
        for name, reader in spaces.readers.items()
        if spaces.claim(name, lowered.nbytes(name)) is not None
    }
    return parked, max(spaces.claimed.values(), default=0)


def _touched(node: onnx.NodeProto) -> list[str]:
    return [*edit.reads(node), *node.output]


def heap_scratch(lowered: Lowered) -> int:
    """The most that a kernel takes outside the arena: a scatter copies its indices."""
    scatters = (node for node in lowered.nodes if node.op_type == "ScatterElements")
    return max((lowered.nbytes(node.input[1]) for node in scatters), default=0)


def _may_overwrite(node: onnx.NodeProto, lowered: Lowered) -> bool:
    if node.op_type not in _IN_PLACE:
        return False
    return lowered.nbytes(node.input[0]) == lowered.nbytes(node.output[0])


def _scratch(node: onnx.NodeProto, lowered: Lowered) -> list[int]:
    """The buffers that a kernel takes from the arena for itself."""
    if node.output[0] in lowered.loop_scratch:
        return lowered.loop_scratch[node.output[0]]
    shapes = [lowered.types[name].shape for name in node.input if name]
    result = lowered.types[node.output[0]]
    match node.op_type:
        case "Where":  # each branch where it is chosen
            entries = [max(math.prod(shapes[0]), math.prod(shape)) for shape in shapes[1:]]
        case "Conv":  # the windows of one image
            entries = [math.prod(shapes[1][1:]) * math.prod(result.shape[2:])]
        case "MatMulBnb4":  # the matrix, expanded
            entries = [edit.attribute(node, "N", 0) * edit.attribute(node, "K", 0)]
        case _:
            entries = []
    return [count * result.dtype.itemsize for count in entries]
