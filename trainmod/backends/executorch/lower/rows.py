"""Letting a step skip the dense gradients that a module makes from their rows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from trainmod.backends.executorch.format import ours
from trainmod.backends.executorch.lower.emit import Emitter
from trainmod.io.flatbuffer import Table
from trainmod.ir.value import Value
from trainmod.module.manifest import MethodManifest
from trainmod.module.row_gradients import DENSE_SWITCH
from trainmod.module.signature import JointTables


def with_switch(
    step: Emitter, name: str, outputs: list[int], method: MethodManifest, rows: Mapping[str, Value]
) -> Table:
    """The plan of `step`, in which `rows` are named, and `DENSE_SWITCH` guards their dense form."""
    if not rows:
        return step.plan(name, outputs)
    named = {label: step.tensor(value) for label, value in rows.items()}
    switch = step.state(DENSE_SWITCH)
    plan: Any = step.plan(name, outputs)
    for label, index in named.items():
        _, tensor = plan["values"][index]["val"]
        tensor["extra_tensor_info"] = {"fully_qualified_name": label}
    positions = JointTables.of(method).positions().gradients
    dense = sum(1 << positions[fqn] for fqn in method.row_gradients)
    (chain,) = plan["chains"]
    optional = [bits & dense == bits != 0 for bits in step.serves]
    chain["instructions"] = _guarded(chain["instructions"], optional, switch)
    return dict(plan)


def _guarded(instructions: list[Any], optional: list[bool], switch: int) -> list[Table]:
    """`instructions`, with a jump over each optional one that is taken if `switch` is false."""
    starts = [0]
    for is_optional in optional:
        starts.append(starts[-1] + (2 if is_optional else 1))
    guarded: list[Table] = []
    for instruction, is_optional, end in zip(instructions, optional, starts[1:], strict=True):
        if is_optional:
            jump = {"cond_value_index": switch, ours.DESTINATION: end}
            guarded.append({"instr_args": (ours.JUMP, jump)})
        kind, fields = instruction["instr_args"]
        if kind == ours.JUMP:
            fields = fields | {ours.DESTINATION: starts[fields[ours.DESTINATION]]}
        guarded.append({"instr_args": (kind, fields)})
    return guarded
