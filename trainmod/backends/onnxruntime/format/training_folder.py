"""The `onnxruntime-training` backend's artifact: ONNX Runtime's folder of training artifacts."""

from __future__ import annotations

import dataclasses
import os
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np

from trainmod.arrays import Array, aligned_copy
from trainmod.backends.onnxruntime.format import (
    edit,
    grain,
    optimizer_model,
    ort_checkpoint,
    training_api,
    wire,
)
from trainmod.backends.onnxruntime.format.graphs import IR_VERSION, LoadedProgram, OnnxProgram
from trainmod.backends.onnxruntime.format.ort_checkpoint import OptimizerState, OrtCheckpoint
from trainmod.backends.onnxruntime.format.proto import ModelProto
from trainmod.backends.onnxruntime.format.single_file import take_state
from trainmod.errors import ArtifactError
from trainmod.io import atomic
from trainmod.io.blob import Blob, copied, is_view, settled
from trainmod.module.manifest import Manifest, decode, encode
from trainmod.module.optimizer_record import OptimizerRecord

CHECKPOINT = "checkpoint"
TRAINING = "training_model.onnx"
EVAL = "eval_model.onnx"
OPTIMIZER = "optimizer_model.onnx"

# Names in the checkpoint's properties, which upstream tools keep when they rewrite it.
_FROZEN_HASH = "trainmod.frozen_hash"
_EXACT = "trainmod.exact/"
_FIRST_METHOD_ONLY = "trainmod.first_method_only"

# Takes the training model and any eval model, each with its file's name, and the checkpoint.
ForeignReader: TypeAlias = Callable[
    [tuple[ModelProto, str], tuple[ModelProto, str] | None, OrtCheckpoint, list[Blob]],
    LoadedProgram,
]


@dataclass(frozen=True)
class Folder:
    program: LoadedProgram
    # File name -> model as it was read, serialized.
    models: dict[str, bytes]
    trained: tuple[str, ...]
    properties: dict[str, int | float | str]
    optimizer_state: OptimizerState | None
    # The files that the optimizer's state is still in.
    optimizer_blobs: list[Blob]


def _file(name: str, method_number: int) -> str:
    return name.replace(".onnx", f".method-{method_number}.onnx") if method_number else name


def write(program: OnnxProgram, path: str | os.PathLike[str]) -> None:
    """Make the folder `path`, which `atomic.staged` should have given."""
    frozen = training_api.checkpointed(program.constants)
    text = encode(program.manifest)
    models = {OPTIMIZER: optimizer_model.build(OptimizerRecord("adamw"))}
    for number, (method, described) in enumerate(program.manifest.methods.items()):
        wrapped = {EVAL: training_api.eval_model(program, method, frozen)}
        if described.trains:
            wrapped[TRAINING] = training_api.training_model(program, method, frozen)
        for name, model in wrapped.items():
            models[_file(name, number)] = model
            model.metadata_props.add(key=wire.FOLDER_KEY, value=_tie(text, _file(name, number)))
    models[TRAINING].metadata_props.add(key=wire.MANIFEST_KEY, value=text)
    for key, value in grain.metadata(program).items():
        models[TRAINING].metadata_props.add(key=key, value=value)
    properties = {_FROZEN_HASH: program.manifest.frozen_hash}
    trained = training_api.trained_names(program.manifest)
    _write(Path(path), models, _checkpoint(trained, program.state, frozen, properties))


def _tie(manifest_text: bytes, file: str) -> str:
    return f"{file}:{zlib.crc32(manifest_text):08x}"


def rewrite(folder: Folder, path: Path, optimizer: OptimizerRecord | None) -> None:
    """Make the folder `path` from one that `read` gave, with the values that its state has now."""
    program = folder.program
    models = {name: ModelProto.FromString(data) for name, data in folder.models.items()}
    state, frozen = program.state, program.constants
    if program.foreign:  # its buffers already have the types that its graphs declare
        frozen = frozen | {fqn: array for fqn, array in state.items() if fqn not in folder.trained}
        state = {fqn: state[fqn] for fqn in folder.trained}
    checkpoint = _checkpoint(folder.trained, state, frozen, folder.properties)
    if optimizer is not None:
        models[OPTIMIZER] = optimizer_model.build(optimizer)
        stored = optimizer_model.state(optimizer, checkpoint.trained)
        checkpoint = dataclasses.replace(checkpoint, optimizer=stored)
    _check_remaining(atomic.destination_of(path), models, folder.properties)
    _write(path, models, checkpoint)


