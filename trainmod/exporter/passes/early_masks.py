"""Compare two tensors as soon as both exist, and hold the mask for the backward pass instead.

A max pool's masks take a byte an entry, and the windows that they come from take four.
"""

from __future__ import annotations

from trainmod.exporter.ir.value import Value, walk


def compare_early(roots: list[Value]) -> list[Value]:
    turns: dict[Value, tuple[int, int]] = {}
    for value in walk(roots):
        turns[value] = value.serial, 0
        if value.op in ("lt", "isnan", "or") and all(x.shape == value.shape for x in value.inputs):
            serial, delay = max(turns[x] for x in value.inputs)
            turns[value] = serial, delay + 1

    done: dict[Value, Value] = {}
    for old in sorted(turns, key=turns.__getitem__):
        done[old] = old.with_inputs([done[x] for x in old.inputs]) if old.inputs else old
    return [done[root] for root in roots]
