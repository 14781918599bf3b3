"""Reading what `from_onnx` is given: a model, or ONNX Runtime's training artifacts."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from onnx import ModelProto, NodeProto, TensorProto, helper

from trainmod.backends.onnxruntime.format import edit, ort_checkpoint, wire
from trainmod.backends.onnxruntime.format.ort_checkpoint import OrtCheckpoint
from trainmod.backends.onnxruntime.format.training_api import (
    ACCUMULATOR,
    BUFFER_SUFFIX,
    FLAG_SUFFIX,
    RESET,
)
from trainmod.backends.onnxruntime.format.training_folder import CHECKPOINT, EVAL, TRAINING
from trainmod.backends.options import OrtArtifacts, as_file
from trainmod.errors import ArtifactError, quoted
from trainmod.io import kinds
from trainmod.io.blob import Blob

_READABLE = "Pass an .onnx model, or a folder of ONNX Runtime training artifacts."


@dataclass(frozen=True)
class Source:
    # What messages call it.
    name: str
    model: ModelProto
    # The values of those of the model's inputs that are weights.
    checkpoint: OrtCheckpoint | None = None


def read(source: Path | bytes | OrtArtifacts) -> Source:
    if isinstance(source, OrtArtifacts):
        return _read_artifacts(source)
    if isinstance(source, Path) and source.is_dir():
        return _read_artifacts(_files_in(source))
    name, model = _read_model(source, "the given model")
    if _computes_gradients(model):
        raise ArtifactError(
            f"{name} is one file of ONNX Runtime's training artifacts, and has no weights. Pass "
            "their folder, or trainmod.OrtArtifacts(checkpoint=..., training_model=...)."
        )
    return Source(name, model)


def _read_model(file: Path | bytes, role: str) -> tuple[str, ModelProto]:
    blob = Blob(file, role)
    wire.check(blob)
    return blob.name, wire.read_whole(blob)


def _files_in(folder: Path) -> OrtArtifacts:
    kinds.refuse_unusable_artifacts(folder)
    has_eval = os.path.lexists(folder / EVAL)
    if not has_eval and not os.path.lexists(folder / TRAINING):
        models = sorted(str(path.relative_to(folder)) for path in folder.glob("*.onnx"))
        advice = f"Pass one of its models: {quoted(models)}." if models else _READABLE
        raise ArtifactError(f"{folder} is a folder with neither {EVAL} nor {TRAINING}. {advice}")
    return OrtArtifacts(
        checkpoint=folder / CHECKPOINT,
        training_model=folder / (TRAINING if os.path.lexists(folder / TRAINING) else EVAL),
        eval_model=folder / EVAL if has_eval else None,
    )


def _read_artifacts(files: OrtArtifacts) -> Source:
    training_file = as_file(files.training_model, "training_model")
    name, training = _read_model(training_file, "the training model")
    model = training
    if files.eval_model is not None:
        name, model = _read_model(as_file(files.eval_model, "eval_model"), "the eval model")
        _train_as(training, model)
    if _computes_gradients(model):
        _keep_forward_pass(model)
    blob = Blob(as_file(files.checkpoint, "checkpoint"), "the checkpoint")
    checkpoint, _ = ort_checkpoint.read(blob)
    _check_weights(model, checkpoint, name, blob.name)
    return Source(name, model, checkpoint)


def _computes_gradients(model: ModelProto) -> bool:
    return any(node.op_type == ACCUMULATOR for node in model.graph.node)


def _keep_forward_pass(model: ModelProto) -> None:
    """Make a training model stand in for a missing eval model. Pruning drops its gradient nodes."""
    graph = model.graph
    for infos in (graph.input, graph.output):
        for index in reversed(range(len(infos))):
            name = infos[index].name
            if name.endswith((BUFFER_SUFFIX, FLAG_SUFFIX)) or name == RESET:
                del infos[index]
    for index in reversed(range(len(graph.node))):
        if graph.node[index].op_type == ACCUMULATOR:
            del graph.node[index]


def _train_as(training: ModelProto, model: ModelProto) -> None:
    """Switch on again, for training mode, the nodes that writing the eval model switched off."""
    trained = {node.output[0]: node for node in training.graph.node if node.output}
    uses_batch = {node.input[3] for node in trained.values() if _uses_batch_statistics(node)}
    drops = any(node.op_type == "Dropout" for node in trained.values())
    switch = edit.claim("training_mode", edit.tensor_names(model.graph))
    model.graph.initializer.append(helper.make_tensor(switch, TensorProto.BOOL, [], [True]))
    for node in model.graph.node:
        if node.op_type == "BatchNormalization" and not uses_batch.isdisjoint(node.input[3:4]):
            for entry in node.attribute:
                if entry.name == "training_mode":
                    entry.i = 1
        elif node.op_type == "Dropout" and len(node.input) == 3 and drops:
            node.input[2] = switch


def _uses_batch_statistics(node: NodeProto) -> bool:
    is_batch_norm = node.op_type in ("BatchNormalization", "BatchNormInternal")
    return is_batch_norm and len(node.input) > 3 and len(node.output) > 1


def _check_weights(model: ModelProto, checkpoint: OrtCheckpoint, name: str, source: str) -> None:
    tensors = checkpoint.trained | checkpoint.frozen
    inputs = {info.name: info.type.tensor_type.shape.dim for info in model.graph.input}
    problems = [f"the model has no weight {n!r}" for n in checkpoint.trained if n not in inputs]
    for weight in sorted(tensors.keys() & inputs.keys()):
        wanted, shape = [dim.dim_value for dim in inputs[weight]], list(tensors[weight].shape)
        if wanted and all(wanted) and wanted != shape:
            problems.append(f"{weight!r} must have the shape {wanted}, but has {shape}")
    if problems:
        raise ArtifactError(
            f"{source} is the checkpoint of another model than {name}: {problems[0]}. Use the "
            "files of one export together."
        )
