"""Training artifacts that other tools wrote, such as `generate_artifacts`, as a program of ours."""

from __future__ import annotations

import numpy as np

from trainmod.arrays import Array
from trainmod.backends.onnxruntime.foreign import gradient_shapes, guards, pool_gradients
from trainmod.backends.onnxruntime.format import edit
from trainmod.backends.onnxruntime.format.graphs import LoadedProgram, Runnable
from trainmod.backends.onnxruntime.format.ort_checkpoint import OrtCheckpoint
from trainmod.backends.onnxruntime.format.proto import GraphProto, ModelProto
from trainmod.backends.onnxruntime.format.training_api import (
    ACCUMULATOR,
    BUFFER_SUFFIX,
    FLAG_SUFFIX,
    RESET,
)
from trainmod.errors import ArtifactError
from trainmod.io.blob import Blob, copied, is_view, settled
from trainmod.module.manifest import Manifest, MethodManifest, Port

METHOD = "forward"


def foreign_program(
    training: tuple[ModelProto, str],
    evaluation: tuple[ModelProto, str] | None,
    checkpoint: OrtCheckpoint,
    blobs: list[Blob],
) -> LoadedProgram:
    """The program that these files hold. Each model comes with its file's name, and is edited."""
    model, file = training
    graph = model.graph
    tensors = checkpoint.trained | checkpoint.frozen
    gradients = _gradients(graph, file)
    _check_checkpoint(graph, gradients, checkpoint, file, blobs[0].name)
    inputs = _user_inputs(graph, tensors, file)
    outputs = tuple(
        edit.port_of(info, file) for info in graph.output if not info.name.endswith(FLAG_SUFFIX)
    )
    if not outputs:
        raise _wrong(file, "it gives no loss")
    _make_distinct(graph, gradients, tensors, {port.name for port in outputs})
    updates = _statistics(graph, checkpoint.frozen)
    ranges = guards.guard(graph, inputs, tensors)
    pool_gradients.replace_pool_gradients(graph, file)
    gradient_shapes.fit_gradients(model, [port.name for port in outputs], tensors)
    gradient_shapes.forget_sizes(graph)
    runnable = Runnable(model, _same(inputs), _same(outputs), gradients, updates)

    evaluations = {}
    eval_inputs: tuple[Port, ...] = ()
    eval_outputs: tuple[Port, ...] = ()
    if evaluation is not None:
        eval_model, eval_file = evaluation
        eval_graph = eval_model.graph
        _check_eval(eval_graph, tensors, eval_file)
        _use_running_statistics(eval_graph)
        eval_inputs = _user_inputs(eval_graph, tensors, eval_file)
        eval_outputs = tuple(edit.port_of(info, eval_file) for info in eval_graph.output)
        ranges += guards.guard(eval_graph, eval_inputs, tensors)
        gradient_shapes.forget_sizes(eval_graph)
        evaluations[METHOD] = Runnable(eval_model, _same(eval_inputs), _same(eval_outputs))

    state = copied({fqn: tensors[fqn] for fqn in (*gradients, *updates)}, blobs)
    constants = settled({name: a for name, a in tensors.items() if name not in state}, blobs)
    method = MethodManifest(
        inputs=inputs,
        outputs=outputs,
        eval_outputs=eval_outputs,
        inference_outputs=tuple(p.name for p in eval_outputs if p.name != outputs[0].name),
        needs={},
        parameters=tuple(gradients),
        buffers=tuple(updates),
        symbols={},
        conditions=(),
        index_ranges=tuple(dict.fromkeys(ranges)),
    )
    manifest = Manifest(
        {METHOD: method},
        tuple(edit.array_port(fqn, array) for fqn, array in state.items()),
        frozen_hash="",
        frozen_tensors=len(constants),
        frozen_values=sum(array.size for array in constants.values()),
        frozen_bytes=sum(array.nbytes for array in constants.values()),
    )
    mapped = blobs if any(map(is_view, constants.values())) else []
    return LoadedProgram(
        manifest,
        {METHOD: runnable},
        evaluations,
        state,
        constants,
        mapped,
        foreign=True,
        eval_inputs={METHOD: eval_inputs},
    )


def _same(ports: tuple[Port, ...]) -> dict[str, str]:
    return {port.name: port.name for port in ports}


def _wrong(file: str, problem: str) -> ArtifactError:
    return ArtifactError(
        f"{file} is not a usable training model: {problem}. Pass the training_model.onnx that "
        "generate_artifacts or trainmod.export wrote."
    )


def _gradients(graph: GraphProto, file: str) -> dict[str, str]:
    """FQN -> what its accumulator takes in, which is the gradient of one step alone."""
    added = {
        node.input[0]: node.input[1]
        for node in graph.node
        if node.op_type == ACCUMULATOR and len(node.input) > 1
    }
    names = [info.name for info in graph.input]
    buffers = [name for name in names if name.endswith(BUFFER_SUFFIX)]
    if not added:
        raise _wrong(file, "it computes no gradients, so it is an inference-only or eval model")
    gradients = {fqn: added[fqn + BUFFER_SUFFIX] for fqn in names if fqn + BUFFER_SUFFIX in added}
    if added.keys() != set(buffers) or len(gradients) != len(added):
        raise _wrong(file, "its gradient buffers disagree with its weights and outputs")
    return gradients


