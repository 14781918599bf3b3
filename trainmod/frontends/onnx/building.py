"""The steps of `from_onnx`: read, parse, check, find the weights, and build the module."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

from trainmod.arrays import Array
from trainmod.backends.options import OrtArtifacts
from trainmod.errors import ArtifactError, ExportError, InputError, quoted
from trainmod.frontends.onnx import dtypes, layers, names, rewrites, source
from trainmod.frontends.onnx.graph import Graph, UnsupportedError
from trainmod.frontends.onnx.module import OnnxModule
from trainmod.frontends.onnx.operators import table
from trainmod.frontends.onnx.parsing import MalformedError, Parser
from trainmod.frontends.onnx.plan import Input, Plan
from trainmod.frontends.onnx.uses import Uses
from trainmod.frontends.onnx.values import MOST_KNOWN, Known
from trainmod.frontends.onnx.weights import find_weights, torch_buffers


def build(given: Path | bytes | OrtArtifacts, outputs: Sequence[str] | None) -> OnnxModule:
    found = source.read(given)
    model, checkpoint = found.model, found.checkpoint
    _check_opset(found)
    parser = Parser(model.functions)
    by_torch = model.producer_name == "pytorch"
    try:
        graph = parser.model(model)
        constants, initializers = parser.constants, parser.initializers
        saved = checkpoint.trained | checkpoint.frozen if checkpoint else {}
        constants.update({name: saved[name] for name in graph.inputs if name in saved})
        initializers.update(saved)
        graph.inputs = [name for name in graph.inputs if name not in saved]
        graph = graph.pruned(_chosen(graph, constants, outputs))
        rewrites.lift_coefficients(graph, constants, initializers)
        rewrites.note_quantised_types(graph, constants)
        if by_torch and not checkpoint:
            rewrites.separate_equal_weights(graph, constants, initializers)
        for node in graph.all_nodes():
            table.prepare(node)
    except MalformedError as error:
        raise ArtifactError(
            f"{found.name} is damaged: {error}. Copy it again, or export the model again."
        ) from error

    read, uses = graph.reads(), Uses(graph)
    constants = {name: array for name, array in constants.items() if name in read}
    weights = find_weights(constants, initializers, uses, by_torch=by_torch)
    weights -= torch_buffers(model)
    trained = weights
    if checkpoint:
        trained = checkpoint.trained.keys() & read
        weights = (weights & saved.keys()) | trained
    inputs = _inputs(model, graph, uses)
    module = OnnxModule(Plan(graph=graph, inputs=inputs, known={}, paths={}, floats={}))
    _store(module, constants, uses, weights, initializers)
    for name in weights - trained:
        module.get_parameter(module.plan.paths[name]).requires_grad_(False)
    layers.make_linear_layers(module, module.plan, uses, weights)
    return module


def _check_opset(found: source.Source) -> None:
    newest = onnx.defs.onnx_opset_version()
    for entry in found.model.opset_import:
        if entry.domain in ("", "ai.onnx") and entry.version > newest:
            raise ExportError(
                f"{found.name} has opset {entry.version}, but onnx {onnx.__version__} knows them "
                f"only up to {newest}. Run `pip install --upgrade onnx`."
            )


def _chosen(graph: Graph, constants: Collection[str], outputs: Sequence[str] | None) -> list[str]:
    if outputs is None:
        if not graph.outputs:
            raise MalformedError("it has no outputs")
        return graph.outputs
    made = {node.name: node.outputs for node in graph.nodes}
    tensors = {*graph.inputs, *constants, *(x for node in graph.nodes for x in node.outputs if x)}
    for name in outputs:
        if name not in tensors:
            close = made.get(name) or difflib.get_close_matches(name, tensors) or graph.outputs
            raise InputError(
                f"outputs names {name!r}, which is not a tensor of the graph. Did you mean "
                f"{quoted(close)}?"
            )
    return list(outputs)


@contextlib.contextmanager
def _refusing(name: str, uses: Uses) -> Iterator[None]:
    """Lay a tensor that is not supported to a node that reads it."""
    try:
        yield
    except UnsupportedError as error:
        if uses.of[name]:
            raise uses.of[name][-1].node.unsupported(str(error)) from None
        raise ExportError(f"the Constant node {name!r} is not supported: {error}.") from None


def _inputs(model: onnx.ModelProto, graph: Graph, uses: Uses) -> list[Input]:
    types = {info.name: info.type for info in model.graph.input}
    read = graph.reads()
    ports: list[Input] = []
    for name in graph.inputs:
        is_optional = types[name].HasField("optional_type")
        kind = types[name].optional_type.elem_type if is_optional else types[name]
        is_sequence = kind.HasField("sequence_type")
        tensor = (kind.sequence_type.elem_type if is_sequence else kind).tensor_type
        with _refusing(name, uses):
            dtype = dtypes.dtype_of(tensor.elem_type) if name in read and tensor.elem_type else None
        taken = {*(port.identifier for port in ports), *graph.inputs} - {name}
        port = Input(
            name=name,
            identifier=names.identifier(name, taken),
            dtype=dtype,
            # Tools write an empty shape for an unknown one too.
            rank=len(tensor.shape.dim) or None,
            is_sequence=is_sequence,
            is_needed=name in read and not is_optional,
        )
        ports.append(port)
    return ports


def _store(
    module: OnnxModule,
    constants: Mapping[str, Array],
    uses: Uses,
    weights: Collection[str],
    initializers: Collection[str],
) -> None:
    """Make each constant a parameter, a buffer or a `Known`."""
    plan, paths = module.plan, names.Paths()
    # Those that the file names come first, and keep their names.
    for name in sorted(constants, key=names.is_generated):
        with _refusing(name, uses):
            tensor = dtypes.tensor_of(constants[name])
        is_weight = name in weights
        is_state = name in uses.fixed and name in initializers and tensor.ndim > 0
        if not (is_weight or is_state) and tensor.numel() <= MOST_KNOWN:
            plan.known[name] = Known.read(tensor)
            continue
        plan.paths[name] = paths.claim(names.suggest(name, uses, constants))
        if is_weight:
            # Small updates would be lost in half precision.
            plan.floats[tensor.dtype] = torch.promote_types(tensor.dtype, torch.float32)
        _register(module, plan.paths[name], tensor, is_weight=is_weight)
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.data = tensor.data.to(plan.floats.get(tensor.dtype, tensor.dtype))


def _register(module: nn.Module, path: str, tensor: Tensor, *, is_weight: bool) -> None:
    *parents, leaf = path.split(".")
    for name in parents:
        if not hasattr(module, name):
            module.add_module(name, nn.Module())
        module = module.get_submodule(name)
    if is_weight:
        module.register_parameter(leaf, nn.Parameter(tensor))
    else:
        module.register_buffer(leaf, tensor)
