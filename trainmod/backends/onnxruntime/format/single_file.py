"""The `onnxruntime` backend's artifact: every graph and weight in one plain ONNX model.

Its inputs are each method's in turn, then the trained weights and buffers, which are initializers
that a caller may override. Its outputs are, for each method in turn, the user outputs, the
gradients, the buffers' new values and the eval outputs. The manifest says how many each has.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from trainmod.arrays import Array
from trainmod.backends.onnxruntime.format import edit, grain, wire
from trainmod.backends.onnxruntime.format.graphs import LoadedProgram, OnnxProgram, Runnable
from trainmod.backends.onnxruntime.format.proto import GraphProto, ModelProto
from trainmod.errors import ArtifactError
from trainmod.io.blob import Blob, copied, is_view, settled
from trainmod.module.manifest import Manifest, MethodManifest, Port, decode, encode
from trainmod.module.signature import StepResults, split_step, step_length


def write(program: OnnxProgram, path: str | os.PathLike[str]) -> None:
    """Write `program` to `path`, which `atomic.staged` should have given."""
    model = edit.new_model("training")
    graph = model.graph
    state = {port.name: port for port in program.manifest.state}
    taken = {*program.state, *program.constants}
    for graphs in program.methods.values():
        for part in (graphs.training, graphs.evaluation):
            taken.update(name for node in edit.all_nodes(part.node) for name in node.output)

    for number, (name, method) in enumerate(program.manifest.methods.items()):
        scope = f"{name}/" if number else ""
        inputs = {port.name: edit.claim(scope + port.name, taken) for port in method.inputs}
        graph.input.extend(edit.value_info(inputs[p.name], p, scope) for p in method.inputs)
        trained = _step_outputs(method, state).flat()
        evaluated = [(f"eval/{port.name}", port) for port in method.eval_outputs]
        graphs = program.methods[name]
        for source, outputs in ((graphs.training, trained), (graphs.evaluation, evaluated)):
            names = dict(inputs)
            for info, (label, port) in zip(source.output, outputs, strict=True):
                names[info.name] = edit.claim(scope + label, taken)
                graph.output.append(edit.value_info(names[info.name], port, scope))
            part = GraphProto(node=source.node, value_info=source.value_info)
            edit.rename(part, names)
            graph.node.extend(part.node)
            graph.value_info.extend(part.value_info)

    graph.input.extend(edit.value_info(fqn, port) for fqn, port in state.items())
    edit.declare_domains(model)
    model.metadata_props.add(key=wire.MANIFEST_KEY, value=encode(program.manifest))
    for key, value in grain.metadata(program).items():
        model.metadata_props.add(key=key, value=value)
    wire.write(Path(path), model, program.state | program.constants, seal=True)


def _step_outputs(
    method: MethodManifest, state: Mapping[str, Port]
) -> StepResults[tuple[str, Port]]:
    """The name and type that each result of a step has in the model."""
    return StepResults(
        outputs=[(port.name, port) for port in method.outputs],
        gradients={fqn: (f"{fqn}_grad", state[fqn]) for fqn in method.parameters},
        updates={fqn: (f"{fqn}_new", state[fqn]) for fqn in method.buffers},
    )


def rewrite(program: LoadedProgram, path: Path) -> None:
    """Write a program that `read` gave, with the values that its state has now."""
    model = next(iter(program.training.values())).model
    wire.write(path, model, program.state | program.constants, seal=True)


def read(source: Path | bytes) -> LoadedProgram:
    blob = Blob(source, "the given model")
    metadata = wire.check(blob)
    if wire.MANIFEST_KEY not in metadata or wire.FOLDER_KEY in metadata:
        raise _not_trainable(blob, part_of_folder=bool(metadata))
    manifest = decode(metadata[wire.MANIFEST_KEY], blob.name)
    model, tensors, blobs = wire.read(blob)
    state = copied(take_state(manifest.state, tensors, blob.name), blobs)
    constants = settled({n: a for n, a in tensors.items() if n not in state}, blobs)
    training, evaluation = _runnables(model, manifest, blob.name)
    mapped = blobs if any(map(is_view, constants.values())) else []
    grains = grain.read(metadata)
    return LoadedProgram(manifest, training, evaluation, state, constants, mapped, grains)


def take_state(ports: Iterable[Port], tensors: Mapping[str, Array], file: str) -> dict[str, Array]:
    """The tensors for `ports`, which must all be there with their shapes and dtypes."""
    for port in ports:
        found = tensors.get(port.name)
        if found is None or edit.array_port(port.name, found) != port:
            came = "is missing" if found is None else f"is {found.dtype} with shape {found.shape}"
            raise ArtifactError(
                f"{file} holds the weights of another model: {port.name!r} must be {port.dtype} "
                f"with shape {port.shape}, but {came}. Use the files of one export together."
            )
    return {port.name: tensors[port.name] for port in ports}


def _runnables(
    model: ModelProto, manifest: Manifest, file: str
) -> tuple[dict[str, Runnable], dict[str, Runnable]]:
    methods = manifest.methods.values()
    takes = len(manifest.state) + sum(len(method.inputs) for method in methods)
    gives = sum(step_length(method) + len(method.eval_outputs) for method in methods)
    if (len(model.graph.input), len(model.graph.output)) != (takes, gives):
        raise tables_disagree(file)
    inputs = (info.name for info in model.graph.input)
    outputs = (info.name for info in model.graph.output)
    training, evaluation = {}, {}
    for name, method in manifest.methods.items():
        given = {port.name: next(inputs) for port in method.inputs}
        flat = list(itertools.islice(outputs, step_length(method)))
        step = split_step(flat, method.parameters, method.buffers)
        named = {port.name: x for port, x in zip(method.outputs, step.outputs, strict=True)}
        if method.trains:
            training[name] = Runnable(model, given, named, step.gradients, step.updates)
        results = {port.name: next(outputs) for port in method.eval_outputs}
        evaluation[name] = Runnable(model, given, results)
    return training, evaluation


def tables_disagree(file: str) -> ArtifactError:
    return ArtifactError(
        f"the training tables of {file} disagree with its graph's inputs and outputs. Export the "
        "model again."
    )


def _not_trainable(blob: Blob, *, part_of_folder: bool) -> ArtifactError:
    if part_of_folder or blob.data.find(b"_grad.accumulation.buffer") >= 0:
        return ArtifactError(
            f"{blob.name} is one file of ONNX Runtime's training artifacts, and has no weights. "
            "Pass their folder, or trainmod.OrtArtifacts(checkpoint=..., training_model=...)."
        )
    return ArtifactError(
        f"{blob.name} is an inference-only ONNX model, or a truncated one: it has no training "
        "graph. Read it with trainmod.from_onnx, add a loss, and write that with trainmod.export."
    )
