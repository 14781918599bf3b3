"""From ONNX's protobuf messages to a `Graph`, with the model's own functions written out."""

from __future__ import annotations

import ast
import graphlib
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, numpy_helper

from trainmod.arrays import Array
from trainmod.backends.onnxruntime.format import edit
from trainmod.frontends.onnx.graph import Graph, Node

_DEEPEST_CALL = 64
_CONSTANT_TYPES = {"value_float": np.float32, "value_floats": np.float32}


class MalformedError(Exception):
    """The graph breaks one of ONNX's rules."""


@dataclass(frozen=True)
class _Scope:
    # A tensor's name in the file -> its unique name.
    names: ChainMap[str, str]
    opsets: Mapping[str, int]
    # The attributes that a function was called with.
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)
    prefix: str = ""
    depth: int = 0


class Parser:
    def __init__(self, functions: Iterable[FunctionProto] = ()) -> None:
        # The values of all graphs' initializers and Constant nodes.
        self.constants: dict[str, Array] = {}
        self.initializers: set[str] = set()
        self._functions = {(f.domain, f.name, f.overload): f for f in functions}
        self._taken: set[str] = set()

    def model(self, model: onnx.ModelProto) -> Graph:
        """The model's graph, whose own tensors keep their names."""
        graph = model.graph
        own = {entry.name for entry in (*graph.input, *graph.initializer)}
        own.update(entry.values.name for entry in graph.sparse_initializer)
        own.update(name for node in graph.node for name in node.output)
        self._taken |= own
        return self._graph(graph, _Scope(ChainMap(), _opsets(model)), keeps_names=True)

    def function(self, function: FunctionProto, call: NodeProto) -> Graph:
        """The body of one of ONNX's own functions, for the node `call`."""
        scope = _Scope(ChainMap(), {})
        inputs = [self._define(name, scope) for name in dict.fromkeys(call.input)]
        nodes = self._inlined(function, call, scope, keeps_names=False)
        given = dict(zip(dict.fromkeys(call.input), inputs, strict=True))
        outputs = [scope.names.get(name, "") for name in call.output]
        return Graph([given[name] for name in call.input], nodes, list(filter(None, outputs)))

    def _define(self, name: str, scope: _Scope, keeps_names: bool = False) -> str:
        _check_text(name)
        if name in scope.names.maps[0]:
            raise MalformedError(f"it defines the tensor {name!r} twice")
        if name:
            unique = name if keeps_names else edit.claim(scope.prefix + name, self._taken)
            scope.names[name] = unique
        return scope.names.get(name, "")

    def _graph(self, graph: GraphProto, scope: _Scope, *, keeps_names: bool = False) -> Graph:
        stored = [(entry.name, _array(entry)) for entry in graph.initializer]
        stored += [(entry.values.name, _dense(entry)) for entry in graph.sparse_initializer]
        for name, array in stored:
            unique = self._define(name, scope, keeps_names)
            self.constants[unique] = array
            self.initializers.add(unique)
        is_stored = {name for name, _ in stored}
        given = [info.name for info in graph.input if info.name not in is_stored]
        inputs = [self._define(name, scope, keeps_names) for name in given]
        nodes = self._nodes(graph.node, scope, keeps_names)
        return Graph(inputs, nodes, [_find(info.name, scope, "an output") for info in graph.output])

    def _nodes(self, protos: Sequence[NodeProto], scope: _Scope, keeps_names: bool) -> list[Node]:
        nodes = []
        for proto in _in_order(protos):
            _check_text(proto.name, proto.op_type, proto.domain, *(x.name for x in proto.attribute))
            _check_text(*proto.output)
            if function := self._functions.get((proto.domain, proto.op_type, proto.overload)):
                nodes += self._inlined(function, proto, scope, keeps_names)
                continue
            node = self._node(proto, scope, keeps_names)
            if node.op != "Constant":
                nodes.append(node)
            elif len(node.attributes) == len(node.outputs) == 1:
                ((kind, value),) = node.attributes.items()
                self.constants[node.outputs[0]] = np.asarray(value, _CONSTANT_TYPES.get(kind))
            else:
                raise MalformedError(f"{node} does not have one value")
        return nodes

    def _node(self, proto: NodeProto, scope: _Scope, keeps_names: bool) -> Node:
        domain = "" if proto.domain == "ai.onnx" else proto.domain
        op = f"{domain}.{proto.op_type}" if domain else proto.op_type
        name = scope.prefix + (proto.name or next(iter(proto.output), ""))
        if domain == "" and domain not in scope.opsets:
            raise MalformedError("it does not say which opset it uses")
        inputs = [x and _find(x, scope, f"the {op} node {name!r}") for x in proto.input]
        given = dict(_attributes(proto, scope))
        attributes = {key: self._value(entry, scope) for key, entry in given.items()}
        outputs = [self._define(x, scope, keeps_names) for x in proto.output]
        node = Node(op, name, inputs, outputs, attributes, scope.opsets.get(domain, 1))
        node.scope = _submodule(proto)
        if not node.graphs and op != "Constant":
            bare = NodeProto(op_type=proto.op_type, domain=domain, attribute=given.values())
            bare.input.extend(x and f"input_{i}" for i, x in enumerate(inputs))
            bare.output.extend(x and f"output_{i}" for i, x in enumerate(outputs))
            node.proto = bare.SerializeToString()
        return node

    def _value(self, entry: AttributeProto, scope: _Scope) -> Any:
        match entry.type:
            case AttributeProto.GRAPH:
                return self._graph(entry.g, replace(scope, names=scope.names.new_child()))
            case AttributeProto.TENSOR:
                return _array(entry.t)
            case AttributeProto.SPARSE_TENSOR:
                return _dense(entry.sparse_tensor)
            case AttributeProto.STRING:
                return entry.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in entry.strings]
            case AttributeProto.UNDEFINED:
                raise MalformedError(f"the attribute {entry.name!r} has no type")
        return onnx.helper.get_attribute_value(entry)

    def _inlined(
        self, function: FunctionProto, call: NodeProto, outer: _Scope, keeps_names: bool
    ) -> list[Node]:
        label = outer.prefix + (call.name or function.name)
        if outer.depth > _DEEPEST_CALL:
            raise MalformedError(f"the function {function.name!r} calls itself")
        names = dict.fromkeys(function.input, "")
        for formal, actual in zip(function.input, call.input, strict=False):
            names[formal] = actual and _find(actual, outer, f"the node {label!r}")
        arguments = {entry.name: entry for entry in function.attribute_proto}
        arguments.update(_attributes(call, outer))
        opsets = {**outer.opsets, **_opsets(function)}
        scope = _Scope(ChainMap(names), opsets, arguments, f"{label}/", outer.depth + 1)
        nodes = self._nodes(function.node, scope, keeps_names=False)
        for formal, actual in zip(function.output, call.output, strict=False):
            if actual:
                result = [_find(formal, scope, f"an output of the function {function.name!r}")]
                outputs = [self._define(actual, outer, keeps_names)]
                nodes.append(Node("Identity", label, result, outputs, {}, opsets.get("", 1)))
        return nodes


