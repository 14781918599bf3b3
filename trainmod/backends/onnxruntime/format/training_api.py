"""Our graphs as ONNX Runtime's own training Module takes them, and back.

The Module feeds every tensor of the checkpoint as an input, to the eval graph by position. It
collects gradients through accumulator nodes, and hides each output whose name is a gradient's.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from trainmod.arrays import Array
from trainmod.backends.onnxruntime.format import edit
from trainmod.backends.onnxruntime.format.graphs import OnnxProgram, Runnable
from trainmod.backends.onnxruntime.format.proto import GraphProto, ModelProto, NodeProto
from trainmod.backends.onnxruntime.format.single_file import tables_disagree
from trainmod.io.blob import MAP_ABOVE, QUANTISED, SMALL
from trainmod.module.manifest import Manifest, MethodManifest, Port
from trainmod.module.signature import split_step

ACCUMULATOR = "InPlaceAccumulatorV2"
BUFFER_SUFFIX = "_grad.accumulation.buffer"
FLAG_SUFFIX = "_grad.accumulation.out"
RESET = "lazy_reset_grad"

# What the graph proper reads a buffer as, and what it writes the buffer's new value to.
_OLD, _NEW = "trainmod/old/", "trainmod/new/"
_TRUE = "trainmod/true"


def trained_names(manifest: Manifest) -> list[str]:
    names = {fqn for method in manifest.methods.values() for fqn in method.parameters}
    return [port.name for port in manifest.state if port.name in names]


def stored_ports(manifest: Manifest) -> list[Port]:
    """The state as the checkpoint holds it: the Module can update only float32."""
    return [Port(port.name, port.shape, "float32") for port in manifest.state]


def checkpointed(constants: Mapping[str, Array]) -> dict[str, Array]:
    """The constants that go in the checkpoint, as frozen parameters. The rest go in the graphs.

    The Module copies all its parameters to or from a flat buffer only if all are float32. So other
    types stay out, unless repeating them in each graph would cost too much: a quantised base is
    there to be small.
    """
    others = [array for array in constants.values() if array.dtype != np.float32]
    quantised = sum(array.nbytes for array in others if array.dtype.name in QUANTISED)
    only_float32 = quantised <= SMALL and sum(array.nbytes for array in others) <= MAP_ABOVE
    return {
        name: array
        for name, array in constants.items()
        if _is_weight(name, array) and (array.dtype == np.float32 or not only_float32)
    }


def _is_weight(name: str, array: Array) -> bool:
    """Shapes, axes and scalars stay in the graphs, where the runtime needs them to be constant."""
    return array.size > 16 or array.ndim > 1 or ("." in name and array.dtype != np.int64)


def eval_model(program: OnnxProgram, name: str, frozen: Mapping[str, Array]) -> ModelProto:
    """Method `name`'s eval model. The `frozen` constants are in the checkpoint."""
    method, graphs = program.manifest.methods[name], program.methods[name]
    model = _model(program, method, graphs.evaluation, method.eval_outputs, frozen, "eval")
    edit.declare_domains(model)
    return model


def training_model(program: OnnxProgram, name: str, frozen: Mapping[str, Array]) -> ModelProto:
    """Method `name`'s training model. The `frozen` constants are in the checkpoint."""
    method, graphs = program.manifest.methods[name], program.methods[name]
    training = _model(program, method, graphs.training, method.outputs, frozen, "training")

    graph = training.graph
    state = {port.name: port for port in stored_ports(program.manifest)}
    # The runtime's Optimizer updates every trained weight, so those of other methods get zeros.
    for fqn in trained_names(program.manifest):
        graph.input.append(edit.value_info(fqn + BUFFER_SUFFIX, state[fqn]))
    graph.input.append(edit.value_info(RESET, Port(RESET, (1,), "bool")))

    def accumulate(fqn: str, inputs: list[str]) -> None:
        flag = fqn + FLAG_SUFFIX
        graph.node.append(edit.node(ACCUMULATOR, inputs, flag, domain=edit.MICROSOFT))
        graph.output.append(edit.value_info(flag, Port(flag, (1,), "bool")))

    flat = [info.name for info in graphs.training.output]
    results = split_step(flat, method.parameters, method.buffers)
    for fqn, gradient in results.gradients.items():
        accumulate(fqn, [fqn + BUFFER_SUFFIX, gradient, RESET])
    updates = results.updates
    edit.rename(graph, {tensor: _NEW + fqn for fqn, tensor in updates.items()})
    if updates:
        graph.initializer.append(edit.tensor(_TRUE, np.array(True)))
    for fqn in updates:
        cast, ordered = f"trainmod/cast/{fqn}", f"trainmod/ordered/{fqn}"
        graph.node.append(edit.node("Cast", [_NEW + fqn], cast, to=edit.type_code("float32")))
        # Depending on the copy keeps the overwrite from running before the buffer is read.
        graph.node.append(edit.node("Where", [_TRUE, cast, f"trainmod/copy/{fqn}"], ordered))
        accumulate(fqn, [fqn, ordered, _TRUE])

    edit.declare_domains(training)
    return training