def _check_remaining(
    destination: Path, models: Mapping[str, ModelProto], properties: Mapping[str, object]
) -> None:
    """Refuse a folder where another model's graphs would remain, and be read as this one's."""
    read_too = [EVAL, OPTIMIZER]
    if _FIRST_METHOD_ONLY in properties:
        read_too += [_file(TRAINING, 1), _file(EVAL, 1)]
    remaining = [n for n in read_too if n not in models and os.path.lexists(destination / n)]
    if not remaining or not (destination / TRAINING).is_file():
        return
    there = wire.read_whole(Blob(destination / TRAINING, "the training model"))
    ours = models[TRAINING]
    if there.graph != ours.graph or there.metadata_props != ours.metadata_props:
        raise ArtifactError(
            f"{destination} holds {' and '.join(remaining)} of another model, which this module "
            "has nothing to replace with. Save to a new folder, or delete what you do not need."
        )


def _checkpoint(
    trained_names: Iterable[str],
    state: Mapping[str, Array],
    frozen: Mapping[str, Array],
    properties: Mapping[str, int | float | str],
) -> OrtCheckpoint:
    trained = {fqn: state[fqn] for fqn in trained_names}
    buffers = {}
    kept = {name: value for name, value in properties.items() if not name.startswith(_EXACT)}
    for fqn in state:
        if fqn in trained:
            continue
        with np.errstate(all="ignore"):
            buffers[fqn] = state[fqn].astype(np.float32)
            if buffers[fqn].astype(state[fqn].dtype).tobytes() != state[fqn].tobytes():
                kept[_EXACT + fqn] = state[fqn].tobytes().hex()
    return OrtCheckpoint(trained, buffers | dict(frozen), None, kept)


def _write(path: Path, models: Mapping[str, ModelProto], checkpoint: OrtCheckpoint) -> None:
    path.mkdir()
    ort_checkpoint.write(checkpoint, path / CHECKPOINT)
    for name, model in models.items():
        # generate_artifacts stamps its optimizer with a version that its own runtime refuses.
        model.ir_version = min(model.ir_version, IR_VERSION)
        wire.write(path / name, model, {}, seal=True)


def read(source: Path | Mapping[str, Path | bytes], *, read_foreign: ForeignReader) -> Folder:
    """Read a folder, or its files given by their usual names.

    `read_foreign` makes the program if another tool wrote them.
    """
    models: dict[str, bytes] = {}

    def open_file(name: str) -> Blob:
        role = name.removesuffix(".onnx").replace("_", " ")
        return Blob(source / name if isinstance(source, Path) else source[name], f"the {role}")

    def has(name: str) -> bool:
        return os.path.lexists(source / name) if isinstance(source, Path) else name in source

    def open_model(name: str) -> _Model:
        blob = open_file(name)
        metadata = wire.check(blob)
        model = wire.read_whole(blob)
        models[name] = model.SerializeToString()
        return _Model(blob.name, model, metadata)

    training = open_model(TRAINING)
    checkpoint, blobs = ort_checkpoint.read(open_file(CHECKPOINT))
    graphs = {TRAINING: training}
    if has(EVAL):
        graphs[EVAL] = open_model(EVAL)
    if has(OPTIMIZER):
        open_model(OPTIMIZER)

    if wire.MANIFEST_KEY in training.metadata and wire.FOLDER_KEY in training.metadata:
        text = training.metadata[wire.MANIFEST_KEY]
        manifest = decode(text, training.file)
        if not isinstance(source, Path) and len(manifest.methods) > 1:
            checkpoint.properties[_FIRST_METHOD_ONLY] = 1  # which a save then passes on
        for number, method in list(enumerate(manifest.methods.values()))[1:]:
            main = _file(TRAINING if method.trains else EVAL, number)
            if has(main) or _FIRST_METHOD_ONLY not in checkpoint.properties:
                graphs[main] = open_model(main)
                if method.trains and has(_file(EVAL, number)):
                    graphs[_file(EVAL, number)] = open_model(_file(EVAL, number))
        program = _own_program(manifest, text, graphs, checkpoint, blobs)
    else:
        evaluation = graphs.get(EVAL)
        program = read_foreign(
            (training.model, training.file),
            (evaluation.model, evaluation.file) if evaluation else None,
            checkpoint,
            blobs,
        )
    state = checkpoint.optimizer
    is_mapped = False
    if state is not None:
        moments = {kind: settled(table, blobs) for kind, table in state.moments.items()}
        state = dataclasses.replace(state, moments=moments)
        is_mapped = any(is_view(x) for table in moments.values() for x in table.values())
    trained = tuple(fqn for fqn in checkpoint.trained if fqn in program.state)
    return Folder(
        program=program,
        models=models,
        trained=trained,
        properties=checkpoint.properties,
        optimizer_state=state,
        optimizer_blobs=blobs if is_mapped else [],
    )


