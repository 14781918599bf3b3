"""Make the rows that a table's gradient is made of into results, beside the gradient itself.

A module asks for those alone. The dense gradient stays in the file for the runtimes' own trainers.
"""

from __future__ import annotations

import dataclasses

from trainmod.ir.graph import Graph
from trainmod.ir.program import Program
from trainmod.ir.value import Value
from trainmod.module.manifest import MethodManifest
from trainmod.module.row_gradients import tensor_names
from trainmod.module.signature import split_step
from trainmod.passes.expand_row_sums import added_rows


def note_row_gradients(program: Program) -> Program:
    """`program`, with a manifest that lists the gradients that are some rows added to zeros."""
    if program.manifest.max_memory is not None:  # the plan does not keep the rows to the end
        return program
    methods = {}
    for name, method in program.manifest.methods.items():
        results = program.methods[name].training.results
        gradients = split_step(results, method.parameters, method.buffers).gradients
        found = tuple(fqn for fqn, gradient in gradients.items() if added_rows(gradient))
        methods[name] = dataclasses.replace(method, row_gradients=found)
    manifest = dataclasses.replace(program.manifest, methods=methods)
    return dataclasses.replace(program, manifest=manifest)


def expose_rows(graph: Graph, name: str, method: MethodManifest) -> tuple[Graph, tuple[str, ...]]:
    """A step with the rows' indices and values after its gradients, and the names of those."""
    if not method.row_gradients:
        return graph, ()
    step = split_step(graph.results, method.parameters, method.buffers)
    rows: dict[str, Value] = {}
    for fqn in method.row_gradients:
        rows |= dict(zip(tensor_names(name, fqn), added_rows(step.gradients[fqn]), strict=True))
    results = dataclasses.replace(step, gradients=step.gradients | rows).flat()
    return Graph.of(results, graph), tuple(rows)
