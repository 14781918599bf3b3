"""Compare two tensors as soon as both exist, and hold the mask for the backward pass instead.

A max pool's masks take a byte an entry, and the windows that they come from take four.
"""

from __future__ import annotations

from trainmod.exporter.ir.value import Value, walk


def compare_early(roots: list[Value]) -> list[Value]:
    def turn(value: Value) -> tuple[int, int]:
        if value.op == "lt" and all(x.shape == value.shape for x in value.inputs):
            return max(x.serial for x in value.inputs), 1
        return value.serial, 0

    done: dict[Value, Value] = {}
    for old in sorted(walk(roots), key=turn):
        done[old] = old.with_inputs([done[x] for x in old.inputs]) if old.inputs else old
    return [done[root] for root in roots]
