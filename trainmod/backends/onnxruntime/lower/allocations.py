"""When ONNX Runtime allocates and frees each tensor of a run."""

from __future__ import annotations

import math
from collections import Counter

import onnx

from trainmod.backends.onnxruntime.lower.tensor_sizes import Lowered

_VIEWS = frozenset({"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity"})
_IN_PLACE = frozenset({"Relu", "Tanh", "Sigmoid", "Clip", "ScatterElements"})
_SCRATCH = ""


def allocations(lowered: Lowered, *, in_place: bool) -> list[tuple[str, int | None]]:
    """A name with a size where a buffer is allocated, and with None where it is freed.

    The results are written to the caller's arrays. With `in_place`, the operators that can do so
    write over an input that nothing else will read.
    """
    reads = Counter(name for node in lowered.nodes for name in node.input)
    buffers: dict[str, str] = {}
    pending: Counter[str] = Counter()
    events: list[tuple[str, int | None]] = []
    for node in lowered.nodes:
        source = buffers.get(node.input[0]) if node.input else None
        overwrites = in_place and node.op_type in _IN_PLACE and source and pending[source] == 1
        for name in node.output:
            if name in lowered.results:
                continue
            if node.op_type not in _VIEWS and not overwrites:
                buffers[name] = name
                events.append((name, lowered.nbytes(name)))
            elif source:
                buffers[name] = source
            if name in buffers:
                pending[buffers[name]] += reads[name] + 1
        if scratch := _scratch(node, lowered):
            events += [(_SCRATCH, scratch), (_SCRATCH, None)]
        for buffer in (buffers[name] for name in (*node.input, *node.output) if name in buffers):
            pending[buffer] -= 1
            if not pending[buffer]:
                events.append((buffer, None))
    return events


def _scratch(node: onnx.NodeProto, lowered: Lowered) -> int:
    """What a kernel takes for itself: a convolution may lay out the windows of one image."""
    if node.op_type != "Conv":
        return 0
    weight, result = lowered.types[node.input[1]], lowered.types[node.output[0]]
    return int(math.prod(weight.shape[1:]) * math.prod(result.shape[2:])) * result.dtype.itemsize