def _model(
    program: OnnxProgram,
    method: MethodManifest,
    source: GraphProto,
    outputs: Sequence[Port],
    frozen: Mapping[str, Array],
    role: str,
) -> ModelProto:
    model = edit.new_model(role)
    graph = model.graph
    body = GraphProto(node=source.node)
    used = edit.tensor_names(body)
    taken = (used | {*program.state, *program.constants}) - {port.name for port in method.inputs}

    def public(name: str) -> str:
        is_reserved = name.endswith(("_grad", BUFFER_SUFFIX, FLAG_SUFFIX))
        return edit.claim(f"{name}_" if is_reserved else name, taken)

    names = {port.name: public(port.name) for port in method.inputs}
    graph.input.extend(edit.value_info(names[port.name], port) for port in method.inputs)
    for info, port in zip(source.output, outputs, strict=False):
        names[info.name] = public(f"{port.name}_out" if port.name in names else port.name)
        graph.output.append(edit.value_info(names[info.name], port))
    graph.input.extend(edit.value_info(p.name, p) for p in stored_ports(program.manifest))
    graph.input.extend(edit.value_info(n, edit.array_port(n, a)) for n, a in frozen.items())
    for name, array in program.constants.items():
        if name in used and name not in frozen:
            graph.initializer.append(edit.tensor(name, array))

    trained = set(trained_names(program.manifest))
    for port in program.manifest.state:
        fqn = port.name
        if fqn not in trained and (fqn in used or (role == "training" and fqn in method.buffers)):
            names[fqn] = _OLD + fqn
            graph.node.extend(_reader(port))
    edit.rename(body, names)
    graph.node.extend(body.node)
    return model


def _reader(port: Port) -> list[NodeProto]:
    """Nodes that read a buffer through a copy, since the step overwrites it in place."""
    copy = f"trainmod/copy/{port.name}"
    return [
        edit.node("Max", [port.name, port.name], copy),  # the runtime would remove an Identity
        edit.node("Cast", [copy], _OLD + port.name, to=edit.type_code(port.dtype)),
    ]


def unwrap(model: ModelProto, method: MethodManifest, file: str, *, training: bool) -> Runnable:
    """The graph inside a training or eval model. This edits `model`."""
    graph = model.graph
    gradients, buffers = {}, {}
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == ACCUMULATOR and len(node.input) > 1:
            gradients[node.input[0].removesuffix(BUFFER_SUFFIX)] = node.input[1]
        elif node.op_type == "Cast" and node.output and node.output[0].startswith(_OLD):
            buffers[node.output[0]] = node.output[0].removeprefix(_OLD)
            del graph.node[index]
    edit.rename(graph, buffers)

    ports = method.outputs if training else method.eval_outputs
    hidden = (*method.parameters, *method.buffers) if training else ()
    if (
        len(graph.input) < len(method.inputs)
        or len(graph.output) != len(ports) + len(hidden)
        or gradients.keys() != set(hidden)
    ):
        raise tables_disagree(file)
    return Runnable(
        model,
        {port.name: info.name for port, info in zip(method.inputs, graph.input, strict=False)},
        {port.name: info.name for port, info in zip(ports, graph.output, strict=False)},
        {fqn: gradients[fqn] for fqn in method.parameters if training},
        {fqn: _NEW + fqn for fqn in method.buffers if training},
    )
