"""An eval graph as an ordinary ONNX model, with today's weights as its initializers."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from trainmod.backends.onnxruntime.format import edit, wire
from trainmod.backends.onnxruntime.format.graphs import LoadedProgram
from trainmod.module.manifest import Port


def write(
    path: Path, program: LoadedProgram, method: str, inputs: Sequence[Port], outputs: Sequence[Port]
) -> None:
    runnable = program.evaluation[method]
    results = [runnable.outputs.get(port.name, port.name) for port in outputs]
    model, needed = edit.pruned(runnable.model, results)
    graph = model.graph
    graph.name = method

    # A graph cannot give an output the name of one of its inputs.
    public = {port.name for port in inputs}
    names = {runnable.inputs[port.name]: port.name for port in inputs}
    for tensor, port in zip(results, outputs, strict=True):
        if tensor not in names:
            wanted = f"{port.name}_out" if port.name in public else port.name
            names[tensor] = edit.claim(wanted, public)
    tensors = edit.tensor_names(graph)
    taken = tensors | public
    names |= {name: edit.claim(name, taken) for name in (tensors & public) - names.keys()}
    edit.rename(graph, names)

    graph.input.extend(edit.value_info(port.name, port) for port in inputs)
    graph.output.extend(map(edit.value_info, (names[tensor] for tensor in results), outputs))
    weights = program.state | program.constants
    used = {names.get(name, name): array for name, array in weights.items() if name in needed}
    # It has no seal: this file is for other tools, which would carry a stale one into their own.
    wire.write(path, model, used, seal=False)