@dataclass(frozen=True)
class _Model:
    file: str
    model: ModelProto
    metadata: dict[str, str]


def _own_program(
    manifest: Manifest,
    text: str,
    graphs: Mapping[str, _Model],
    checkpoint: OrtCheckpoint,
    blobs: list[Blob],
) -> LoadedProgram:
    for name, given in graphs.items():
        if given.metadata.get(wire.FOLDER_KEY) != _tie(text.encode(), name):
            raise ArtifactError(
                f"{given.file} is not the {name} of this export: it belongs to another model, or "
                "has another role. Use the files of one export together."
            )
    file = blobs[0].name
    if checkpoint.properties.get(_FROZEN_HASH, manifest.frozen_hash) != manifest.frozen_hash:
        raise ArtifactError(
            f"{file} is the checkpoint of another model, whose frozen weights differ. Use the "
            "files of one export together."
        )
    tensors = checkpoint.trained | checkpoint.frozen
    state = copied(take_state(training_api.stored_ports(manifest), tensors, file), blobs)
    for port in manifest.state:
        if port.dtype != "float32":
            exact = checkpoint.properties.get(_EXACT + port.name)
            state[port.name] = _restored(state[port.name], port.dtype, exact)
    first = next(iter(manifest.methods.values()))
    frozen = [
        edit.port_of(info, graphs[TRAINING].file, least=0)
        for info in graphs[TRAINING].model.graph.input[len(first.inputs) + len(state) :]
        if info.name != training_api.RESET and not info.name.endswith(training_api.BUFFER_SUFFIX)
    ]
    constants = settled(take_state(frozen, tensors, file), blobs)

    methods, training, evaluation = {}, {}, {}
    for number, (name, method) in enumerate(manifest.methods.items()):
        if graph := graphs.get(_file(TRAINING, number)):
            training[name] = training_api.unwrap(graph.model, method, graph.file, training=True)
            methods[name] = dataclasses.replace(
                method, eval_outputs=(), inference_outputs=(), needs={}
            )
        if graph := graphs.get(_file(EVAL, number)):
            evaluation[name] = training_api.unwrap(graph.model, method, graph.file, training=False)
            methods[name] = method
    mapped = blobs if any(map(is_view, constants.values())) else []
    manifest = dataclasses.replace(manifest, methods=methods)
    grains = grain.read(graphs[TRAINING].metadata)
    return LoadedProgram(manifest, training, evaluation, state, constants, mapped, grains)


def _restored(stored: Array, dtype: str, exact: object) -> Array:
    """A buffer in its own dtype: exactly as we saved it, unless upstream has since changed it."""
    with np.errstate(all="ignore"):
        try:
            values = np.frombuffer(bytes.fromhex(str(exact)), dtype).reshape(stored.shape)
        except ValueError:
            return aligned_copy(stored.astype(dtype))
        current = np.array_equal(values.astype(np.float32), stored, equal_nan=True)
        return aligned_copy(values if current else stored.astype(dtype))
