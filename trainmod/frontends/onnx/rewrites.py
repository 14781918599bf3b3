"""Changes to a parsed graph that put its weights where they can be found."""

from __future__ import annotations

import numpy as np
import onnx

from trainmod.arrays import Array
from trainmod.backends.onnxruntime.format import edit
from trainmod.frontends.onnx import dtypes
from trainmod.frontends.onnx.graph import Graph, UnsupportedError
from trainmod.frontends.onnx.parsing import MalformedError

_LINEAR_MODELS = ("ai.onnx.ml.LinearClassifier", "ai.onnx.ml.LinearRegressor")


def lift_coefficients(graph: Graph, constants: dict[str, Array], initializers: set[str]) -> None:
    """Make inputs of a linear model's coefficients and intercepts, which are attributes."""
    taken = {*constants, *graph.reads()}
    for node in graph.all_nodes():
        if node.op not in _LINEAR_MODELS:
            continue
        options = node.attributes
        labels = options.get("classlabels_ints") or options.get("classlabels_strings") or ()
        intercepts = options.pop("intercepts", None)
        rows = len(intercepts or ()) or len(labels) or options.get("targets", 1)
        coefficients = np.float32(options.pop("coefficients", []))
        if not coefficients.size or coefficients.size % rows:
            raise MalformedError(f"{node} has {coefficients.size} coefficients for {rows} rows")
        arrays = {"weight": coefficients.reshape(rows, -1)}
        if intercepts:
            arrays["bias"] = np.array(intercepts, np.float32)
        for role, array in arrays.items():
            name = edit.claim(f"{node.name}.{role}", taken)
            constants[name] = array
            initializers.add(name)
            node.inputs.append(name)


def note_quantised_types(graph: Graph, constants: dict[str, Array]) -> None:
    """Name each QuantizeLinear's type, since a zero point narrower than a byte is held in one."""
    for node in graph.all_nodes():
        if node.op not in ("QuantizeLinear", "com.microsoft.QuantizeLinear"):
            continue
        if len(node.inputs) > 2 and node.inputs[2] in constants:
            dtype = constants[node.inputs[2]].dtype
            node.attributes["output_dtype"] = onnx.helper.np_dtype_to_tensor_dtype(dtype)
        try:
            dtypes.levels_of(node.attributes.get("output_dtype") or onnx.TensorProto.UINT8)
        except UnsupportedError as error:
            raise node.unsupported(str(error)) from None


def separate_equal_weights(
    graph: Graph, constants: dict[str, Array], initializers: set[str]
) -> None:
    """PyTorch stores weights that happen to be equal once. Give each layer its own again."""
    kept = []
    for node in graph.nodes:
        if node.op == "Identity" and node.inputs and node.inputs[0] in initializers:
            constants[node.outputs[0]] = constants[node.inputs[0]]
            initializers.add(node.outputs[0])
        else:
            kept.append(node)
    graph.nodes = kept
    # Its newer exporter leaves no Identity, but a new layer's zeros or ones are hardly tied.
    taken = {*constants, *graph.reads()}
    copies: dict[tuple[str, str], str] = {}
    for node in graph.nodes:
        for position, name in enumerate(node.inputs):
            owner = name.rpartition(".")[0]
            is_anothers = owner and node.scope and not f"{owner}.".startswith(f"{node.scope}.")
            if is_anothers and name in initializers and _is_uniform(constants[name]):
                if (name, node.scope) not in copies:
                    leaf = name.rpartition(".")[2]
                    copies[name, node.scope] = edit.claim(f"{node.scope}.{leaf}", taken)
                copy = node.inputs[position] = copies[name, node.scope]
                constants[copy] = constants[name]
                initializers.add(copy)


def _is_uniform(array: Array) -> bool:
    return array.ndim == 1 and dtypes.is_float(array) and len(np.unique(array)) == 1
