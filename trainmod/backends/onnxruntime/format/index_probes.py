"""Extra outputs that show whether a run's indices were in range.

The CPU's kernels fail on an index that is out of range. A GPU's read zeros or another row instead.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from trainmod.backends.onnxruntime.format import edit
from trainmod.backends.onnxruntime.format.proto import GraphProto

_INDEXING = ("Gather", "GatherElements", "ScatterElements")


def add_probes(graph: GraphProto, inputs: Iterable[str]) -> dict[str, str]:
    """Probe each node whose indices come from the values of `inputs`.

    Returns new tensor -> that node's name. The tensor holds three int64 numbers: the lowest index,
    the highest, and the size of the axis that they index.
    """
    from_data = set(inputs)
    taken = edit.tensor_names(graph)

    def add(op_type: str, *sources: str, **attributes: int) -> str:
        name = edit.claim(f"trainmod/probe/{len(taken)}", taken)
        graph.node.append(edit.node(op_type, sources, name, domain="", **attributes))
        return name

    def vector(value: int) -> str:
        name = edit.claim(f"trainmod/probe/{len(taken)}", taken)
        graph.initializer.append(edit.tensor(name, np.array([value], np.int64)))
        return name

    probes = {}
    for node in list(graph.node):
        if node.op_type in _INDEXING and len(node.input) > 1 and node.input[1] in from_data:
            indices = add("Reshape", node.input[1], vector(-1))
            indices = add("Cast", indices, to=edit.type_code("int64"))
            axis = vector(edit.attribute(node, "axis", 0))
            size = add("Gather", add("Shape", node.input[0]), axis)
            lowest, highest = add("ReduceMin", indices), add("ReduceMax", indices)
            probes[add("Concat", lowest, highest, size, axis=0)] = node.name
        if node.op_type not in ("Shape", "Size") and not from_data.isdisjoint(edit.reads(node)):
            from_data.update(name for name in node.output if name)
    return probes
