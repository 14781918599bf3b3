"""Planning a compiled program: each method's step and eval graph, beside AdamW's state."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from trainmod.ir.prefix import with_lengths
from trainmod.ir.program import JointMethod, Program
from trainmod.module.manifest import MethodManifest
from trainmod.module.signature import JointTables
from trainmod.planner import Job, MemoryModel, plan

# The arrays and records that stand for one trained weight in a module and its optimizer.
_BYTES_A_WEIGHT = 4000


def plan_program(
    program: Program, model: MemoryModel, max_memory: int | None, reserved: int = 0
) -> Program:
    """`program` with graphs that fit `max_memory`, and a manifest that gives their peak."""
    described = program.manifest.methods
    jobs = [job for name, x in program.methods.items() for job in _jobs(x, described[name])]
    planned = plan(jobs, model, _state_bytes(program) + reserved, max_memory)
    graphs = iter(planned.graphs)
    methods = {
        name: dataclasses.replace(
            method,
            training=next(graphs) if described[name].trains else method.training,
            evaluation=next(graphs),
        )
        for name, method in program.methods.items()
    }
    manifest = dataclasses.replace(
        program.manifest,
        planned_peak=planned.peak,
        max_memory=max_memory,
        working_memory=planned.working,
        in_order=planned.in_order or program.manifest.in_order,
    )
    return dataclasses.replace(program, manifest=manifest, methods=methods)


def _jobs(method: JointMethod, described: MethodManifest) -> Iterator[Job]:
    inputs, bounds = method.inputs, described.symbols
    if described.trains:
        yield Job(
            inputs=inputs,
            graph=method.training,
            bounds=with_lengths(bounds, method.training),
            trains=True,
            kept=JointTables.of(described).gradient_range,
        )
    predicts_part = 0 < len(described.inference_outputs) < len(described.eval_outputs)
    yield Job(
        inputs=inputs,
        graph=method.evaluation,
        bounds=with_lengths(bounds, method.evaluation),
        copies=2 if predicts_part else 1,
        is_occasional=described.trains,
    )


def _state_bytes(program: Program) -> int:
    """The weights and buffers, and each method's gradients and two moments."""
    trained = [fqn for method in program.manifest.methods.values() for fqn in method.parameters]
    total = sum(array.nbytes for array in program.state.values())
    return total + sum(3 * program.state[fqn].nbytes + _BYTES_A_WEIGHT for fqn in trained)
