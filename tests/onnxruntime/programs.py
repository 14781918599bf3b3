"""A small OnnxProgram built by hand, and its answers in NumPy, for tests that have no exporter.

    y = table[ids] * scale @ fc.weight + fc.bias        loss = mean((y - target) ** 2)

`table` is a frozen int8 matrix. A step counts itself in `steps` and averages `y` into `norm.mean`,
which eval mode subtracts. The method `bias_only` trains `fc.bias` alone.
"""

import importlib.util
import itertools
import os

import numpy as np
import pytest
from onnx import TensorProto, helper

import trainmod
from trainmod.backends.onnxruntime import runtime
from trainmod.backends.onnxruntime.format.graphs import OnnxMethod, OnnxProgram
from trainmod.module.manifest import IndexRange, Manifest, MethodManifest, Port

WIDTH, OUT = 4, 3
METHODS = {
    "forward": (("fc.weight", "fc.bias"), ("norm.mean", "steps")),
    "bias_only": (("fc.bias",), ()),
}


def required(backend):
    """`backend`, or a skip if it is missing. Where CI has the training build, it has both."""
    if backend not in trainmod.available_backends():
        if os.environ.get("CI") and importlib.util.find_spec("torch"):
            pytest.fail(f"the {backend} backend is not installed")
        pytest.skip(f"the {backend} backend is not installed")
    return backend


def training_api():
    """ONNX Runtime's own training API, or a skip on its stock build."""
    required("onnxruntime-training")
    if runtime.problem(training=True):
        pytest.skip("needs ONNX Runtime's training build")
    return importlib.import_module("onnxruntime.training.api")


def build(rows=10, output="y", seed=0, batch_size="n"):
    random = np.random.default_rng(seed)
    state = {
        "fc.weight": random.normal(size=(WIDTH, OUT)).astype(np.float32),
        "fc.bias": random.normal(size=OUT).astype(np.float32),
        "norm.mean": np.zeros(OUT, np.float32),
        "steps": np.array(0),
    }
    constants = {
        "table": random.integers(-100, 100, (rows, WIDTH), np.int8),
        "scale": np.array(0.01, np.float32),
        "half": np.array(0.5, np.float32),
        "one": np.array(1),
        "first_axis": np.array([0]),
    }
    counter = itertools.count()
    inputs = (Port("ids", (batch_size,), "int64"), Port("target", (batch_size, OUT), "float32"))
    outputs = (Port("loss", (), "float32"), Port(output, (batch_size, OUT), "float32"))
    manifests, graphs = {}, {}
    for name, (parameters, buffers) in METHODS.items():
        manifests[name] = MethodManifest(
            inputs=inputs,
            outputs=outputs,
            eval_outputs=outputs,
            inference_outputs=(output,),
            needs={"loss": ("ids", "target"), output: ("ids",)},
            parameters=parameters,
            buffers=buffers,
            symbols={"n": (1, None)},
            conditions=(),
            index_ranges=(IndexRange("ids", rows, None, whole=True),),
        )
        graphs[name] = OnnxMethod(_graph(counter, parameters + buffers), _graph(counter, None))
    ports = tuple(Port(fqn, array.shape, array.dtype.name) for fqn, array in state.items())
    manifest = Manifest(manifests, ports, f"frozen-{seed}-{rows}", 1, rows * WIDTH, rows * WIDTH)
    return OnnxProgram(manifest, graphs, state, constants)


def _graph(counter, trains):
    nodes = []

    def op(kind, *inputs, **attributes):
        nodes.append(helper.make_node(kind, inputs, [f"t{next(counter)}"], **attributes))
        return nodes[-1].output[0]

    x = op("Mul", op("Cast", op("Gather", "table", "ids"), to=TensorProto.FLOAT), "scale")
    y = op("Add", op("MatMul", x, "fc.weight"), "fc.bias")
    if trains is None:
        y = op("Sub", y, "norm.mean")
    error = op("Sub", y, "target")
    outputs = [op("ReduceMean", op("Mul", error, error), keepdims=0), y]
    if trains is not None:
        slope = op("Div", op("Add", error, error), op("Cast", op("Size", y), to=TensorProto.FLOAT))
        results = {
            "fc.weight": lambda: op("Gemm", x, slope, transA=1),
            "fc.bias": lambda: op("ReduceSum", slope, "first_axis", keepdims=0),
            "norm.mean": lambda: op(
                "Mul", op("Add", "norm.mean", op("ReduceMean", y, "first_axis", keepdims=0)), "half"
            ),
            "steps": lambda: op("Add", "steps", "one"),
        }
        outputs += [results[fqn]() for fqn in trains]
    return helper.make_graph(nodes, "graph", [], map(helper.make_empty_tensor_value_info, outputs))


def batch(size=5, rows=10, seed=1):
    random = np.random.default_rng(seed)
    return random.integers(rows, size=size), random.normal(size=(size, OUT)).astype(np.float32)


def expected(program, weights, ids, target):
    """A training step's loss, output and gradients."""
    x = program.constants["table"][ids] * 0.01
    y = x @ weights["fc.weight"] + weights["fc.bias"]
    slope = 2 * (y - target) / y.size
    return np.mean((y - target) ** 2), y, {"fc.weight": x.T @ slope, "fc.bias": slope.sum(0)}
