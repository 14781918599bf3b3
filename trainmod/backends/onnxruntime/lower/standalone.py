"""A standalone export's models as ONNX files, which share one file of external data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import onnx

from trainmod.arrays import ALIGNMENT, Array
from trainmod.backends.onnxruntime.format import edit, wire
from trainmod.backends.onnxruntime.lower import order
from trainmod.backends.onnxruntime.lower.builder import Names
from trainmod.backends.onnxruntime.lower.graph import lower_graph
from trainmod.io.standalone_folder import ENDING
from trainmod.ir.graph import Graph
from trainmod.ir.plain import PlainModel, PlainProgram, WrittenFiles

WEIGHTS = "weights.data"
# Shape inference reads the constants that are sizes, and cannot read external ones.
_INLINE_BYTES = 256
_LARGEST_INLINE = 1 << 20


def write(program: PlainProgram, folder: Path) -> WrittenFiles:
    """Write each model, and the frozen weights, into `folder`. This is not atomic."""
    public = {x["name"] for model in program.models.values() for x in model.inputs}
    public.update(name for model in program.models.values() for name in model.outputs)
    names = Names(reserved=public)
    models = {title: _lower(title, model, names) for title, model in program.models.items()}
    if program.in_order:
        for model in models.values():
            model.graph.node.extend(order.pins(model.graph.node, names))
    read = {title: _constants_of(model, names.constants) for title, model in models.items()}
    external = _external(read.values()) if program.shares_weights else {}
    offsets = _write_weights(folder / WEIGHTS, external) if external else {}
    files = {title: f"{title}.onnx" for title in models}
    for title, model in models.items():
        inline = {}
        for name, array in read[title].items():
            if name in offsets:
                model.graph.initializer.append(_reference(name, array, offsets[name]))
            else:
                inline[name] = array
        with open(folder / files[title], "wb") as file:
            file.writelines([*wire.pieces(model, inline), ENDING])
    return WrittenFiles(files, WEIGHTS if external else None, _options(program))


def _options(program: PlainProgram) -> dict[str, Any]:
    """The settings that a planned graph needs, all of which the C API has."""
    options: dict[str, Any] = {}
    if program.in_order:
        options["graph_optimization_level"] = "ORT_DISABLE_ALL"
    if program.has_budget:
        options["enable_mem_pattern"] = False
        options["config_entries"] = {"session.disable_prepacking": "1"}
    return options


def _lower(title: str, plain: PlainModel, names: Names) -> onnx.ModelProto:
    # The checks are results only for now, to learn which nodes they became.
    graph = Graph.of([*plain.graph.results, *plain.reasons], plain.graph)
    model = edit.new_model(title)
    model.graph.MergeFrom(lower_graph(title, plain, graph, (), {}, names))
    results = [info.name for info in model.graph.output]
    del model.graph.output[len(plain.outputs) :]
    _name_checks(model.graph, results[len(plain.graph.results) :], plain.reasons.values())
    if plain.fallback is not None:
        condition = results[len(plain.outputs)]
        _fall_back(model.graph, condition, plain.fallback["name"], names)
    edit.rename(model.graph, dict(zip(results, plain.outputs, strict=False)))
    edit.declare_domains(model)
    return model


def _name_checks(graph: onnx.GraphProto, checks: Iterable[str], reasons: Iterable[str]) -> None:
    """Name the Gather of each check for its reason: the runtime's error quotes that name."""
    writers = {name: node for node in graph.node for name in node.output}
    taken: set[str] = set()
    for name, reason in zip(checks, reasons, strict=True):
        while writers[name].op_type != "Gather":
            name = writers[name].input[-1]
        writers[name].name = edit.claim(f"trainmod: {reason}", taken)


def _fall_back(graph: onnx.GraphProto, condition: str, fallback: str, names: Names) -> None:
    """Put the node that writes the last output in an If, whose other branch gives `fallback`.

    A Where would go over the whole output three times more.
    """
    output = graph.output[-1]
    position = next(i for i, node in enumerate(graph.node) if output.name in node.output)
    branches = {}
    usual, unusual = graph.node.pop(position), edit.node("Identity", [fallback], "")
    for key, node in (("then_branch", unusual), ("else_branch", usual)):
        node.output[0] = names.fresh()
        result = onnx.ValueInfoProto(name=node.output[0], type=output.type)
        branches[key] = onnx.helper.make_graph([node], key, [], [result])
    graph.node.append(onnx.helper.make_node("If", [condition], [output.name], **branches))


def _constants_of(model: onnx.ModelProto, constants: Mapping[str, Array]) -> dict[str, Array]:
    read = (name for node in model.graph.node for name in edit.reads(node))
    return {name: constants[name] for name in read if name in constants}


def _external(models: Iterable[Mapping[str, Array]]) -> dict[str, Array]:
    """Of each model's constants, those to keep out of it: the shared, and the very large."""
    readers: Counter[str] = Counter()
    arrays: dict[str, Array] = {}
    for constants in models:
        readers.update(constants.keys())
        arrays |= constants
    return {
        name: array
        for name, array in arrays.items()
        if array.nbytes > (_INLINE_BYTES if readers[name] > 1 else _LARGEST_INLINE)
    }


def _write_weights(path: Path, arrays: Mapping[str, Array]) -> dict[str, int]:
    """Write `arrays` one after another, and return the offset of each."""
    offsets = {}
    with open(path, "wb") as file:
        for name, array in arrays.items():
            offsets[name] = file.tell()
            file.writelines([wire.raw(array).data, bytes(-array.nbytes % ALIGNMENT)])
    return offsets


def _reference(name: str, array: Array, offset: int) -> onnx.TensorProto:
    proto = edit.tensor_header(name, array)
    proto.data_location = onnx.TensorProto.EXTERNAL
    for key, value in (("location", WEIGHTS), ("offset", offset), ("length", array.nbytes)):
        proto.external_data.add(key=key, value=str(value))
    return proto
