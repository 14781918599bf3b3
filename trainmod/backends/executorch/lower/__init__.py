"""The lowering to ExecuTorch, which writes a training `.pte` straight from a program's graphs."""

from __future__ import annotations

import json
import os
from pathlib import Path

from trainmod.backends.executorch.format import container, external, ours, tables, weight_names
from trainmod.backends.executorch.lower import memory
from trainmod.backends.executorch.lower.emit import Emitter, Store
from trainmod.backends.executorch.lower.rewrites import lower
from trainmod.backends.executorch.lower.sizes import Sizes
from trainmod.errors import ExportError
from trainmod.io import checksum
from trainmod.ir import primitives as prims
from trainmod.ir.graph import Graph
from trainmod.ir.program import JointMethod, Program
from trainmod.module import manifest

# Past this many bytes, the frozen weights go to a .ptd.
EXTERNAL_ABOVE = 2 * 10**9


def write(program: Program, path: Path) -> None:
    """Write `path`, and a `.ptd` beside it if the weights call for one. This is not atomic."""
    store = Store(program.state)
    pte = store.pte
    serves = {}
    offset = memory.START
    for name, method in program.methods.items():
        described = program.manifest.methods[name]
        sizes = Sizes(described.symbols)
        first, last = len(described.outputs), len(described.outputs) + len(described.parameters)
        graph = lower(_on_inputs(method, method.training), sizes, range(first, last))
        results, places = graph.results, {}
        for gradient in results[first:last]:
            places[gradient] = ours.GRADIENTS, offset
            offset += memory.aligned(sizes.nbytes(gradient))
        step = Emitter(store, sizes, method.inputs, graph, places)
        for fqn, value in zip(described.buffers, results[last:], strict=True):
            step.update(fqn, value)
        outputs = [*map(step.tensor, results[:last]), *map(step.state, described.parameters)]
        pte.plans += [step.plan(name, outputs), *tables.write(name, first, described.parameters)]

        graph = lower(_on_inputs(method, method.evaluation), sizes)
        evaluation = Emitter(store, sizes, method.inputs, graph, {})
        pte.plans.append(
            evaluation.plan(ours.eval_name(name), [*map(evaluation.tensor, graph.results)])
        )
        serves[name] = evaluation.serves

    _check_memory(pte)
    weight_names.name_by_contents(pte)
    pte.named[ours.SERVES] = json.dumps(serves, separators=(",", ":")).encode()
    pte.named[ours.MANIFEST] = manifest.encode(program.manifest)
    for name, described in program.manifest.methods.items():
        if outputs_wanted := described.inference_outputs:
            pte.plans.append(
                ours.prune(pte, name, described, outputs_wanted, ours.predict_name(name))
            )

    pieces = container.pieces(pte)
    if sum(map(len, pieces)) > EXTERNAL_ABOVE:
        data = external.path_beside(path)
        checksum.write_sealed(data, external.move_out(pte, keep=ours.METADATA))
        with open(data, "rb") as file:
            file.seek(-checksum.SEAL_SIZE, os.SEEK_END)
            pte.named[ours.DATA_SEAL] = file.read()
        pieces = container.pieces(pte)
    checksum.write_sealed(path, pieces)


def _check_memory(pte: container.Pte) -> None:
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
