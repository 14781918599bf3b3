"""Whether a dynamic dimension may be 1. Torch traces as if it were at least 2."""

from __future__ import annotations

from collections.abc import Sequence

from trainmod.exporter.ir import dims
from trainmod.exporter.ir.value import Value, walk


def holds_for_one(roots: Sequence[Value], symbol: str) -> bool:
    """False for code such as `x[:, 1]`, which is in range for every size but 1."""
    margins = set()
    for value in walk(roots):
        margins.update(value.shape)
        if value.op == "slice":
            axis, start = value["axis"], value["start"]
            end = start + (value.shape[axis] - 1) * value["step"] + 1
            margins.update((start, value.inputs[0].shape[axis] - end))
        elif value.op == "pad":
            margins.update(size for pair in value["pads"] for size in pair)
        elif value.op == "topk":
            margins.add(value.inputs[0].shape[-1] - value.shape[-1])
    return all(
        dims.substitute(
            size, {s.name: 1 if s.name == symbol else s.example for s in size.free_symbols}
        )
        >= 0
        for size in margins
        if symbol in dims.symbols_in(size)
    )
