"""The lowering to ONNX, which both ONNX Runtime backends share."""

from __future__ import annotations

from pathlib import Path

from trainmod.backends.onnxruntime.format import edit, single_file, training_folder
from trainmod.backends.onnxruntime.format.graphs import OnnxMethod, OnnxProgram
from trainmod.backends.onnxruntime.lower.builder import Names
from trainmod.backends.onnxruntime.lower.graph import lower_graph
from trainmod.backends.onnxruntime.lower.small import trim_small_nodes
from trainmod.errors import ExportError
from trainmod.ir.program import Program
from trainmod.module.signature import JointTables
from trainmod.passes.expose_rows import expose_rows
from trainmod.passes.weights_on_the_left import weights_on_the_left


def write_file(program: Program, path: Path) -> None:
    single_file.write(lower(program), path)


def write_folder(program: Program, path: Path) -> None:
    training_folder.write(lower(program), path)


def lower(program: Program) -> OnnxProgram:
    input_names = {x["name"] for method in program.methods.values() for x in method.inputs}
    for name in input_names & program.state.keys():
        raise ExportError(
            f"{name!r} is the name of both an input and a weight, and an ONNX graph has one set of "
            "names for the two. Rename that parameter of forward."
        )
    names = Names(reserved=input_names | program.state.keys())
    methods, in_order = {}, program.manifest.in_order
    for name, method in program.methods.items():
        described = program.manifest.methods[name]
        own = described.parameters + described.buffers
        step, rows = expose_rows(method.training, name, described)
        if not in_order:  # the planner has counted its nodes, and written some twice on purpose
            step = trim_small_nodes(weights_on_the_left(step))
        training = lower_graph(name, method, step, own, program.state, names, in_order=in_order)
        # The rows are inner tensors with known names, so that the outputs are those of any step.
        first = JointTables.of(described).parameters_index
        places = slice(first, first + len(rows))
        tensors = [info.name for info in training.output[places]]
        del training.output[places]
        edit.rename(training, dict(zip(tensors, rows, strict=True)))
        # `export_inference` hands this one to sessions that keep no order.
        evaluation = lower_graph(name, method, method.evaluation, own, program.state, names)
        methods[name] = OnnxMethod(training, evaluation)
    return OnnxProgram(program.manifest, methods, program.state, names.constants)