def _fits(port: Port, array: Array) -> bool:
    return (port.dtype, len(port.shape)) == (array.dtype.name, array.ndim) and all(
        isinstance(extent, str) or extent == size or not size
        for extent, size in zip(port.shape, array.shape, strict=True)
    )


def _check_checkpoint(
    graph: GraphProto, gradients: dict[str, str], checkpoint: OrtCheckpoint, file: str, source: str
) -> None:
    tensors = checkpoint.trained | checkpoint.frozen
    problems = [f"it lacks the trained weight {n!r}" for n in gradients if n not in tensors]
    among_weights = False
    for info in graph.input:
        name = info.name
        if name in tensors:
            among_weights = True
            port, array = edit.port_of(info, file), tensors[name]
            if not _fits(port, array):
                problems.append(
                    f"{name!r} must be {port.dtype} with shape {port.shape}, but is {array.dtype} "
                    f"with shape {array.shape}"
                )
        elif name == RESET or name.endswith(BUFFER_SUFFIX):
            among_weights = False
        elif among_weights and graph.input[0].name not in tensors:
            problems.append(f"it lacks the weight {name!r}")  # the user's inputs came before it
    problems += [
        f"it trains {fqn!r}, for which the model has no gradient"
        for fqn in checkpoint.trained
        if fqn not in gradients
    ]
    problems += [
        f"it freezes {n!r}, which the model trains" for n in gradients if n in checkpoint.frozen
    ]
    if problems:
        raise ArtifactError(
            f"{source} is the checkpoint of another model than {file}: {problems[0]}. Use the "
            "files of one export together."
        )


def _check_eval(graph: GraphProto, tensors: dict[str, Array], file: str) -> None:
    weights = [info for info in graph.input if info.name in tensors]
    if any(node.op_type == ACCUMULATOR for node in graph.node):
        problem = "it is a training model"
    elif not graph.output or not weights:
        problem = "it takes none of the checkpoint's weights"
    elif not all(_fits(edit.port_of(info, file), tensors[info.name]) for info in weights):
        problem = "its weights have other shapes than the checkpoint's"
    else:
        return
    raise ArtifactError(
        f"{file} is not the eval model of these artifacts: {problem}. Use the files of one export "
        "together."
    )


def _user_inputs(graph: GraphProto, tensors: dict[str, Array], file: str) -> tuple[Port, ...]:
    given = {*tensors, RESET, *(entry.name for entry in graph.initializer)}
    return tuple(
        edit.port_of(info, file)
        for info in graph.input
        if info.name not in given and not info.name.endswith(BUFFER_SUFFIX)
    )


def _make_distinct(
    graph: GraphProto, gradients: dict[str, str], tensors: dict[str, Array], outputs: set[str]
) -> None:
    """Give each gradient a tensor of its own, in its weight's shape, to bind its array to."""
    free = {name for node in graph.node for name in node.output} - outputs
    taken = edit.tensor_names(graph)
    for fqn, name in gradients.items():
        # An accumulator does not mind a scalar where its weight has the shape [1].
        if name not in free or tensors[fqn].size == 1:
            gradients[fqn] = edit.claim(f"{fqn}_grad", taken)
            shape = edit.claim(f"{fqn}_shape", taken)
            graph.initializer.append(edit.tensor(shape, np.array(tensors[fqn].shape, np.int64)))
            graph.node.append(edit.node("Reshape", [name, shape], gradients[fqn]))
        free.discard(name)


def _statistics(graph: GraphProto, frozen: dict[str, Array]) -> dict[str, str]:
    """FQN -> new value of each running mean and variance, which upstream overwrites in place."""
    updates: dict[str, str] = {}
    taken = edit.tensor_names(graph)
    for node in graph.node:
        if node.op_type in ("BatchNormInternal", "BatchNormalization") and len(node.output) >= 3:
            for position, fqn in enumerate(node.input[3:5], start=3):
                if fqn in frozen:
                    node.input[position] = updates.get(fqn, fqn)  # a layer may be used twice
                    name = node.output[position - 2] or edit.claim(f"{fqn}_new", taken)
                    updates[fqn] = node.output[position - 2] = name
    return updates


def _use_running_statistics(graph: GraphProto) -> None:
    """generate_artifacts leaves BatchNorm's training outputs on, which the runtime then refuses."""
    read = {name for node in graph.node for name in edit.reads(node)}
    read.update(info.name for info in graph.output)
    for node in graph.node:
        if node.op_type != "BatchNormalization" or edit.attribute(node, "training_mode", 0):
            continue
        if read.isdisjoint(node.output[1:]):
            del node.output[1:]


def seed_dropout(model: ModelProto, seed: int) -> None:
    """Without a seed of its own, a Dropout node draws from one generator for the whole process."""
    for index, node in enumerate(edit.all_nodes(model.graph.node)):
        if node.op_type == "Dropout":
            kept = [entry for entry in node.attribute if entry.name != "seed"]
            seeded = edit.node("", [], "", seed=(seed * 1_000_003 + index) % (2**31 - 1))
            seeded.attribute.extend(kept)
            del node.attribute[:]
            node.attribute.extend(seeded.attribute)
