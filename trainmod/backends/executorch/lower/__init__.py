"""The lowering to ExecuTorch, which writes a training `.pte` straight from a program's graphs."""

from __future__ import annotations

import json
import os
from pathlib import Path

import numpy as np

from trainmod.backends.executorch.format import container, external, ours, tables, weight_names
from trainmod.backends.executorch.lower import frozen, memory
from trainmod.backends.executorch.lower.emit import Emitter, Store
from trainmod.backends.executorch.lower.rewrites import lower
from trainmod.backends.executorch.lower.rows import with_switch
from trainmod.backends.executorch.lower.sizes import Sizes
from trainmod.errors import ExportError
from trainmod.io import checksum
from trainmod.io.flatbuffer import Table
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.program import JointMethod, Program
from trainmod.ir.value import Value
from trainmod.module import manifest
from trainmod.module.row_gradients import DENSE_SWITCH
from trainmod.module.signature import JointResults, JointTables, StepResults, split_step
from trainmod.passes.expose_rows import expose_rows

# Past this many bytes, the frozen weights go to a .ptd.
EXTERNAL_ABOVE = 2 * 10**9


def write(program: Program, path: Path) -> None:
    """Write `path`, and a `.ptd` beside it if the weights call for one. This is not atomic."""
    store = Store(program.state | {DENSE_SWITCH: np.ones(1, bool)})
    pte = store.pte
    serves = {}
    offset = memory.START
    is_mappable = _saves_memory(program)
    for name, method in program.methods.items():
        if frozen.is_too_large_to_pack(method.training):
            graphs = map(frozen.unpacked, (method.training, method.evaluation))
            method, is_mappable = JointMethod(method.inputs, *graphs), True
        described = program.manifest.methods[name]
        sizes = Sizes(described.symbols)
        if described.trains:
            joint_tables = JointTables.of(described)
            graph, rows = expose_rows(method.training, name, described)
            gradients = (*described.parameters, *rows)
            first = joint_tables.gradients_index
            graph = lower(_on_inputs(method, graph), sizes, range(first, first + len(gradients)))
            results = split_step(graph.results, gradients, described.buffers)
            places = {}
            for gradient in results.gradients.values():
                places[gradient] = ours.GRADIENTS, offset
                offset += memory.aligned(sizes.nbytes(gradient))
            step = Emitter(store, sizes, method.inputs, graph, places)
            plan = _step_plan(name, described, step, results)
            pte.plans += [plan, *tables.write(name, joint_tables)]

        graph = lower(_on_inputs(method, method.evaluation), sizes)
        evaluation = Emitter(store, sizes, method.inputs, graph, {})
        pte.plans.append(
            evaluation.plan(ours.eval_name(name), [*map(evaluation.tensor, graph.results)])
        )
        serves[name] = evaluation.serves

    check_memory(pte)
    weight_names.name_by_contents(pte)
    pte.named[ours.SERVES] = json.dumps(serves, separators=(",", ":")).encode()
    pte.named[ours.MANIFEST] = manifest.encode(program.manifest)
    for name, described in program.manifest.methods.items():
        if outputs_wanted := described.inference_outputs:
            pte.plans.append(
                ours.prune(pte, name, described, outputs_wanted, ours.predict_name(name))
            )

    if is_mappable:
        pte.named[ours.MAPPABLE] = bytes([ours.VERSION])
        pte = container.padded(pte)
    _write_files(pte, path)


def _saves_memory(program: Program) -> bool:
    """Whether `program` has a memory budget, or a stored matrix."""
    return program.manifest.max_memory is not None or any(
        value.op is prims.STORED
        for method in program.methods.values()
        for value in (*method.training, *method.evaluation)
    )


def _step_plan(
    name: str, method: manifest.MethodManifest, step: Emitter, results: StepResults[Value]
) -> Table:
    """The plan that updates the buffers in place, and returns the joint graph's flat list."""
    for fqn, value in results.updates.items():
        step.update(fqn, value)
    returned = JointResults(
        outputs=[step.tensor(value) for value in results.outputs],
        gradients={fqn: step.tensor(results.gradients[fqn]) for fqn in method.parameters},
        parameters={fqn: step.state(fqn) for fqn in method.parameters},
    )
    rows = {key: x for key, x in results.gradients.items() if key not in returned.gradients}
    return with_switch(step, name, returned.flat(), method, rows)


def _write_files(pte: container.Pte, path: Path) -> None:
    pieces = container.pieces(pte)
    if sum(map(len, pieces)) > EXTERNAL_ABOVE:
        weights = external.move_out(pte, keep=ours.METADATA)
        pte.named[ours.DATA_SEAL] = checksum.write_sealed(external.path_beside(path), weights)
        pieces = container.pieces(pte)
    checksum.write_sealed(path, pieces)


def check_memory(pte: container.Pte) -> None:
    """The runtime fills its arenas with zeros as it loads, so too large a one ends the process."""
    needed = max(sum(plan["non_const_buffer_sizes"]) for plan in pte.plans)
    if hasattr(os, "sysconf") and needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise ExportError(
            f"ExecuTorch would set aside {needed / 1e9:.0f} GB for the largest batch, which is "
            "more than this machine has. Export with a smaller batch, or give each "
            "torch.export.Dim in dynamic_shapes a smaller max=."
        )


def _on_inputs(method: JointMethod, graph: Graph) -> Graph:
    """`graph` computed from the very objects in `method.inputs`."""
    inputs = {x["name"]: x for x in method.inputs}
    return graph.replace(lambda x: inputs[x["name"]] if x.op is prims.INPUT else None)