def _check_text(*names: object) -> None:
    """Protobuf hands back a name that is not UTF-8 as bytes."""
    if bytes in map(type, names):
        raise MalformedError("a name in it is not text")


def _opsets(owner: onnx.ModelProto | FunctionProto) -> dict[str, int]:
    return {"" if x.domain == "ai.onnx" else x.domain: x.version for x in owner.opset_import}


def _find(name: str, scope: _Scope, reader: str) -> str:
    if name not in scope.names:
        raise MalformedError(f"{reader} needs the tensor {name!r}, which nothing gives")
    return scope.names[name]


def _attributes(proto: NodeProto, scope: _Scope) -> Iterator[tuple[str, AttributeProto]]:
    """A node's attributes, with those that stand for a function's own filled in."""
    for entry in proto.attribute:
        if not entry.ref_attr_name:
            yield entry.name, entry
        elif entry.ref_attr_name in scope.arguments:
            filled = AttributeProto()
            filled.CopyFrom(scope.arguments[entry.ref_attr_name])
            filled.name = entry.name
            yield entry.name, filled


def _in_order(protos: Sequence[NodeProto]) -> Sequence[NodeProto]:
    """Each node after those that it reads from. ONNX asks for that, but runtimes do not."""
    maker = {name: i for i, proto in enumerate(protos) for name in proto.output if name}
    needs = {i: {maker[x] for x in edit.reads(p) if x in maker} for i, p in enumerate(protos)}
    if all(earlier < i for i in needs for earlier in needs[i]):
        return protos
    try:
        return [protos[i] for i in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError:
        raise MalformedError("its nodes form a cycle") from None


def _submodule(proto: NodeProto) -> str:
    """The path of the PyTorch submodule that made a node, which `torch.onnx.export` notes."""
    for entry in proto.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            try:
                return str(ast.literal_eval(entry.value)[-2])
            except (ValueError, SyntaxError, LookupError, TypeError):
                break
    return ""


def _array(proto: onnx.TensorProto) -> Array:
    try:
        if min(proto.dims, default=0) < 0:
            raise ValueError("a size is negative")
        return numpy_helper.to_array(proto)
    except (ValueError, TypeError, KeyError) as error:
        raise MalformedError(f"the tensor {proto.name!r} cannot be read ({error})") from error


def _dense(proto: onnx.SparseTensorProto) -> Array:
    values, indices = _array(proto.values), _array(proto.indices)
    try:
        array = np.zeros(proto.dims, values.dtype)
        if indices.ndim == 1:
            array.reshape(-1)[indices] = values
        else:
            array[tuple(indices.T)] = values
    except (ValueError, IndexError, MemoryError) as error:
        raise MalformedError(f"the sparse tensor {proto.values.name!r} cannot be read") from error
    return array
