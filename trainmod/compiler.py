"""From a traced program to one that a backend can lower: run the passes, write the manifest."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Mapping, Sequence

import numpy as np

from trainmod import passes, progress
from trainmod.arrays import Array
from trainmod.backends.table import Backend
from trainmod.errors import ExportError
from trainmod.ir import dims
from trainmod.ir import primitives as prims
from trainmod.ir.index_ranges import index_ranges
from trainmod.ir.outputs import output_shape
from trainmod.ir.program import JointMethod, Program
from trainmod.ir.size_conditions import size_conditions
from trainmod.ir.traced import SizeFacts, TracedMethod, TracedProgram
from trainmod.ir.value import Value
from trainmod.module.manifest import Manifest, MethodManifest, Port
from trainmod.module.signature import split_step
from trainmod.passes.avoid_empty_operands import avoid_empty_operands
from trainmod.passes.block_loops import block_loops
from trainmod.passes.expose_rows import note_row_gradients
from trainmod.passes.skipping import skip_before_planning, skip_unneeded
from trainmod.planner import MemoryModel
from trainmod.planner.programs import plan_program


def compile_program(
    traced: TracedProgram, backend: Backend, max_memory: int | None = None, reserved: int = 0
) -> Program:
    """`traced`, optimised for `backend`, fitted into `max_memory` and described by a manifest.

    `reserved` is how many of those bytes the caller needs besides a module's and AdamW's.
    """
    progress.report("optimising the graphs")
    target = passes.Target(
        channels_last=backend.channels_last,
        small_products=backend.small_products,
        slow_comparisons=backend.slow_comparisons,
        has_budget=max_memory is not None,
    )
    optimised = _optimise(traced.methods, target)
    methods, described = {}, {}
    for name, method in traced.methods.items():
        bounds = _closed_bounds(method.sizes) if backend.bounded_sizes else method.sizes.bounds
        described[name] = _describe(method, optimised[name], bounds)
        methods[name] = _for_allowed_sizes(optimised[name], described[name], max_memory is not None)
    frozen = traced.frozen
    manifest = Manifest(
        methods=described,
        state=tuple(Port(fqn, x.shape, x.dtype.name) for fqn, x in traced.state.items()),
        frozen_hash=_fingerprint(frozen),
        frozen_tensors=len(frozen),
        frozen_values=sum(array.size for array in frozen.values()),
        frozen_bytes=sum(traced.stored_bytes.get(name, x.nbytes) for name, x in frozen.items()),
    )
    progress.report("planning memory")
    program = Program(manifest, methods, traced.state)
    return note_row_gradients(_planned(program, backend.memory_model(), max_memory, reserved))


def _planned(
    program: Program, model: MemoryModel, max_memory: int | None, reserved: int
) -> Program:
    """`program` with its plan, and with no work on padding unless that leaves too little room."""
    if max_memory is None:
        return skip_unneeded(plan_program(program, model, None, reserved))
    if (skipping := skip_before_planning(program)) is not program:
        with contextlib.suppress(ExportError):
            return plan_program(skipping, model, max_memory, reserved)
    return plan_program(program, model, max_memory, reserved)


def _optimise(methods: Mapping[str, TracedMethod], target: passes.Target) -> dict[str, JointMethod]:
    """Run the passes on all the graphs together, so that they share their constants."""
    graphs = []
    for method in methods.values():
        graphs += [method.graphs.training, method.graphs.evaluation]
    try:
        results = iter(passes.optimise(graphs, target))
    except IndexError as error:
        raise ExportError(f"the model indexes a tensor out of range: {error}.") from error
    optimised = {}
    for name, method in methods.items():
        training, evaluation = next(results), next(results)
        if not method.parameters:
            evaluation = passes.optimise_for_inference(evaluation)
        optimised[name] = JointMethod(method.graphs.inputs, training, evaluation)
    return optimised


def _closed_bounds(sizes: SizeFacts) -> dict[str, tuple[int, int | None]]:
    """Each symbol's bounds, with the example's size as the greatest where there is none."""
    return {
        symbol: (least, greatest or sizes.examples[symbol])
        for symbol, (least, greatest) in sizes.bounds.items()
    }


def _describe(
    traced: TracedMethod, graphs: JointMethod, bounds: dict[str, tuple[int, int | None]]
) -> MethodManifest:
    step_results, eval_results = graphs.training.results, graphs.evaluation.results
    outputs = split_step(step_results, traced.parameters, traced.buffers).outputs
    conditions = [*traced.sizes.conditions, *size_conditions(step_results + eval_results, bounds)]
    return MethodManifest(
        inputs=_ports([x["name"] for x in graphs.inputs], graphs.inputs),
        outputs=_ports(traced.outputs, outputs),
        eval_outputs=_ports(traced.eval_outputs, eval_results),
        inference_outputs=traced.inference_outputs,
        needs=dict(zip(traced.eval_outputs, map(graphs.needs, eval_results), strict=True)),
        parameters=traced.parameters,
        buffers=traced.buffers,
        symbols=bounds,
        conditions=tuple(dict.fromkeys(conditions)),
        index_ranges=index_ranges(step_results, eval_results),
        checks=_checks(traced.graphs),
    )


def _checks(traced: JointMethod) -> tuple[str, ...]:
    values = (*traced.training, *traced.evaluation)
    return tuple(dict.fromkeys(x["message"] for x in values if x.op is prims.REQUIRE))


def _ports(names: Sequence[str], values: Sequence[Value]) -> tuple[Port, ...]:
    return tuple(
        Port(name, tuple(map(dims.to_extent, output_shape(value, name))), value.dtype.name)
        for name, value in zip(names, values, strict=True)
    )


def _for_allowed_sizes(
    graphs: JointMethod, described: MethodManifest, has_budget: bool
) -> JointMethod:
    """Run the passes that depend on the sizes that the manifest allows."""
    bounds = described.symbols
    training, evaluation = (
        avoid_empty_operands(block_loops(graph, bounds, has_budget), bounds, described.conditions)
        for graph in (graphs.training, graphs.evaluation)
    )
    return JointMethod(graphs.inputs, training, evaluation)


def _fingerprint(arrays: Mapping[str, Array]) -> str:
    digest = hashlib.sha256()
    for name, array in arrays.items():
        digest.update(f"{name}:{array.dtype}:{array.shape}:".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
